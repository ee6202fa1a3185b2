"""The kernels of the time mix's element-wise ops. The ops' docstrings have the formulas.

A program takes a tile of BR tokens of one head, in fp32, and the grid is `(ceil(T / BR) * H,)`. A vector's gradient is
a sum over all tokens. Each backward program leaves its tile's sums in `Partials[ceil(T / BR), vectors, H * N]`, and
torch adds those up, so that no atomics are needed.

A launcher's `inputs` are its op's tensors, contiguous and in the op's order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import reference

DECAY_SCALE = tl.constexpr(reference.DECAY_SCALE)
KEY_EPS = tl.constexpr(reference.KEY_EPS)


class TimeMixTile(NamedTuple):
    """The size of one program."""

    elements: int  # BR * N
    warps: int


FORWARD_TILE = TimeMixTile(elements=1024, warps=4)
BACKWARD_TILE = TimeMixTile(elements=2048, warps=4)


@triton.jit
def _join_and_locate(tokens: tl.tensor, H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr) -> tuple:
    """Wait for earlier kernels, and return the tile's offsets `[BR, N]`, mask `[BR, 1]` and channels `[1, N]`."""
    row = (tl.program_id(0) // H).to(tl.int64) * BR + tl.arange(0, BR)[:, None]
    channel = tl.program_id(0) % H * N + tl.arange(0, N)[None, :]
    join(PDL)
    return row * (H * N) + channel, row < tokens, channel


@triton.jit
def _load_tile(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _load_vector(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.float32)


@triton.jit
def _head_sum(x: tl.tensor) -> tl.tensor:
    """Return the sum `[BR, 1]` of `x[BR, N]` over the head's channels."""
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _store_partials(Partials: tl.tensor, channel: tl.tensor, terms: tl.tuple, H: tl.constexpr, N: tl.constexpr) -> None:
    """Store the sums over the tile's tokens of `terms`, which has a `[BR, N]` for each vector's gradient."""
    for i in tl.static_range(len(terms)):
        partial_row = (tl.program_id(0) // H).to(tl.int64) * len(terms) + i
        tl.store(Partials + partial_row * (H * N) + channel, tl.sum(terms[i], 0, keep_dims=True))


@triton.jit
def _standardise(y: tl.tensor, eps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return `y[BR, N]` with a mean of 0 and a variance of 1 in each row, and the inverse standard deviations."""
    centred = y - _head_sum(y) / y.shape[1]
    rstd = tl.rsqrt(_head_sum(centred * centred) / y.shape[1] + eps)
    return centred * rstd, rstd


@triton.jit(do_not_specialize=["tokens"])
def _wkv7_inputs_forward(
    K: tl.tensor, W: tl.tensor, A: tl.tensor,  # [tokens, H, N]
    W0: tl.tensor, A0: tl.tensor, KK: tl.tensor, KA: tl.tensor,  # [H * N]
    LogW: tl.tensor, OutK: tl.tensor, OutA: tl.tensor, OutB: tl.tensor,  # [tokens, H, N], written
    tokens: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the recurrence's log_w, k, a and b."""
    offsets, mask, channel = _join_and_locate(tokens, H, N, BR, PDL)
    k = _load_tile(K + offsets, mask)
    k_a = _load_vector(KA + channel)
    w = _load_tile(W + offsets, mask) + _load_vector(W0 + channel)
    rate = tl.sigmoid(_load_tile(A + offsets, mask) + _load_vector(A0 + channel))
    key = k * _load_vector(KK + channel)
    unit_key = key / tl.maximum(tl.sqrt(_head_sum(key * key)), KEY_EPS)
    tl.store(LogW + offsets, tl.sigmoid(w) * -DECAY_SCALE, mask)
    tl.store(OutK + offsets, k * (1 + (rate - 1) * k_a), mask)
    tl.store(OutA + offsets, -unit_key, mask)
    tl.store(OutB + offsets, unit_key * rate, mask)


@triton.jit(do_not_specialize=["tokens"])
def _wkv7_inputs_backward(
    K: tl.tensor, W: tl.tensor, A: tl.tensor,  # [tokens, H, N]
    W0: tl.tensor, A0: tl.tensor, KK: tl.tensor, KA: tl.tensor,  # [H * N]
    DLogW: tl.tensor, DOutK: tl.tensor, DOutA: tl.tensor, DOutB: tl.tensor,  # [tokens, H, N]
    DK: tl.tensor, DW: tl.tensor, DA: tl.tensor,  # [tokens, H, N], written
    Partials: tl.tensor,  # written, for w0, a0, k_k and k_a
    tokens: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the gradients of `wkv7_inputs`."""
    offsets, mask, channel = _join_and_locate(tokens, H, N, BR, PDL)
    k = _load_tile(K + offsets, mask)
    k_k = _load_vector(KK + channel)
    k_a = _load_vector(KA + channel)
    dout_k = _load_tile(DOutK + offsets, mask)
    sigmoid_w = tl.sigmoid(_load_tile(W + offsets, mask) + _load_vector(W0 + channel))
    rate = tl.sigmoid(_load_tile(A + offsets, mask) + _load_vector(A0 + channel))
    dw = _load_tile(DLogW + offsets, mask) * sigmoid_w * (sigmoid_w - 1) * DECAY_SCALE
    dout_b = _load_tile(DOutB + offsets, mask)

    key = k * k_k
    length = tl.sqrt(_head_sum(key * key))
    inverse_length = 1 / tl.maximum(length, KEY_EPS)
    unit_key = key * inverse_length
    dunit_key = dout_b * rate - _load_tile(DOutA + offsets, mask)
    # Normalising removes the gradient's part along the key, unless the key was divided by the constant KEY_EPS.
    along_key = tl.where(length >= KEY_EPS, _head_sum(dunit_key * unit_key), 0.0)
    dkey = (dunit_key - along_key * unit_key) * inverse_length

    da = (dout_b * unit_key + dout_k * k * k_a) * rate * (1 - rate)
    tl.store(DK + offsets, dkey * k_k + dout_k * (1 + (rate - 1) * k_a), mask)
    tl.store(DW + offsets, dw, mask)
    tl.store(DA + offsets, da, mask)
    _store_partials(Partials, channel, (dw, da, dkey * k, dout_k * k * (rate - 1)), H, N)


@triton.jit(do_not_specialize=["tokens"])
def _value_residual_forward(
    V: tl.tensor, VFirst: tl.tensor, Gate: tl.tensor,  # [tokens, H, N]
    V0: tl.tensor,  # [H * N]
    Out: tl.tensor,  # [tokens, H, N], written
    tokens: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of `v + (v_first - v) * sigmoid(v0 + gate)`."""
    offsets, mask, channel = _join_and_locate(tokens, H, N, BR, PDL)
    v = _load_tile(V + offsets, mask)
    mix = tl.sigmoid(_load_tile(Gate + offsets, mask) + _load_vector(V0 + channel))
    tl.store(Out + offsets, v + (_load_tile(VFirst + offsets, mask) - v) * mix, mask)


@triton.jit(do_not_specialize=["tokens"])
def _value_residual_backward(
    V: tl.tensor, VFirst: tl.tensor, Gate: tl.tensor,  # [tokens, H, N]
    V0: tl.tensor,  # [H * N]
    DOut: tl.tensor,  # [tokens, H, N]
    DV: tl.tensor, DVFirst: tl.tensor, DGate: tl.tensor,  # [tokens, H, N], written
    Partials: tl.tensor,  # written, for v0
    tokens: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the gradients of `value_residual`."""
    offsets, mask, channel = _join_and_locate(tokens, H, N, BR, PDL)
    dout = _load_tile(DOut + offsets, mask)
    mix = tl.sigmoid(_load_tile(Gate + offsets, mask) + _load_vector(V0 + channel))
    difference = _load_tile(VFirst + offsets, mask) - _load_tile(V + offsets, mask)
    dgate = dout * difference * mix * (1 - mix)
    tl.store(DV + offsets, dout * (1 - mix), mask)
    tl.store(DVFirst + offsets, dout * mix, mask)
    tl.store(DGate + offsets, dgate, mask)
    _store_partials(Partials, channel, (dgate,), H, N)


@triton.jit(do_not_specialize=["tokens"])
def _wkv7_output_forward(
    Y: tl.tensor, R: tl.tensor, K: tl.tensor, V: tl.tensor, G: tl.tensor,  # [tokens, H, N]
    Weight: tl.tensor, Bias: tl.tensor, RK: tl.tensor,  # [H * N]
    Out: tl.tensor,  # [tokens, H, N], written
    tokens: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of `(group_norm(y) + sum(r * k * r_k) * v) * g`."""
    offsets, mask, channel = _join_and_locate(tokens, H, N, BR, PDL)
    r = _load_tile(R + offsets, mask)
    k = _load_tile(K + offsets, mask)
    bonus = _head_sum(r * k * _load_vector(RK + channel)) * _load_tile(V + offsets, mask)
    y_hat, _ = _standardise(_load_tile(Y + offsets, mask), eps)
    out_pointers = Out + offsets
    ungated = y_hat * _load_vector(Weight + channel) + _load_vector(Bias + channel) + bonus
    tl.store(out_pointers, ungated * _load_tile(G + offsets, mask), mask)


@triton.jit(do_not_specialize=["tokens"])
def _wkv7_output_backward(
    Y: tl.tensor, R: tl.tensor, K: tl.tensor, V: tl.tensor, G: tl.tensor,  # [tokens, H, N]
    Weight: tl.tensor, Bias: tl.tensor, RK: tl.tensor,  # [H * N]
    DOut: tl.tensor,  # [tokens, H, N]
    DY: tl.tensor, DR: tl.tensor, DK: tl.tensor, DV: tl.tensor, DG: tl.tensor,  # [tokens, H, N], written
    Partials: tl.tensor,  # written, for weight, bias and r_k
    tokens: tl.tensor, eps: tl.tensor,
    H: tl.constexpr, N: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write a tile of the gradients of `wkv7_output`."""
    offsets, mask, channel = _join_and_locate(tokens, H, N, BR, PDL)
    r = _load_tile(R + offsets, mask)
    k = _load_tile(K + offsets, mask)
    v = _load_tile(V + offsets, mask)
    dout = _load_tile(DOut + offsets, mask)
    weight = _load_vector(Weight + channel)
    r_k = _load_vector(RK + channel)
    dungated = dout * _load_tile(G + offsets, mask)
    # Rows beyond the last token are zeros. With an eps of 0 they would put NaN into the partial sums.
    y_hat, rstd = _standardise(_load_tile(Y + offsets, mask), tl.where(mask, eps, 1.0))
    bonus_weight = _head_sum(r * k * r_k)
    dbonus_weight = _head_sum(dungated * v)
    dy_hat = dungated * weight
    tl.store(DG + offsets, dout * (y_hat * weight + _load_vector(Bias + channel) + bonus_weight * v), mask)
    tl.store(DY + offsets, (dy_hat - (_head_sum(dy_hat) + y_hat * _head_sum(dy_hat * y_hat)) / N) * rstd, mask)
    tl.store(DR + offsets, dbonus_weight * k * r_k, mask)
    tl.store(DK + offsets, dbonus_weight * r * r_k, mask)
    tl.store(DV + offsets, dungated * bonus_weight, mask)
    _store_partials(Partials, channel, (dungated * y_hat, dungated, dbonus_weight * r * k), H, N)


def _grid_and_constants(activation: Tensor, tile: TimeMixTile) -> tuple[tuple[int], dict[str, Any]]:
    """Return the grid, and the constants and options, of a kernel on activations `[T, H, N]` like this one."""
    tokens, heads, dim = activation.shape
    tile_rows = tile.elements // dim
    grid = (ceil_div(tokens, tile_rows) * heads,)
    return grid, {"H": heads, "N": dim, "BR": tile_rows, "num_warps": tile.warps}


def _new_partials(activation: Tensor, vectors: int) -> Tensor:
    """Allocate a backward kernel's fp32 `Partials`, for activations `[T, H, N]` like this one."""
    tokens, heads, dim = activation.shape
    row_tiles = ceil_div(tokens, BACKWARD_TILE.elements // dim)
    return activation.new_empty(row_tiles, vectors, heads * dim, dtype=torch.float32)


def _sum_partials(partials: Tensor, activation: Tensor, vector: Tensor) -> Tensor:
    """Return the vectors' gradients `[vectors, H * N]`, in the wider of an activation's and a vector's dtypes."""
    return partials.sum(0).to(torch.promote_types(activation.dtype, vector.dtype))


def wkv7_inputs_forward(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the recurrence's log_w, k, a and b, each `[T, H, N]`."""
    k = inputs[0]
    outputs = [torch.empty_like(k) for _ in range(4)]
    grid, constants = _grid_and_constants(k, FORWARD_TILE)
    launch(_wkv7_inputs_forward, grid, *inputs, *outputs, len(k), **constants)
    return outputs


def wkv7_inputs_backward(inputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the gradient of each input of `wkv7_inputs`, given those `[T, H, N]` of its four results."""
    k, w, a, *vectors = inputs
    grads = [torch.empty_like(activation) for activation in (k, w, a)]
    partials = _new_partials(k, len(vectors))
    grid, constants = _grid_and_constants(k, BACKWARD_TILE)
    launch(_wkv7_inputs_backward, grid, *inputs, *grad_outputs, *grads, partials, len(k), **constants)
    return *grads, *_sum_partials(partials, k, vectors[-1])


def value_residual_forward(inputs: Sequence[Tensor]) -> Tensor:
    """Return the result `[T, H, N]` of `value_residual`."""
    v, v_first, gate, v0 = inputs
    out = torch.empty_like(v)
    grid, constants = _grid_and_constants(v, FORWARD_TILE)
    launch(_value_residual_forward, grid, v, v_first, gate, v0, out, len(v), **constants)
    return out


def value_residual_backward(inputs: Sequence[Tensor], grad_output: Tensor) -> tuple[Tensor, ...]:
    """Return the gradient of each input of `value_residual`, given that `[T, H, N]` of its result."""
    v, v_first, gate, v0 = inputs
    grads = [torch.empty_like(activation) for activation in (v, v_first, gate)]
    partials = _new_partials(v, vectors=1)
    grid, constants = _grid_and_constants(v, BACKWARD_TILE)
    launch(_value_residual_backward, grid, v, v_first, gate, v0, grad_output, *grads, partials, len(v), **constants)
    return *grads, *_sum_partials(partials, v, v0)


def wkv7_output_forward(inputs: Sequence[Tensor], eps: float) -> Tensor:
    """Return the result `[T, H, N]` of `wkv7_output`."""
    y = inputs[0]
    out = torch.empty_like(y)
    grid, constants = _grid_and_constants(y, FORWARD_TILE)
    launch(_wkv7_output_forward, grid, *inputs, out, len(y), eps, **constants)
    return out


def wkv7_output_backward(inputs: Sequence[Tensor], eps: float, grad_output: Tensor) -> tuple[Tensor, ...]:
    """Return the gradient of each tensor that `wkv7_output` takes, given that `[T, H, N]` of its result."""
    y, r, k, v, g, *vectors = inputs
    grads = [torch.empty_like(activation) for activation in (y, r, k, v, g)]
    partials = _new_partials(y, len(vectors))
    grid, constants = _grid_and_constants(y, BACKWARD_TILE)
    launch(_wkv7_output_backward, grid, *inputs, grad_output, *grads, partials, len(y), eps, **constants)
    return *grads, *_sum_partials(partials, y, vectors[-1])
