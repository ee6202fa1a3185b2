"""WKV-7, the recurrence of RWKV-7: a generalised delta rule whose transition is diagonal plus rank one (DPLR).

**The recurrence.** Each head has a state `S[N values, N keys]`. Token t brings six vectors of the head size N: the
receptance r, which is the query, the log decay log_w, the key k, the value v, and the factors a and b of the
transition's rank-one term.

    u_t = S_{t-1} @ a_t
    S_t = S_{t-1} * exp(log_w_t) + outer(u_t, b_t) + outer(v_t, k_t)
    y_t = S_t @ r_t

So a reads the pseudo-value u out of the state, and b writes it back as k writes v. In RWKV-7, a is minus a unit key
and b is that key times a learning rate, so the term erases a part of what the state held under that key.

**The chunked form.** Token by token, this has no work for tensor cores. So the tokens are taken a chunk of C at a
time, as the rows of matrices. Let `S_0` be the state before the chunk, and `g_t = log_w_1 + ... + log_w_t`. Four
lower-triangular intra-chunk matrices `[C, C]` hold the decayed products of each reader with the writers that it sees:

    ab[t, s] = sum(a_t * exp(g_{t-1} - g_s) * b_s)  for s < t       ak has k in place of b
    rb[t, s] = sum(r_t * exp(g_t - g_s) * b_s)      for s <= t      rk has k in place of b

Decay the readers from the chunk's start, and the writers to its end:

    A_t = a_t * exp(g_{t-1})      R_t = r_t * exp(g_t)      B_t = b_t * exp(g_C - g_t)      K_t = k_t * exp(g_C - g_t)

Each u depends on the earlier ones through ab, which makes a unit triangular system (the UT transform). Then

    U   = inverse(I - ab) @ (A @ S_0.T + ak @ V)
    Y   = R @ S_0.T + rb @ U + rk @ V
    S_C = S_0 * exp(g_C) + U.T @ B + V.T @ K

The intra-chunk matrices and the inverse do not depend on the state, so they are computed for all chunks in parallel.
Only these three lines are a sequential scan.

**The backward pass** is the same scan backward in time, with the readers and writers exchanged and the intra-chunk
matrices transposed:

    dU   = inverse(I - ab).T @ (B @ dS_C.T + rb.T @ dY)
    dV   = K @ dS_C.T + ak.T @ dU + rk.T @ dY
    dS_0 = dS_C * exp(g_C) + dU.T @ A + dY.T @ R

With U and dU known, the other gradients are those of linear attention, and need no scan.

**The exact back end** runs the forward pass token by token, whether it decodes, prefills or trains. In training that
pass leaves the same U and states as the scan would, so the backward pass is the chunked one all the same.

`batch.py` divides sequences into the kernels' work, `kernels.py` has the scan, `kernels_backward.py` the other
gradients, `kernels_decode.py` a decode step, and `kernels_exact.py` the exact forward pass. The files
`kernels_hopper*.py` are faster on Hopper, for bf16 heads of 64.
"""

from functools import lru_cache

import torch
from torch import Tensor

from ..runtime.backend import EXACT, contiguous_or_none, expect, expect_floats, needs_grad, use_triton, wide_dtype
from ..runtime.packing import Boundaries, sequence_lengths
from . import reference
from .batch import StateBatch
from .sizes import HEAD_SIZES

__all__ = ["HEAD_SIZES", "StateBatch", "wkv7", "wkv7_packed", "wkv7_slots"]

# Every layer of a model asks for the same plan, so the latest plans are kept.
plan_states = lru_cache(16)(StateBatch.whole)


def wkv7(
    r: Tensor,
    log_w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Boundaries = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run RWKV-7's recurrence over whole sequences. It is differentiable.

    For each head and token, `S = S * exp(log_w) + outer(S @ a, b) + outer(v, k)` and then `y = S @ r`.

    Args:
        r, log_w, k, v, a, b: Each is `[B, T, H, N]`. All have one dtype, except that log_w may have another.
        initial_state: `[sequences, H, N values, N keys]`, or None for zeros.
        cu_seqlens: The boundaries of packed sequences. With it, B is 1, and sequence i has the tokens from
            `cu_seqlens[i]` to `cu_seqlens[i + 1]`.

    Returns:
        y `[B, T, H, N]`, and the final states `[sequences, H, N values, N keys]` in at least fp32.
    """
    inputs = [r, log_w, k, v, a, b]
    _check_inputs(inputs, axes=("batch", "tokens", "heads", "head size"))
    lengths = sequence_lengths(r.shape[0], r.shape[1], cu_seqlens)
    batch = plan_states(lengths, r.shape[2], r.itemsize, r.device)
    y, final_state = wkv7_packed([tensor.flatten(0, 1) for tensor in inputs], initial_state, batch, backend)
    return y.reshape(r.shape), final_state


def wkv7_packed(inputs: list[Tensor], initial: Tensor | None, batch: StateBatch, backend: str) -> tuple[Tensor, Tensor]:
    """Run `wkv7` for a caller that has checked its inputs and has a `batch` from `plan_states`.

    `inputs` are r, log_w, k, v, a and b, each `[T, H, N]`, and `initial` is `[sequences, H, N, N]` or None for zeros.
    Returns y `[T, H, N]` and the final states `[sequences, H, N, N]`.
    """
    r = inputs[0]
    _, heads, dim = r.shape
    if initial is not None:
        expect_floats("initial_state", initial, (batch.slots, heads, dim, dim), r)
        initial = initial.to(wide_dtype(r.dtype))
    if not use_triton(backend, r):
        y, final_by_group = reference.wkv7_packed(inputs, initial, batch)
        slot_order = torch.cat([group.slots for group in batch.groups]).argsort()
        return y, torch.cat(final_by_group)[slot_order]
    from .functions import Wkv7Function, aligned, wkv7_forward

    inputs = [aligned(tensor) for tensor in inputs]
    initial = contiguous_or_none(initial)
    args = (*inputs, initial, batch.sequences, batch.blocks, batch.pieces, batch.split, backend == EXACT)
    if needs_grad(*inputs, initial):
        return Wkv7Function.apply(*args)
    save_for_backward = False
    y, final = wkv7_forward(*args, save_for_backward)
    return y, final


def wkv7_slots(
    r: Tensor,
    log_w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    states: Tensor,
    batch: StateBatch,
    *,
    backend: str = "auto",
) -> Tensor:
    """Continue the recurrences of an engine's sequences, updating their states in place. It is not differentiable.

    Args:
        r, log_w, k, v, a, b: Each is `[T, H, N]`, the new tokens of all sequences, packed in order.
        states: `[slots, H, N values, N keys]`, contiguous and in at least fp32.
        batch: Says which tokens and which slot each sequence has. See `StateBatch.build`.

    Returns:
        y `[T, H, N]`.
    """
    inputs = [r, log_w, k, v, a, b]
    _check_inputs(inputs, axes=("tokens", "heads", "head size"))
    _, heads, dim = r.shape
    expect("r", r, (batch.tokens, heads, dim), batch.sequences, None)
    expect("states", states, (max(len(states), batch.slots), heads, dim, dim), r, wide_dtype(r.dtype))
    if not states.is_contiguous() or needs_grad(*inputs, states):
        raise ValueError("wkv7_slots needs contiguous states, and has no gradient; call it under torch.no_grad()")
    if not use_triton(backend, r):
        y, final_by_group = reference.wkv7_packed(inputs, states, batch)
        for group, final in zip(batch.groups, final_by_group, strict=True):
            states[group.slots] = final
        return y
    from .kernels import intra_chunk, scan
    from .kernels_decode import step
    from .kernels_exact import recurrent
    from .kernels_tiles import suits_hopper

    inputs = [tensor.contiguous() for tensor in inputs]
    y = r.new_empty(r.shape)
    if len(batch.pieces) and backend == EXACT:
        on_hopper = suits_hopper(inputs)
        recurrent(inputs, batch.sequences, initial=states, final=states, y=y, skip_singles=True, on_hopper=on_hopper)
    elif len(batch.pieces):
        intra = intra_chunk(inputs, batch.blocks)
        scan(inputs, intra, batch.pieces, batch.split, initial=states, final=states, y=y)
    if batch.has_singles:
        step(inputs, states, batch.sequences, y)
    return y


def check_head_size(dim: int) -> None:
    """Raise unless the kernels take this head size. The twin is held to the same sizes."""
    if dim not in HEAD_SIZES:
        raise ValueError(f"head size {dim} is not supported; WKV-7 has {', '.join(map(str, HEAD_SIZES))}")


def _check_inputs(inputs: list[Tensor], axes: tuple[str, ...]) -> None:
    """Raise unless r has these axes, and log_w, k, v, a and b agree with it."""
    r, log_w, k, v, a, b = inputs
    if r.ndim != len(axes) or not r.is_floating_point():
        raise ValueError(f"r must be floats [{', '.join(axes)}], not {r.dtype} {list(r.shape)}")
    check_head_size(r.shape[-1])
    expect_floats("log_w", log_w, r.shape, r)
    for name, tensor in (("k", k), ("v", v), ("a", a), ("b", b)):
        expect(name, tensor, r.shape, r, r.dtype)
