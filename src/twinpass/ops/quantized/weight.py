"""`QuantizedWeight`: a matrix, or a stack of experts' matrices, held as small codes with a scale for each group."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ..runtime.backend import KERNEL_DTYPES, ceil_div, contiguous_or_none, expect
from . import reference
from .formats import FORMATS, pack_codes, packed_width, unpack_codes

ROW_TENSORS = ("codes", "scales", "zeros")  # the buffers that have a row for each row of the weight
FORMAT_KEY = "_extra_state"  # torch's name for the entry of a state dict in which a weight says what its codes are


class QuantizedWeight(nn.Module):
    """A frozen weight `[N, K]`, or for experts `[E, N, K]`, whose elements are `(level of a code - zero) * scale`.

    It stands where a float weight would, in a layer and in an op, and has that weight's `shape`, `dtype` and `device`.
    An op rounds its elements to the dtype of the input. Rows share nothing, so they can be sliced and stacked freely.
    Unlike a tensor, and like any module, it is changed in place by `to`, `cpu` and their like.

    format: a key of `FORMATS`.
    codes: `[..., N, packed width]`, from `pack_codes`.
    scales: `[..., N, groups]`, one for each `group_size` columns of a row. The last group may be short.
    zeros: uint8, like the scales. Only an integer format has them, and without them its zero is the middle code.
    input_order: int32 `[..., columns]`, the input feature that each stored column multiplies, if they are not in order.
        GPTQ's activation order is held so. A feature may recur in columns of zeros, which fill up a group.
    rounds_input: whether a product first rounds its input to FP8 too, with a scale for each token and group, as FP8
        tensor cores need.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    input_order: Tensor | None

    def __init__(
        self,
        format: str,
        codes: Tensor,
        scales: Tensor,
        *,
        in_features: int,
        group_size: int,
        dtype: torch.dtype,
        zeros: Tensor | None = None,
        input_order: Tensor | None = None,
        rounds_input: bool = False,
    ) -> None:
        super().__init__()
        self.format = format
        self.in_features = in_features
        self.columns = in_features if input_order is None else input_order.shape[-1]
        self.group_size = min(group_size, self.columns)
        self.dtype = dtype
        self.rounds_input = rounds_input
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("zeros", zeros)
        self.register_buffer("input_order", contiguous_or_none(input_order))
        self._check()

    @classmethod
    def from_codes(cls, format: str, codes: Tensor, scales: Tensor, **options: Any) -> "QuantizedWeight":
        """Make a weight of uint8 `codes[..., N, columns]`, one for each element. The rest is as for the class."""
        options.setdefault("in_features", codes.shape[-1])
        return cls(format, pack_codes(codes, FORMATS[format].bits), scales.contiguous(), **options)

    @property
    def bits(self) -> int:
        """The size of a code."""
        return FORMATS[self.format].bits

    @property
    def shape(self) -> torch.Size:
        """The shape of the float weight that this stands for."""
        return torch.Size([*self.codes.shape[:-1], self.in_features])

    @property
    def ndim(self) -> int:
        """2 for a matrix, and 3 for experts."""
        return self.codes.ndim

    @property
    def device(self) -> torch.device:
        """The device of the codes."""
        return self.codes.device

    @property
    def layout(self) -> tuple[Any, ...]:
        """All that a kernel must know to decode a row, beside its length."""
        has_zeros = self.zeros is not None
        is_reordered = self.input_order is not None
        return self.format, self.group_size, self.scales.dtype, has_zeros, is_reordered, self.rounds_input

    @property
    def nbytes(self) -> int:
        """The memory that the weight takes."""
        return sum(tensor.nbytes for tensor in self.buffers())

    @property
    def requires_grad(self) -> bool:
        """False, since codes have no gradient. Setting it raises an error."""
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad:
            raise ValueError("a quantised weight cannot be trained; add a LoRA adapter, or call model.dequantize()")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, which must stay False."""
        self.requires_grad = requires_grad
        return self

    def numel(self) -> int:
        """Return the number of elements of the float weight that this stands for."""
        return self.shape.numel()

    def __len__(self) -> int:
        return self.codes.shape[0]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the float weight, computed in plain PyTorch."""
        return reference.dequantize(self, dtype or self.dtype)

    def unpacked_codes(self) -> Tensor:
        """Return the codes as uint8 `[..., N, columns]`."""
        return unpack_codes(self.codes, self.bits, self.columns)

    def replace(self, **changes: Any) -> "QuantizedWeight":
        """Return a weight that shares this one's tensors and settings, except for these arguments of the class."""
        names = ("format", *ROW_TENSORS, "in_features", "group_size", "dtype", "input_order", "rounds_input")
        return QuantizedWeight(**{name: getattr(self, name) for name in names} | changes)

    def map_rows(self, function: Callable[[Tensor], Tensor], **changes: Any) -> "QuantizedWeight":
        """Return the weight whose rows `function` picks. It gets each of `ROW_TENSORS`, and keeps its width."""
        tensors = {name: getattr(self, name) for name in ROW_TENSORS}
        picked = {name: function(tensor) for name, tensor in tensors.items() if tensor is not None}
        return self.replace(**picked | changes)

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """Return a view of some rows of the matrix, or of every expert's."""
        return self.map_rows(lambda tensor: tensor[..., start:stop, :])

    def expert(self, number: int) -> "QuantizedWeight":
        """Return a view `[N, K]` of one expert's matrix."""
        input_order = None if self.input_order is None else self.input_order[number]
        return self.map_rows(lambda tensor: tensor[number], input_order=input_order)

    def contiguous(self) -> "QuantizedWeight":
        """Return the weight with the contiguous tensors that kernels assume."""
        if all(tensor is None or tensor.is_contiguous() for tensor in (self.codes, self.scales, self.zeros)):
            return self
        return self.map_rows(Tensor.contiguous)

    def in_stored_order(self) -> "QuantizedWeight":
        """Return the weight `[..., N, columns]` that takes an input whose features are already in `input_order`."""
        return self if self.input_order is None else self.replace(input_order=None, in_features=self.columns)

    def copy_(self, source: "QuantizedWeight") -> "QuantizedWeight":
        """Overwrite the values in place with those of a weight that has the same layout, on any device."""
        if source._describe() != self._describe():
            raise ValueError(f"a weight of {source._describe()} cannot overwrite one of {self._describe()}")
        for name, tensor in self.named_buffers():
            tensor.copy_(source.get_buffer(name))
        return self

    def _describe(self) -> str:
        """Return all that decides how the weight lies in memory."""
        tensors = ", ".join(f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in self.named_buffers())
        return f"{self.extra_repr()} ({tensors})"

    def get_extra_state(self) -> Tensor:
        """Return the format's name as four bytes, for a state dict. Two formats' tensors may look alike."""
        return torch.tensor(list(self.format.ljust(4).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Take a state dict's record of its format, which must be this weight's."""
        self.check_format(state, "a weight in the state dict")

    def check_format(self, record: Tensor, name: str) -> None:
        """Raise unless what a state dict has under `FORMAT_KEY` for the named weight is this weight's format."""
        format = bytes(record.to(torch.uint8).tolist()).decode(errors="replace").strip()
        if format != self.format:
            raise ValueError(f"{name} is {format}, and the model's is {self.format}; quantise both alike")

    def extra_repr(self) -> str:
        return f"{self.format}, shape={list(self.shape)}, group_size={self.group_size}"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", function)
        raise TypeError(f"{name} cannot take a quantised weight; give it weight.dequantize(), or use twinpass.ops")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not hasattr(Tensor, name):
                raise
        raise AttributeError(f"a quantised weight has no {name}; use weight.dequantize().{name}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Let `to`, `half` and their like move the weight and set its `dtype`, but not round its scales."""
        scales_dtype = self.scales.dtype
        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        self.scales = self.scales.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[scales_dtype.itemsize])
        try:
            super()._apply(fn, recurse)
        finally:
            self.scales = self.scales.view(scales_dtype)
        return self

    def _check(self) -> None:
        """Raise unless the tensors fit each other, since kernels trust their pointers."""
        if self.format not in FORMATS:
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        codes = self.codes
        if codes.ndim not in (2, 3) or self.group_size < 1:
            raise ValueError("a quantised weight is a matrix or a stack of them, with groups of at least one column")
        rows = codes.shape[:-1]
        group_shape = (*rows, ceil_div(self.columns, self.group_size))
        codes_dtype = torch.uint8 if self.bits == 8 else torch.int32
        expect("codes", codes, (*rows, packed_width(self.columns, self.bits)), codes, codes_dtype)
        expect("scales", self.scales, group_shape, codes, None)
        expect("zeros", self.zeros, group_shape, codes, torch.uint8)
        expect("input_order", self.input_order, (*rows[:-1], self.columns), codes, torch.int32)
        if self.scales.dtype not in (*KERNEL_DTYPES, torch.uint8):
            raise ValueError(f"scales must be floats of 16 or 32 bits, or uint8 exponents, not {self.scales.dtype}")
        is_integer = FORMATS[self.format].default_zero is not None
        if not is_integer and (self.zeros is not None or self.input_order is not None):
            raise ValueError(f"only an integer format has zero points or an input order, and this is {self.format}")
        if self.rounds_input and self.format != "fp8":
            raise ValueError(f"only an fp8 weight can round its input, and this is {self.format}")


def _refuse_to_act_as_tensor(*_: Any) -> NoReturn:
    raise TypeError("a quantised weight is no tensor; call weight.dequantize() for its floats")


# A module's `float()` would return the weight itself with another dtype. A model's still reaches it, through `_apply`.
for _method in ("float", "double", "half", "bfloat16", "__getitem__", "__matmul__", "__rmatmul__"):
    setattr(QuantizedWeight, _method, _refuse_to_act_as_tensor)

Weight = Tensor | QuantizedWeight


def quantized_weights(module: nn.Module) -> dict[str, QuantizedWeight]:
    """Return the module's quantised weights, under the names that their float weights would have."""
    return {name: weight for name, weight in module.named_modules() if isinstance(weight, QuantizedWeight)}


def all_weights(module: nn.Module) -> list[Weight]:
    """Return the module's parameters, and then the quantised weights that `parameters()` leaves out."""
    return [*module.parameters(), *quantized_weights(module).values()]
