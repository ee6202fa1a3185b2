"""The tensors that the gated delta rule takes and keeps, and their checks."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.backend import expect, expect_floats, wide_dtype
from .sizes import CHUNK, MAX_HEAD_SIZE

L2_NORM_EPS = 1e-6  # is added to the sum of squares, as in fla and transformers
KEPT_GATES = 3  # numbers that a slot has for each head and pending token
_MAX_TOKEN_STRIDE = 1 << 24  # Offsets within a tile of tokens are int32.


class DeltaInputs(NamedTuple):
    """The inputs of T packed tokens. Each key head serves `H // HK` consecutive value heads."""

    q: Tensor  # [T, HK, DK]
    k: Tensor  # [T, HK, DK]
    v: Tensor  # [T, H, DV]
    g: Tensor  # [T, H], the logarithm of the decay, in at least fp32
    beta: Tensor  # [T, H], likewise


class DeltaSlots(NamedTuple):
    """What each of S slots remembers of its sequence. All are contiguous.

    That is the state at the last chunk boundary, and the inputs of the pending tokens, which came after it.
    """

    states: Tensor  # [S, H, DV, DK] in at least fp32; the transpose of what `gated_delta_rule` returns
    rounded_states: Tensor  # the same in the inputs' dtype, which is all that most decode steps read of them
    keys: Tensor  # [S, HK, CHUNK, DK]
    values: Tensor  # [S, H, CHUNK, DV]
    gates: Tensor  # [S, H, KEPT_GATES, CHUNK] in at least fp32: g, beta, and 1 if the token's write is known
    writes: Tensor  # [S, H, CHUNK, DV], which the kernel of `gated_delta_step` derives from the rest and keeps


class DeltaWeights(NamedTuple):
    """A layer's weights other than its projections. Each may have any float dtype."""

    conv: Tensor  # [channels of q, k and v, width]
    log_rate: Tensor  # [value_heads]
    bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float  # of that norm

    @property
    def tensors(self) -> list[Tensor]:
        """All but `eps`."""
        return [self.conv, self.log_rate, self.bias, self.norm]


def check_inputs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, axes: tuple[str, ...]) -> None:
    """Raise unless q and v have these axes before those of the heads and their size, and the rest agree with them."""
    for name, tensor in (("q", q), ("v", v)):
        if tensor.ndim != len(axes) + 2 or not tensor.is_floating_point():
            layout = ", ".join([*axes, "heads", "head size"])
            raise ValueError(f"{name} must be floats [{layout}], not {tensor.dtype} {list(tensor.shape)}")
    expect("k", k, q.shape, q, q.dtype)
    if v.shape[:-2] != q.shape[:-2]:
        layout = ", ".join([*axes, "heads", "head size"])
        raise ValueError(f"q and v must both be [{layout}], but they are {list(q.shape)} and {list(v.shape)}")
    expect("v", v, (*q.shape[:-2], *v.shape[-2:]), q, q.dtype)
    check_heads(q.shape[-2], v.shape[-2], q.shape[-1], v.shape[-1])
    expect_floats("g", g, v.shape[:-1], q)
    expect_floats("beta", beta, v.shape[:-1], q)


def check_heads(key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> None:
    """Raise unless the kernels take these heads. The twin is held to the same."""
    if min(key_heads, value_heads) < 1 or value_heads % key_heads:
        raise ValueError(f"the {value_heads} value heads must be a multiple of the {key_heads} key heads")
    if min(key_dim, value_dim) < 1 or max(key_dim, value_dim) > MAX_HEAD_SIZE:
        raise ValueError(f"head sizes go from 1 to {MAX_HEAD_SIZE}, and these are {key_dim} and {value_dim}")


def check_slots(slots: DeltaSlots, k: Tensor, v: Tensor, slots_needed: int) -> None:
    """Raise unless there are enough slots, and they suit `k[T, HK, DK]` and `v[T, H, DV]`."""
    count = max(len(slots.states), slots_needed)
    _, key_heads, key_dim = k.shape
    _, heads, value_dim = v.shape
    expect("slots.states", slots.states, (count, heads, value_dim, key_dim), k, wide_dtype(k.dtype))
    expect("slots.rounded_states", slots.rounded_states, slots.states.shape, k, k.dtype)
    expect("slots.keys", slots.keys, (count, key_heads, CHUNK, key_dim), k, k.dtype)
    expect("slots.values", slots.values, (count, heads, CHUNK, value_dim), k, k.dtype)
    expect("slots.gates", slots.gates, (count, heads, KEPT_GATES, CHUNK), k, wide_dtype(k.dtype))
    expect("slots.writes", slots.writes, slots.values.shape, k, k.dtype)
    if not all(tensor.is_contiguous() for tensor in slots):
        raise ValueError("the tensors of the slots must be contiguous")


def dense_rows(x: Tensor) -> Tensor:
    """Return `x[T, ...]` with no gaps within a token, as the kernels take it. There may be gaps between tokens."""
    size = 1
    for length, stride in zip(x.shape[:0:-1], x.stride()[:0:-1], strict=True):
        if length > 1 and stride != size:
            return x.contiguous()
        size *= length
    return x if x.stride(0) <= _MAX_TOKEN_STRIDE else x.contiguous()
