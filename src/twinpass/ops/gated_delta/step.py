"""A decode step of a whole Gated DeltaNet layer, from its input projections to its output projection, as one op."""

from torch import Tensor

from ..gated_norm import gated_rms_norm
from ..runtime.backend import EXACT, expect, expect_floats, needs_grad, use_triton
from ..short_conv import check_width, short_conv_packed
from . import delta_gates, gated_delta_slots
from .arguments import DeltaSlots, DeltaWeights, check_heads, check_slots, dense_rows
from .batch import DeltaBatch
from .layout import DeltaHeads, Projected


def can_fuse_decode(batch: DeltaBatch, backend: str) -> bool:
    """Return whether a step can take `gated_delta_step`, whose bits are not those of training."""
    is_padded = len(batch.sequences) != len(batch.owners)
    return not batch.prompts and not is_padded and backend != EXACT


def gated_delta_step(
    stacked: Tensor,
    weights: DeltaWeights,
    conv_state: Tensor,
    slots: DeltaSlots,
    batch: DeltaBatch,
    *,
    interleaved: bool = False,
    ba: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Advance each sequence by one token: `short_conv`, `delta_gates`, `gated_delta_slots` and `gated_rms_norm`.

    `stacked[T, width]` and `ba` are as `Projected.from_stacked` takes them, and `conv_state` is the convolution's
    slots. The result is `[T, value_heads * value_dim]`. It has no gradient.
    """
    if not can_fuse_decode(batch, backend) or needs_grad(stacked, ba, *weights.tensors):
        raise ValueError("gated_delta_step takes one token of each sequence, has no gradient, and is not exact")
    heads = _checked_heads(stacked, ba, weights, conv_state, slots, batch)
    if use_triton(backend, stacked):
        from .kernels_step import step

        stacked = dense_rows(stacked)
        ba = stacked[:, -2 * heads.value_heads :] if ba is None else dense_rows(ba)
        return step(stacked, ba, weights, conv_state, slots, batch.sequences, interleaved=interleaved)
    projected = Projected.from_stacked(stacked, heads, interleaved, ba)
    q, k, v = heads.split(short_conv_packed(projected.qkv, weights.conv, batch, conv_state, backend=backend))
    g, beta = delta_gates(projected.a, projected.b, weights.log_rate, weights.bias, backend=backend)
    output = gated_delta_slots(q, k, v, g, beta, slots, batch, backend=backend)
    return gated_rms_norm(output, heads.values(projected.z), weights.norm, weights.eps, backend=backend).flatten(1)


def _checked_heads(
    stacked: Tensor, ba: Tensor | None, weights: DeltaWeights, conv_state: Tensor, slots: DeltaSlots, batch: DeltaBatch
) -> DeltaHeads:
    """Return the heads that the slots have, and raise unless all arguments agree with them."""
    if slots.states.ndim != 4 or slots.keys.ndim != 4 or weights.conv.ndim != 2:
        raise ValueError("slots.states and slots.keys must have four axes, and weights.conv two")
    slot_count, value_heads, value_dim, key_dim = slots.states.shape
    heads = DeltaHeads(slots.keys.shape[1], value_heads, key_dim, value_dim)
    width = weights.conv.shape[1]
    check_heads(*heads)
    check_width(width)
    stacked_widths = heads.widths if ba is None else heads.widths[:-2]
    expect("stacked", stacked, (len(batch.owners), sum(stacked_widths)), batch.owners, None)
    expect("ba", ba, (len(stacked), 2 * value_heads), stacked, stacked.dtype)
    expect_floats("weights.conv", weights.conv, (heads.conv_channels, width), stacked)
    expect_floats("weights.log_rate", weights.log_rate, (value_heads,), stacked)
    expect_floats("weights.bias", weights.bias, (value_heads,), stacked)
    expect_floats("weights.norm", weights.norm, (value_dim,), stacked)
    expect("conv_state", conv_state, (slot_count, width, heads.conv_channels), stacked, stacked.dtype)
    if not conv_state.is_contiguous():
        raise ValueError("conv_state must be contiguous")
    _, k, v = heads.split(stacked[:, : heads.conv_channels])
    check_slots(slots, k, v, batch.slots_needed)
    return heads
