"""The four products of the rows with a base weight, each by the kernel that suits the weight and the rows.

A quantised weight is decoded inside the product. With very many rows it is faster to dequantise it first, and then its
floats live for that one product. The forward pass does that only on Hopper, where both ways give the same bits.
"""

import torch
from torch import Tensor

from ..fp8.kernels_rounding import round_rows
from ..quantized import QuantizedWeight, Weight, dequantize
from ..runtime.launch import INTERPRETED, can_launch_gluon
from . import kernels, kernels_quantized, sizes
from .arguments import ExpertInputs
from .kernels_tiles import SortedPairs


def gate_up(inputs: ExpertInputs, pairs: SortedPairs, shrunk: Tensor | None, for_backward: bool) -> list[Tensor]:
    """Return `activations[rows, I]`, and with `for_backward`, `projected[rows, 2 * I]`."""
    x = inputs.x
    weight = inputs.gate_up
    terms = (inputs.gate_up_bias, shrunk, inputs.gate_up_b, inputs.topk_weights)
    if isinstance(weight, QuantizedWeight) and weight.input_order is not None:
        # Each expert has its own order, so each pair becomes a token with one expert.
        x = _reorder(x, pairs, weight.input_order, gather=True)
        weight = weight.in_stored_order()
        pairs = pairs._replace(k=1)
    weight = _dequantize_if_faster(weight, inputs, backward=False)
    if isinstance(weight, Tensor):
        transposed = _is_transposed(inputs.gate_up, inputs)
        interleaved = inputs.transposed
        return kernels.moe_gate_up(
            x, *pairs, weight, *terms, transposed, inputs.alpha, inputs.limit, for_backward, interleaved
        )
    return kernels_quantized.moe_quantized_gate_up(
        *_round_if_needed(x, weight), *pairs, *_flatten(weight, backward=False), *terms,
        inputs.transposed, inputs.alpha, inputs.limit, for_backward, x.dtype,
    )  # fmt: skip


def down(inputs: ExpertInputs, pairs: SortedPairs, activations: Tensor, shrunk: Tensor | None) -> Tensor:
    """Return the down projection of `activations[rows, I]`, in the order of the pairs: `[pairs, H]`."""
    weight = inputs.down
    terms = (inputs.down_bias, shrunk, inputs.down_b, inputs.topk_weights)
    if isinstance(weight, QuantizedWeight) and weight.input_order is not None:
        activations = _reorder(activations, pairs, weight.input_order, gather=False)
        weight = weight.in_stored_order()
    weight = _dequantize_if_faster(weight, inputs, backward=False)
    if isinstance(weight, Tensor):
        return kernels.moe_down(activations, *pairs, weight, *terms, _is_transposed(inputs.down, inputs))
    return kernels_quantized.moe_quantized_down(
        *_round_if_needed(activations, weight), *pairs, *_flatten(weight, backward=False), *terms, activations.dtype
    )


def down_backward(inputs: ExpertInputs, pairs: SortedPairs, grad_output: Tensor, grad_shrunk: Tensor | None) -> Tensor:
    """Return the gradient `[rows, I]` of the activations, given that of the output `[T, H]`."""
    weight = _dequantize_if_faster(inputs.down, inputs, backward=True)
    adapter = (grad_shrunk, inputs.down_a, inputs.down_keep)
    if isinstance(weight, Tensor):
        return kernels.moe_down_backward(grad_output, *pairs, weight, *adapter, _is_transposed(inputs.down, inputs))
    gather = True
    return kernels_quantized.moe_quantized_backward(
        grad_output, *pairs, *_flatten(weight, backward=True), *adapter, gather
    )


def x_backward(inputs: ExpertInputs, pairs: SortedPairs, grad_projected: Tensor, grad_shrunk: Tensor | None) -> Tensor:
    """Return each pair's term `[pairs, H]` of the gradient of x, given the gradient `[rows, 2 * I]` of gate and up."""
    weight = _dequantize_if_faster(inputs.gate_up, inputs, backward=True)
    adapter = (grad_shrunk, inputs.gate_up_a, inputs.gate_up_keep)
    if isinstance(weight, Tensor):
        return kernels.moe_x_backward(grad_projected, *pairs, weight, *adapter, _is_transposed(inputs.gate_up, inputs))
    gather = False
    return kernels_quantized.moe_quantized_backward(
        grad_projected, *pairs, *_flatten(weight, backward=True), *adapter, gather
    )


def _dequantize_if_faster(weight: Weight, inputs: ExpertInputs, backward: bool) -> Weight:
    """Return the floats `[E, out, in]` of a quantised weight whose product is faster with them, or else the weight.

    The backward kernel takes no input order, so such a weight is always dequantised for it. On other cards than Hopper
    the two ways add in different orders, so the forward pass always decodes there.
    """
    if isinstance(weight, Tensor):
        return weight
    if not backward and (weight.rounds_input or not (INTERPRETED or can_launch_gluon(weight.codes))):
        return weight
    dtype = inputs.x.dtype
    rows_per_expert = sizes.rows_per_expert(inputs.x.shape[0], inputs.k, len(weight))
    is_int4_in_chunks = weight.format == "int4" and not sizes.has_odd_groups(weight.columns, weight.group_size)
    decodes_in_pairs = not backward and is_int4_in_chunks and weight.scales.dtype == dtype and dtype.itemsize == 2
    if weight.input_order is None and not sizes.dequantizes_first(rows_per_expert, decodes_in_pairs):
        return weight
    return dequantize(weight, dtype, backend="triton")


def _reorder(x: Tensor, pairs: SortedPairs, input_order: Tensor, *, gather: bool) -> Tensor:
    """Return a projection's input in each expert's order of columns. With `gather`, it goes from tokens to pairs."""
    return kernels_quantized.moe_reorder(x, *pairs, input_order, gather)


def _is_transposed(given_weight: Weight, inputs: ExpertInputs) -> bool:
    """Return whether the floats of one of the inputs' weights lie as `[E, in, out]`."""
    return inputs.transposed and isinstance(given_weight, Tensor)


def _round_if_needed(x: Tensor, weight: QuantizedWeight) -> tuple[Tensor, Tensor | None]:
    """Return the FP8 codes and the scales of a product's input if the weight rounds it, or else the input and None."""
    return round_rows(x, weight.group_size) if weight.rounds_input else (x, None)


def _flatten(weight: QuantizedWeight, backward: bool) -> kernels_quantized.FlatWeight:
    """Return a weight as the launchers take it."""
    codes = weight.codes.view(torch.float8_e4m3fn) if weight.rounds_input and not backward else weight.codes
    return kernels_quantized.FlatWeight(
        codes, weight.scales, weight.zeros, weight.format, weight.columns, weight.group_size
    )
