"""Keeping a computation in fp64 although its code asks for less, as transformers' norms and RoPE do."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CASTS = {Tensor.float: torch.float32, Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
_DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like}
_PARITY_PACKAGE = __name__.rsplit(".", 2)[0]


class Widened(TorchFunctionMode):
    """Inside, every narrower floating tensor and dtype stands for `dtype`. `casts` names the code that asked."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.narrow = {own for own in _CASTS.values() if own.itemsize < dtype.itemsize}
        self.casts: dict[str, torch.dtype] = {}
        self.used = False  # whether anything was changed

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CASTS:
            func, args = Tensor.to, (args[0], _CASTS[func])
        if func is Tensor.view:  # a dtype here reinterprets bits
            result = func(*args, **kwargs)
        elif func in _DRAWS:  # another dtype would draw other numbers
            result = func(*args, **kwargs | {"dtype": torch.float32})
            self.used = True
        else:
            result = func(*self._wide(args, args), **{key: self._wide(value, args) for key, value in kwargs.items()})
        return self._wide(result, args) if isinstance(result, Tensor) else result

    def _wide(self, value: Any, args: Any) -> Any:
        if isinstance(value, Tensor):
            self.used |= value.dtype in self.narrow
            return value.to(self.dtype) if value.dtype in self.narrow else value
        if type(value) in (list, tuple):
            return type(value)([self._wide(item, args) for item in value])
        if isinstance(value, torch.dtype) and value in self.narrow:
            self.used = True
            if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
                self.casts[_caller()] = value
            return self.dtype
        return value


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", _PARITY_PACKAGE)):
        frame = frame.f_back
    return frame.f_code.co_qualname
