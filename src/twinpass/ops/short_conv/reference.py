"""The twin of the short convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gated_delta.batch import DeltaBatch
from ..runtime.backend import wide, wide_dtype


def short_conv(x: Tensor, weight: Tensor, batch: DeltaBatch, conv_state: Tensor | None) -> Tensor:
    """Return the activated convolution of `x[T, channels]`, and update `conv_state` if it is given."""
    channels, width = weight.shape
    weight = weight.to(wide_dtype(x.dtype))
    outputs = []
    for rows, slots, earlier, _ in batch.groups:
        count = rows.shape[1]
        positions = earlier[:, None] + torch.arange(1 - width, count, device=x.device)
        if conv_state is None:
            before = x.new_zeros(len(rows), width - 1, channels)
        else:
            positions_before = positions[:, : width - 1]
            before = torch.where(
                positions_before[..., None] < 0, 0, conv_state[slots[:, None], positions_before % width]
            )
            kept = min(count, width)
            conv_state[slots[:, None], positions[:, -kept:] % width] = x[rows[:, -kept:]]
        joined = wide(torch.cat([before, x[rows]], 1))
        total = joined[:, :count] * weight[:, 0]
        for tap in range(1, width):
            total = total + joined[:, tap : tap + count] * weight[:, tap]
        outputs.append(F.silu(total).to(x.dtype).flatten(0, 1))
    row_order = torch.cat([group.rows.flatten() for group in batch.groups]).argsort()
    return torch.cat(outputs)[row_order]
