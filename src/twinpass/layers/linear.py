"""Dense projections, alone or stacked so that one kernel serves several."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from .hooks import is_unmodified
from .lora import LoRAWeights, add_lora


class Linear(nn.Linear):
    """`lora` is an adapter that trains. An engine sets `served_lora` for one step."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False, *, backend: str = "auto") -> None:
        super().__init__(in_features, out_features, bias)
        self.backend = backend
        self.lora: LoRAWeights | None = None
        self.served_lora: ops.Factors | None = None

    def forward(self, input: Tensor) -> Tensor:
        x = input if input.ndim == 2 else input.reshape(-1, self.in_features)
        y, lora = ops.linear(x, self.weight, self.bias, backend=self.backend), self.lora
        if factors := self.served_lora if lora is None else lora.factors(lora.draw_keep(x.shape[0])):
            y = add_lora(y, x, factors, self.backend)
        return y if input.ndim == 2 else y.view(*input.shape[:-1], self.out_features)


def is_plain_linear(linear: nn.Module) -> bool:
    return is_unmodified(linear, Linear) and linear.lora is None and linear.served_lora is None


def in_parts(linear: nn.Module, x: Tensor) -> Tensor:
    """`linear(x)` for a caller that takes it in parts."""
    if isinstance(linear, Linear) and is_plain_linear(linear):
        return ops.linear_parts(x, linear.weight, linear.bias, backend=linear.backend)
    return linear(x)


class Stacked:
    """Moves the weights of projections that read one input into one matrix. Theirs become views of it."""

    def __init__(self, linears: Sequence[Linear]) -> None:
        self.weight = _stack([linear.weight for linear in linears])
        self.bias = None if linears[0].bias is None else _stack([linear.bias for linear in linears])

    def stands_for(self, linears: Sequence[nn.Module]) -> bool:
        """False once a projection is hooked, adapted, replaced, moved or copied, and whenever gradients are on."""
        if torch.is_grad_enabled() or not all(map(is_plain_linear, linears)):
            return False
        return _views(self.weight, linears, "weight") and _views(self.bias, linears, "bias")


def _stack(parts: list[Tensor]) -> nn.Parameter:
    whole = torch.cat([part.detach() for part in parts])
    for part, view in zip(parts, whole.split([len(part) for part in parts]), strict=True):
        part.data = view
    return nn.Parameter(whole, requires_grad=False)


def _views(whole: Tensor | None, linears: Sequence[nn.Module], name: str) -> bool:
    parts = [getattr(linear, name) for linear in linears]
    if whole is None:
        return all(part is None for part in parts)
    address = whole.data_ptr()
    for part in parts:
        if part is None or part.data_ptr() != address or not part.is_contiguous():
            return False
        address += part.nbytes
    return True
