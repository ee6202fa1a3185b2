"""Several projections of one input as one matrix, so that one kernel serves them all."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import ops
from ..ops.quantized.stacking import are_views_of, can_stack, stack_and_share
from .linear import Linear, can_skip_call, is_plain_linear


class StackedProjections:
    """The weights of a sublayer's projections `linears[span]`, as one matrix `[sum of out_features, in_features]`.

    Making it moves the weights there, and turns each projection's own into a view. So it takes no more memory, and a
    write to either shows in both. The same goes for the biases. While the engine serves adapters, it sets
    `served_lora` to those of all these projections together.
    """

    def __init__(self, linears: Sequence[Linear], span: slice) -> None:
        self.span = span
        members = linears[span]
        self.weight = stack_and_share([linear.weight for linear in members])
        self.bias: Any = None if members[0].bias is None else stack_and_share([linear.bias for linear in members])
        self.served_lora: ops.DenseLora | None = None

    def can_replace(self, linears: Sequence[Any]) -> bool:
        """Return whether one product with the stacked weight equals calling `linears[span]`.

        That ends once a projection is hooked, replaced, moved, copied or given an adapter of its own. It is never so
        while gradients are on, since they would not reach the projections' parameters.
        """
        members = linears[self.span]
        is_covered = is_plain_linear if self.served_lora is None else can_skip_call
        if torch.is_grad_enabled() or not all(map(is_covered, members)):
            return False
        biases = [linear.bias for linear in members]
        has_its_biases = all(bias is None for bias in biases) if self.bias is None else are_views_of(self.bias, biases)
        return has_its_biases and are_views_of(self.weight, [linear.weight for linear in members])


def stack_projections(linears: Sequence[Linear]) -> list[StackedProjections]:
    """Stack projections into as few matrices as keep their order. That is one, unless their formats differ."""
    starts = [0]
    for index in range(1, len(linears)):
        if not can_stack([linears[starts[-1]].weight, linears[index].weight]):
            starts.append(index)
    stops = [*starts[1:], len(linears)]
    return [StackedProjections(linears, slice(start, stop)) for start, stop in zip(starts, stops, strict=True)]
