"""RWKV's token shift: each token is interpolated with the one before it, in up to six proportions at once."""

from collections.abc import Sequence

from torch import Tensor

from ..runtime.backend import expect, expect_floats, needs_grad, use_triton
from ..wkv7.batch import StateBatch
from . import reference

MAX_MIXES = 6  # RWKV-7's time mix has one for each of r, w, k, v, a and g


def token_shift(
    h: Tensor, mixes: Sequence[Tensor], batch: StateBatch, states: Tensor | None = None, *, backend: str = "auto"
) -> Sequence[Tensor]:
    """Return `h + (previous - h) * mix` for each mix, where `previous` is the token before in the same sequence.

    It is differentiable, unless there are `states`.

    Args:
        h: `[T, C]`, the tokens of all sequences, packed in order. Each result has its shape and dtype.
        mixes: From one to six vectors `[C]`.
        batch: Says which tokens and which slot each sequence has.
        states: `[slots, C]`, contiguous. A sequence's slot holds the token before its first, and is overwritten with
            its last. Without `states`, and for a fresh sequence, the token before the first is zero.
    """
    if h.ndim != 2 or not 1 <= len(mixes) <= MAX_MIXES:
        raise ValueError(f"token_shift takes h [tokens, channels] and 1 to {MAX_MIXES} mixes")
    channels = h.shape[1]
    expect_floats("h", h, (batch.tokens, channels), batch.firsts)
    for mix in mixes:
        expect_floats("each mix", mix, (channels,), h)
    if states is not None:
        expect("states", states, (max(len(states), batch.slots), channels), h, h.dtype)
        if not states.is_contiguous() or needs_grad(h, states, *mixes):
            raise ValueError("states must be contiguous, and have no gradient; call under torch.no_grad()")
    if not use_triton(backend, h):
        return reference.token_shift(h, mixes, batch, states)
    from . import functions, kernels

    h = h.contiguous()
    mixes = [mix.contiguous() for mix in mixes]
    if needs_grad(h, *mixes):
        return functions.TokenShiftFunction.apply(batch, h, *mixes)
    return kernels.forward(h, mixes, batch, states)
