"""The short convolution of Gated DeltaNet: causal, depthwise, within each packed sequence, and followed by SiLU."""

from torch import Tensor

from ..gated_delta import DeltaBatch, plan_sequences
from ..gated_delta.sizes import block_length
from ..runtime.backend import expect, expect_floats, needs_grad, use_triton
from ..runtime.packing import Boundaries, sequence_lengths
from . import reference

MAX_WIDTH = 8


def short_conv(x: Tensor, weight: Tensor, *, cu_seqlens: Boundaries = None, backend: str = "auto") -> Tensor:
    """Return `silu(sum(weight[:, i] * x[t - (width - 1) + i] for i in range(width)))` for each token t of a sequence.

    It is differentiable.

    Args:
        x: `[B, T, channels]`, as the result is. Before a sequence's first token come zeros.
        weight: `[channels, width]` in any float dtype.
        cu_seqlens: The boundaries of packed sequences, as in `gated_delta_rule`.
    """
    if x.ndim != 3:
        raise ValueError(f"x must be floats [batch, tokens, channels], not {x.dtype} {list(x.shape)}")
    lengths = sequence_lengths(x.shape[0], x.shape[1], cu_seqlens)
    batch = plan_sequences(lengths, block_length(x.itemsize), x.device)
    return short_conv_packed(x.flatten(0, 1), weight, batch, backend=backend).view(x.shape)


def short_conv_packed(
    x: Tensor, weight: Tensor, batch: DeltaBatch, conv_state: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """Compute `short_conv` for a planned batch, whose sequences may continue in slots.

    Args:
        x: `[T, channels]`, the new tokens of all sequences.
        weight: `[channels, width]` in any float dtype.
        batch: Says which tokens and which slot each sequence has.
        conv_state: `[slots, width, channels]`, contiguous and in x's dtype, which is updated in place. The input at
            position p of a sequence is in row `p % width` of its slot. Without it the sequences must be whole, and the
            op is differentiable.
    """
    if x.ndim != 2 or weight.ndim != 2 or not x.is_floating_point():
        raise ValueError(
            f"x must be floats [tokens, channels] and weight [channels, width], not {x.dtype} {list(x.shape)} and "
            f"{list(weight.shape)}"
        )
    channels, width = x.shape[1], weight.shape[1]
    check_width(width)
    expect("x", x, (len(batch.owners), channels), batch.owners, None)
    expect_floats("weight", weight, (channels, width), x)
    if conv_state is not None:
        expect("conv_state", conv_state, (max(len(conv_state), batch.slots_needed), width, channels), x, x.dtype)
        if not conv_state.is_contiguous() or needs_grad(x, weight, conv_state):
            raise ValueError("with slots, short_conv needs them contiguous and has no gradient; use torch.no_grad()")
    elif batch.earlier.any():
        raise ValueError("sequences that have earlier tokens need a conv_state")
    if not use_triton(backend, x):
        return reference.short_conv(x, weight, batch, conv_state)
    from . import functions

    return functions.short_conv(x, weight, batch, conv_state)


def check_width(width: int) -> None:
    """Raise unless the kernels take this width. The twin is held to the same."""
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"the convolution's width must be from 1 to {MAX_WIDTH}, not {width}")
