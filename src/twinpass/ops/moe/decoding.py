"""Which calls of the experts run on the kernels for a token or a few, which sort nothing, and on which of those."""

from typing import Any

from torch import Tensor

from ..quantized import QuantizedWeight, Weight
from ..quantized.products import suits_one_row
from ..runtime.backend import needs_grad, next_pow2
from . import kernels_decode, kernels_one_row, sizes
from .arguments import ExpertInputs, SharedExpert


def suits(inputs: ExpertInputs) -> bool:
    """Return whether `forward` can take these inputs, which need no gradient, and beats the grouped products."""
    if inputs.gate_up_a is not None or inputs.down_a is not None:
        return False
    if not sizes.uses_decode_kernels(tokens=inputs.x.shape[0], k=inputs.k, experts=len(inputs.down)):
        return False
    return not inputs.is_quantized or (_can_hold_rows(inputs.gate_up, 1) and _can_hold_rows(inputs.down, inputs.k))


def _can_hold_rows(weight: Weight, experts: int) -> bool:
    """Return whether a weight is quantised in a layout of which a program can hold a row for this many experts."""
    if not isinstance(weight, QuantizedWeight) or not suits_one_row(weight):
        return False
    return next_pow2(experts) * next_pow2(weight.columns) <= sizes.MAX_ONE_ROW_COLUMNS


def takes_shared_expert(inputs: ExpertInputs, shared: SharedExpert) -> bool:
    """Return whether `forward` can run this shared expert inside the routed experts' kernels."""
    if inputs.transposed or inputs.is_quantized or needs_grad(*shared):
        return False
    return not any(isinstance(weight, QuantizedWeight) for weight in shared)


def forward(inputs: ExpertInputs, shared: SharedExpert | None) -> Tensor:
    """Return the output `[T, H]` of the routed experts, plus that of the shared one if it is given."""
    x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias = inputs[:7]
    activation = (inputs.alpha, inputs.limit)
    if isinstance(gate_up, QuantizedWeight) and isinstance(down, QuantizedWeight):
        return kernels_one_row.moe_one_row(
            x, topk_ids, topk_weights, *_flatten(gate_up), gate_up_bias, *_flatten(down), down_bias,
            inputs.transposed, *activation,
        )  # fmt: skip
    tensors = (x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias)
    if inputs.transposed:
        return kernels_decode.moe_decode_transposed(*tensors, *activation)
    shared_weights = [None if weight is None else weight.contiguous() for weight in shared or (None, None, None)]
    return kernels_decode.moe_decode(*tensors, *activation, *shared_weights)


def _flatten(weight: QuantizedWeight) -> tuple[Any, ...]:
    """Return a weight as `moe_one_row` takes it."""
    input_order = None if weight.input_order is None else weight.input_order.contiguous()
    return weight.codes, weight.scales, weight.zeros, input_order, weight.format, weight.group_size, weight.rounds_input
