"""RWKV's token shift: each token mixed with the one before it, in up to six proportions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.backend import expect, expect_floats, needs_grad, use_triton
from ..wkv7.batch import StateBatch
from . import reference

MAX_MIXES = 6


def token_shift(
    h: Tensor, mixes: Sequence[Tensor], batch: StateBatch, states: Tensor | None = None, *, backend: str = "auto"
) -> Sequence[Tensor]:
    """`h + (previous - h) * mix` for `h[T, C]` and each `mix[C]`. Differentiable, unless there are `states`.

    Before a sequence comes zero, or its slot of contiguous `states[slots, C]`, which then takes its last row.
    """
    if h.ndim != 2 or not 1 <= len(mixes) <= MAX_MIXES:
        raise ValueError(f"token_shift takes h [tokens, channels] and 1 to {MAX_MIXES} mixes")
    expect_floats("h", h, (batch.tokens, h.shape[1]), batch.firsts)
    for mix in mixes:
        expect_floats("each mix", mix, h.shape[1:], h)
    if states is not None:
        expect("states", states, (max(len(states), batch.slots), h.shape[1]), h, h.dtype)
        if not states.is_contiguous() or needs_grad(h, states, *mixes):
            raise ValueError("states must be contiguous, and have no gradient; call under torch.no_grad()")
    if not use_triton(backend, h):
        return reference.token_shift(h, mixes, batch, states)
    from . import kernels

    h, mixes = h.contiguous(), [mix.contiguous() for mix in mixes]
    if needs_grad(h, *mixes):
        return _Shift.apply(batch, h, *mixes)
    return kernels.forward(h, mixes, batch.firsts, batch.sequences, states)


class _Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch: StateBatch, h: Tensor, *mixes: Tensor) -> tuple[Tensor, ...]:
        from . import kernels

        ctx.save_for_backward(batch.firsts, h, *mixes)
        return tuple(kernels.forward(h, mixes, batch.firsts, batch.sequences, None))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        from . import kernels

        firsts, h, *mixes = ctx.saved_tensors
        return None, *kernels.backward([dy.contiguous() for dy in dys], h, mixes, firsts)
