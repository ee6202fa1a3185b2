"""RWKV-7's recurrence: for each head `S = S * exp(log_w) + (S @ a) b^T + v k^T` and `y = S @ r`."""

from functools import lru_cache

import torch
from torch import Tensor

from ..runtime.backend import EXACT, contiguous_or_none, expect, expect_floats, needs_grad, use_triton, wide_dtype
from ..runtime.packing import Boundaries, sequence_lengths
from . import reference
from .batch import StateBatch
from .sizes import HEAD_SIZES

__all__ = ["HEAD_SIZES", "StateBatch", "wkv7", "wkv7_packed", "wkv7_slots"]

plan_states = lru_cache(16)(StateBatch.whole)


def wkv7(
    r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, *, initial_state: Tensor | None = None,
    cu_seqlens: Boundaries = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For inputs `[B, T, H, N]`: y, and each sequence's final state `[H, value, key]` in at least fp32. Differentiable.

    With `cu_seqlens`, B is 1 and sequence s has the tokens from `cu_seqlens[s]` to `cu_seqlens[s + 1]`.
    """
    inputs = _checked([r, log_w, k, v, a, b], "[batch, tokens, heads, head size]")
    batch = plan_states(sequence_lengths(r.shape[0], r.shape[1], cu_seqlens), r.shape[2], r.itemsize, r.device)
    y, final = wkv7_packed([x.flatten(0, 1) for x in inputs], initial_state, batch, backend)
    return y.reshape(r.shape), final


def wkv7_packed(inputs: list[Tensor], initial: Tensor | None, batch: StateBatch, backend: str) -> tuple[Tensor, Tensor]:
    """`wkv7` on checked inputs `[T, H, N]`, for a caller that keeps the result of `plan_states`."""
    r = inputs[0]
    shape, dtype = (batch.slots, *r.shape[1:], r.shape[2]), wide_dtype(r.dtype)
    if initial is not None:
        expect_floats("initial_state", initial, shape, r)
        initial = initial.to(dtype)
    if not use_triton(backend, r):
        y, finals = reference.packed(inputs, initial, batch)
        return y, torch.cat(finals)[torch.cat([group.slots for group in batch.groups]).argsort()]
    from .functions import Wkv7, wkv7_forward

    args = (
        *(x.contiguous() for x in inputs),
        contiguous_or_none(initial),
        batch.blocks,
        batch.pieces,
        batch.split,
        batch.slots,
    )
    y, final = Wkv7.apply(*args) if needs_grad(*inputs, initial) else wkv7_forward(*args, False)
    return y, final


def wkv7_slots(
    r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, states: Tensor, batch: StateBatch, *,
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    """y for inputs `[T, H, N]` that continue contiguous `states[slots, H, N, N]`, in place. Not differentiable."""
    inputs = _checked([r, log_w, k, v, a, b], "[tokens, heads, head size]")
    expect("r", r, (batch.tokens, *r.shape[1:]), batch.sequences, None)
    shape = (max(len(states), batch.slots), *r.shape[1:], r.shape[2])
    expect("states", states, shape, r, wide_dtype(r.dtype))
    if not states.is_contiguous() or needs_grad(*inputs, states):
        raise ValueError("wkv7_slots needs contiguous states, and has no gradient; call it under torch.no_grad()")
    if not use_triton(backend, r):
        y, finals = reference.packed(inputs, states, batch)
        for group, final in zip(batch.groups, finals, strict=True):
            states[group.slots] = final
        return y
    from .kernels import find_pairs, scan
    from .kernels_decode import step

    inputs, y = [x.contiguous() for x in inputs], r.new_empty(r.shape)
    exact = backend == EXACT  # the chunked form's bits depend on where the chunks are cut
    if len(batch.pieces) and not exact:
        scan(inputs, find_pairs(inputs, batch.blocks), batch.pieces, batch.split, False, states, states, y)
    if batch.has_singles or exact:
        step(inputs, states, batch.sequences, y, exact)
    return y


def check_head_size(dim: int) -> None:
    if dim not in HEAD_SIZES:
        raise ValueError(f"head size {dim} is not supported; WKV-7 has {', '.join(map(str, HEAD_SIZES))}")


def _checked(inputs: list[Tensor], form: str) -> list[Tensor]:
    r = inputs[0]
    if r.ndim != form.count(",") + 1 or not r.is_floating_point():
        raise ValueError(f"r must be floats {form}, not {r.dtype} {list(r.shape)}")
    check_head_size(r.shape[-1])
    expect_floats("log_w", inputs[1], r.shape, r)
    for name, x in zip("kvab", inputs[2:], strict=True):
        expect(name, x, r.shape, r, r.dtype)
    return inputs
