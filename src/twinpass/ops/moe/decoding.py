"""Running the experts for a token or a few, as in decoding, on the float or the quantised kernels that sort nothing."""

from typing import Any

from torch import Tensor

from ..quantized import QuantizedWeight, Weight
from ..quantized.products import suits_one_row
from ..quantized.weight import ROW_TENSORS
from ..runtime.backend import needs_grad, next_pow2
from . import kernels_decode, kernels_one_row, sizes
from .arguments import ExpertInputs, SharedExpert


def suits_inputs(inputs: ExpertInputs) -> bool:
    """Return whether the decoding kernels can take these inputs, which need no gradient, and are faster."""
    if inputs.gate_up_a is not None or inputs.down_a is not None:
        return False
    has_4_bits = isinstance(inputs.gate_up, QuantizedWeight) and inputs.gate_up.bits == 4
    if not sizes.uses_decode_kernels(inputs.x.shape[0], inputs.k, len(inputs.down), has_4_bits):
        return False
    return not inputs.is_quantized or (_can_hold_rows(inputs.gate_up, 1) and _can_hold_rows(inputs.down, inputs.k))


def _can_hold_rows(weight: Weight, experts: int) -> bool:
    """Return whether a weight is quantised in a layout of which a program can hold a row for this many experts."""
    if not isinstance(weight, QuantizedWeight) or weight.input_order is not None or not suits_one_row(weight):
        return False
    return next_pow2(experts) * next_pow2(weight.columns) * weight.bits <= sizes.MAX_ONE_ROW_BITS


def takes_shared_expert(inputs: ExpertInputs, shared: SharedExpert) -> bool:
    """Return whether `forward` can run this shared expert inside the routed experts' kernels."""
    if inputs.transposed or needs_grad(*shared) or isinstance(shared.gate, QuantizedWeight):
        return False
    if not inputs.is_quantized:
        return isinstance(shared.gate_up, Tensor) and isinstance(shared.down, Tensor)
    if inputs.gate_up_bias is not None or inputs.down_bias is not None or inputs.limit is not None:
        return False
    if not (_is_like_routed(shared.gate_up, inputs.gate_up) and _is_like_routed(shared.down, inputs.down)):
        return False
    return _can_hold_rows(inputs.down, inputs.k + 1)


def _is_like_routed(shared: Weight, routed: Weight) -> bool:
    """Return whether a shared expert's weight is quantised, and could be one of the routed experts'."""
    if not (isinstance(shared, QuantizedWeight) and isinstance(routed, QuantizedWeight)):
        return False
    if shared.shape != routed.shape[1:] or shared.layout != routed.layout:
        return False
    return shared.contiguous() is shared and suits_one_row(shared)


def forward(inputs: ExpertInputs, shared: SharedExpert | None) -> Tensor:
    """Return the output `[T, H]` of the routed experts, plus that of the shared one if it is given."""
    routing = (inputs.topk_ids, inputs.topk_weights)
    activation = (inputs.alpha, inputs.limit)
    if isinstance(inputs.gate_up, QuantizedWeight) and isinstance(inputs.down, QuantizedWeight):
        return kernels_one_row.moe_one_row(
            inputs.x, *routing, *_projection_arguments(inputs.gate_up, inputs.gate_up_bias),
            *_projection_arguments(inputs.down, inputs.down_bias), *_shared_arguments(shared),
            inputs.transposed, *activation,
        )  # fmt: skip
    tensors = (inputs.x, inputs.gate_up, inputs.down, *routing, inputs.gate_up_bias, inputs.down_bias)
    if inputs.transposed:
        return kernels_decode.moe_decode_transposed(*tensors, *activation)
    shared_weights = [None if weight is None else weight.contiguous() for weight in shared or (None, None, None)]
    return kernels_decode.moe_decode(*tensors, *activation, *shared_weights)


def _projection_arguments(weight: QuantizedWeight, bias: Tensor | None) -> tuple[Any, ...]:
    """Return a projection as `moe_one_row` takes it."""
    return weight.codes, weight.scales, weight.zeros, weight.format, weight.group_size, weight.rounds_input, bias


def _shared_arguments(shared: SharedExpert | None) -> tuple[Any, ...]:
    """Return a quantised shared expert, or the absence of one, as `moe_one_row` takes it."""
    if shared is None:
        return (None,) * (2 * len(ROW_TENSORS) + 1)
    tensors = [getattr(weight, name) for weight in (shared.gate_up, shared.down) for name in ROW_TENSORS]
    return *tensors, None if shared.gate is None else shared.gate.contiguous()
