"""Giving a reference the values of quantised weights as floats, so that the loss by quantising is no part of an error.

Where a weight rounds its input to FP8, the reference is made to round the same input.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...layers.quantized import is_transposed, quantized_weights
from ...ops.fp8.reference import round_to_fp8
from ...ops.quantized import QuantizedWeight
from ...ops.runtime.backend import wide
from ...ops.runtime.private import torch_function_disabled
from .names import NamePairing, uncompiled_name

_SAME_VALUES = 2**-8  # a relative difference that rounding to 16 bits explains, and that every quantiser exceeds
_OTHER_VALUES = 0.5  # a relative difference that no quantiser reaches
_PRODUCTS = {F.linear, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm}

# Gives the dtype that a product's input passes through on its way to FP8, from the weight that it is multiplied by.
InputDtypeRule = Callable[[QuantizedWeight], torch.dtype]


class _Replacement(NamedTuple):
    """A weight of the reference, and the quantised weight whose place it has."""

    layer: nn.Module
    attribute: str
    weight: QuantizedWeight
    transposed: bool  # whether the layer holds its floats as `[E, in, out]`
    keeps_values: bool = False  # whether the reference's own floats stay

    def floats(self, dtype: torch.dtype) -> Tensor:
        """Return the values that the reference is to run on, in its layout."""
        if self.keeps_values:
            return getattr(self.layer, self.attribute).detach().to(dtype, copy=True)
        floats = self.weight.dequantize(dtype)
        return (floats.mT if self.transposed else floats).contiguous()


class DequantizedReference:
    """Knows which of a reference's weights to replace, and replaces them for the length of a run.

    The reference's own quantised weights are dequantised. Its float weights take the values of the candidate's
    quantised ones, unless most already have them: then it is the dequantised model, and a difference is a fault.

    Attributes:
        notes: What a report should say about all this.
        mismatches: By the candidate's name for a weight, why it cannot have been made from the reference's.
    """

    def __init__(self, candidate: nn.Module, reference: nn.Module, names: NamePairing) -> None:
        self._reference = reference
        self._replacements = {
            id(weight): _Replacement(*_owner_of(reference, name), weight, is_transposed(reference, name))
            for name, weight in quantized_weights(reference).items()
        }
        self.notes: list[str] = []
        self.mismatches: dict[str, str] = {}
        self._pair_weights(candidate, names)
        if any(replacement.weight.rounds_input for replacement in self._replacements.values()):
            self.notes.append("The FP8 weights round their inputs to FP8.")

    def replaces(self, parameter: Tensor) -> bool:
        """Return whether this parameter of the reference is quantised in the candidate, and so has no gradient."""
        return id(parameter) in self._replacements

    @contextmanager
    def in_floats(
        self, dtype: torch.dtype, device: torch.device | None = None, input_dtype: InputDtypeRule | None = None
    ) -> Iterator[None]:
        """Put frozen floats of this dtype in the weights' places, until the context ends.

        With `input_dtype`, the products with weights that round their inputs do so too.
        """
        rounding_weights: dict[int, QuantizedWeight] = {}
        with ExitStack() as contexts:
            for replacement in self._replacements.values():
                target_device = device or getattr(replacement.layer, replacement.attribute).device
                floats = nn.Parameter(replacement.floats(dtype).to(target_device), requires_grad=False)
                contexts.enter_context(_holding(replacement.layer, replacement.attribute, floats))
                if replacement.weight.rounds_input:
                    rounding_weights[floats.untyped_storage().data_ptr()] = replacement.weight
            with _RoundingMode(rounding_weights, input_dtype) if rounding_weights and input_dtype else nullcontext():
                yield

    def _pair_weights(self, candidate: nn.Module, names: NamePairing) -> None:
        """Find the reference's counterpart of each of the candidate's quantised weights, and plan its replacement."""
        owners = {
            id(parameter): (layer, attribute)
            for layer in self._reference.modules()
            for attribute, parameter in layer.named_parameters(recurse=False)
        }
        differences: dict[str, tuple[int, float]] = {}  # the id of the reference's parameter, and how far off it is
        unpaired = []
        for compiled_name, weight in quantized_weights(candidate).items():
            name = uncompiled_name(compiled_name)
            counterpart = _find(self._reference, names.reference_parameter_name(name))
            transposed = is_transposed(candidate, compiled_name)
            if isinstance(counterpart, QuantizedWeight):
                replacement = self._replacements[id(counterpart)]
                rounds_input = weight.rounds_input and counterpart.format == "fp8"
                self._replacements[id(counterpart)] = replacement._replace(
                    weight=counterpart.replace(rounds_input=rounds_input)
                )
            elif id(counterpart) in owners and _could_be(counterpart, weight, transposed):
                self._replacements[id(counterpart)] = _Replacement(*owners[id(counterpart)], weight, transposed)
                floats = counterpart.detach().mT if transposed else counterpart.detach()
                differences[name] = (id(counterpart), _relative_difference(weight, floats))
            else:
                unpaired.append(name)
        if unpaired:
            self.notes.append(
                f"The reference has no float weight for {len(unpaired)} of the quantised ones, such as {unpaired[0]}, "
                "so their errors include any loss by quantising."
            )
        if differences:
            self._weigh_differences(differences)

    def _weigh_differences(self, differences: dict[str, tuple[int, float]]) -> None:
        """Decide whether the reference is the dequantised model or the original, and note what quantising lost."""
        typical = statistics.median_low(difference for _, difference in differences.values())
        if typical <= _SAME_VALUES:
            for key, difference in differences.values():
                if not difference <= _SAME_VALUES:
                    self._replacements[key] = self._replacements[key]._replace(keeps_values=True)
            self.notes.append("The reference is the dequantised model.")
            return
        worst = max(differences, key=lambda name: differences[name][1])
        self.notes.append(
            f"The reference ran on the candidate's dequantised weights. They differ from its own by {typical:.1%} in "
            f"the median, and by {differences[worst][1]:.1%} in {worst}."
        )
        for name, (_, difference) in differences.items():
            if not difference < _OTHER_VALUES:  # also true of NaN
                self.mismatches[name] = f"differs from the reference's by {difference:.0%}, more than quantising loses"


class _RoundingMode(TorchFunctionMode):
    """While active, rounds to FP8 the left side of every product whose right side is a view of one of some weights.

    An adapter has other weights, so it sees the input as it is. `weights` has them by the address of their floats.
    """

    def __init__(self, weights: dict[int, QuantizedWeight], input_dtype: InputDtypeRule) -> None:
        super().__init__()
        self._weights = weights
        self._input_dtype = input_dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) >= 2:
            with torch_function_disabled():
                args = self._with_rounded_input(*args)
        return func(*args, **kwargs or {})

    def _with_rounded_input(self, x: Tensor, floats: Tensor, *others: Any) -> Sequence[Any]:
        is_dense = floats.layout == torch.strided
        weight = self._weights.get(floats.untyped_storage().data_ptr()) if is_dense else None
        if weight is None:
            return x, floats, *others
        x = x.to_dense()  # the CPU's twin may pass oneDNN's layout
        narrowed = x.detach().to(self._input_dtype(weight)).to(wide(x).dtype)
        rounded = round_to_fp8(narrowed, weight.group_size).to(x.dtype)
        return rounded + (x - x.detach()), floats, *others


@contextmanager
def without_input_rounding(model: nn.Module) -> Iterator[bool]:
    """Have the model's FP8 weights take their inputs as they are. The context tells whether that changes any."""
    rounding = [weight for weight in quantized_weights(model).values() if weight.rounds_input]
    try:
        for weight in rounding:
            weight.rounds_input = False
        yield bool(rounding)
    finally:
        for weight in rounding:
            weight.rounds_input = True


@contextmanager
def _holding(layer: nn.Module, attribute: str, floats: nn.Parameter) -> Iterator[None]:
    """Make a layer's attribute these floats for a while, without changing the order of its parameters or modules."""
    original = getattr(layer, attribute)
    if isinstance(original, QuantizedWeight):
        vars(layer)[attribute] = floats  # which hides the submodule
        try:
            yield
        finally:
            del vars(layer)[attribute]
        return
    setattr(layer, attribute, floats)
    try:
        yield
    finally:
        setattr(layer, attribute, original)


def _find(model: nn.Module, name: str | None) -> Any:
    """Return the attribute of this dotted name, or None. It may be a property, as the weight of PEFT's layers is."""
    try:
        return attrgetter(name)(model) if name else None
    except AttributeError:
        return None


def _owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    layer_name, _, attribute = name.rpartition(".")
    return model.get_submodule(layer_name), attribute


def _could_be(parameter: Tensor, weight: QuantizedWeight, transposed: bool) -> bool:
    """Return whether a parameter holds plain floats in the weight's shape, and not another library's codes."""
    if not parameter.is_floating_point() or parameter.itemsize < 2 or parameter.ndim != weight.ndim:
        return False
    return (parameter.mT if transposed else parameter).shape == weight.shape


def _relative_difference(weight: QuantizedWeight, floats: Tensor) -> float:
    """Return the norm of the difference between the two, as a share of the norm of `floats`."""
    floats = floats.to(weight.device, torch.float32)
    difference = torch.linalg.vector_norm(weight.dequantize(torch.float32) - floats)
    return float(difference / torch.linalg.vector_norm(floats).clamp(min=1e-30))
