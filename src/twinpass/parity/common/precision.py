"""Running a model in another precision.

That takes two things. `temporarily_cast` changes the dtype of the tensors that the model holds. `UpcastMode` overrides
the casts in its code: transformers' norms and RoPE, for example, compute in float32 even when given float64.
"""

import copy
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...hf import is_experts, unfuse
from ...ops.quantized import QuantizedWeight, Weight
from .model_state import attribute_tables, restoring_state

# The smallest budget for a relative error in each dtype that can be checked.
ERROR_FLOOR = {torch.float64: 1e-13, torch.float32: 1e-6, torch.float16: 2**-12, torch.bfloat16: 2**-9}

# Gives a floating tensor's new dtype from the module that holds it, its name there, and the tensor.
DtypeRule = Callable[[nn.Module, str, Tensor], torch.dtype]

_CAST_METHODS = {Tensor.float: torch.float32, Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
_RANDOM_FUNCTIONS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like}
# transformers replaces these functions of a model's file by fla's and causal-conv1d's, if it can import them.
_OPTIONAL_KERNELS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)
_PARITY_PACKAGE = __name__.rsplit(".", 2)[0]  # all of twinpass.parity, since other folders have function modes too


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without its prefix, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def main_dtype(tensors: Iterable[Weight]) -> torch.dtype | None:
    """Return the floating dtype of 16 bits or more that holds the most elements, or None if there is none."""
    num_elements: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            num_elements[tensor.dtype] += tensor.numel()
    return num_elements.most_common(1)[0][0] if num_elements else None


def is_from_package(module: nn.Module, package: str) -> bool:
    """Return whether the module's class, or one of its bases, is defined in this top-level package."""
    return any(base.__module__.partition(".")[0] == package for base in type(module).__mro__)


@contextmanager
def temporarily_cast(model: nn.Module, dtype_rule: DtypeRule, device: torch.device | None = None) -> Iterator[None]:
    """Swap the model's tensors for cast ones and turn its fused kernels off, until the context ends.

    twinpass's layers run their PyTorch twins, and transformers' experts their eager loop, which alone takes float64.
    Unlike a deep copy, this works for patched forwards and hooks, and a tensor that keeps its dtype costs no memory.
    Quantised weights stay as they are; `DequantizedReference` puts floats in their place.
    """
    cast_tensors: dict[int, Tensor] = {}  # by the id of the original, so that tied weights stay tied

    def cast(module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in cast_tensors:
            dtype = dtype_rule(module, name, tensor) if tensor.is_floating_point() else tensor.dtype
            replacement = tensor.detach().to(device or tensor.device, dtype, copy=tensor.is_inference())
            if isinstance(tensor, nn.Parameter):
                replacement = nn.Parameter(replacement, tensor.requires_grad)
            cast_tensors[id(tensor)] = replacement
        return cast_tensors[id(tensor)]

    with restoring_state(model), without_optional_kernels(model):
        for module in unfuse(model).modules():
            if isinstance(module, QuantizedWeight):
                continue
            for table in attribute_tables(module):
                tensors = {name: value for name, value in table.items() if isinstance(value, Tensor)}
                table.update({name: cast(module, name, tensor) for name, tensor in tensors.items()})
            attributes = vars(module)
            if "backend" in attributes and is_from_package(module, "twinpass"):
                attributes["backend"] = "torch"
            if is_experts(module):
                attributes["config"] = copy.deepcopy(attributes["config"])
                attributes["config"]._experts_implementation = "eager"
        yield


@contextmanager
def without_optional_kernels(model: nn.Module) -> Iterator[None]:
    """Have a model of transformers' run its Gated DeltaNet in plain PyTorch, which alone takes any dtype and device."""
    file_names = {type(module).__module__ for module in model.modules() if is_from_package(module, "transformers")}
    namespaces = [vars(sys.modules[name]) for name in file_names if name in sys.modules]
    replaced = [(table, name, table[name]) for table in namespaces for name in _OPTIONAL_KERNELS if table.get(name)]
    try:
        for table, name, function in replaced:
            table[name] = inspect.unwrap(function)
        yield
    finally:
        for table, name, function in replaced:
            table[name] = function


class UpcastMode(TorchFunctionMode):
    """While active, replaces every narrower floating tensor and dtype in a call of torch with `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.overridden_casts: dict[str, torch.dtype] = {}  # the dtype that was asked for, by the function that asked
        self.changed_anything = False
        self._narrow_dtypes = {narrow for narrow in _CAST_METHODS.values() if narrow.itemsize < dtype.itemsize}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CAST_METHODS:  # `x.float()` becomes `x.to(torch.float32)`, whose dtype can be replaced
            args = (args[0], _CAST_METHODS[func])
            func = Tensor.to
        if func is Tensor.view:  # a dtype here reinterprets bits
            result = func(*args, **kwargs)
        elif func in _RANDOM_FUNCTIONS:  # another dtype would draw other numbers
            result = func(*args, **kwargs | {"dtype": torch.float32})
            self.changed_anything = True
        else:
            wide_args = self._upcast(args, args)
            wide_kwargs = {key: self._upcast(value, args) for key, value in kwargs.items()}
            result = func(*wide_args, **wide_kwargs)
        return self._upcast(result, args) if isinstance(result, Tensor) else result

    def _upcast(self, value: Any, call_args: Any) -> Any:
        """Return `value` with its narrow tensors and dtypes widened. It belongs to a call with `call_args`."""
        if isinstance(value, Tensor) and value.dtype in self._narrow_dtypes:
            self.changed_anything = True
            return value.to(self.dtype)
        if type(value) in (list, tuple):
            return type(value)([self._upcast(item, call_args) for item in value])
        if isinstance(value, torch.dtype) and value in self._narrow_dtypes:
            self.changed_anything = True
            # Only a cast of floats loses precision, unlike one of integers or the making of a new tensor.
            if call_args and isinstance(call_args[0], Tensor) and call_args[0].is_floating_point():
                self.overridden_casts[_calling_function()] = value
            return self.dtype
        return value


def _calling_function() -> str:
    """Return the qualified name of the innermost running function that is neither torch's nor this package's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", _PARITY_PACKAGE)):
        frame = frame.f_back
    return frame.f_code.co_qualname
