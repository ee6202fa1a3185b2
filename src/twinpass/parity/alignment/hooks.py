"""Hooks that show a visitor every tensor that enters or leaves a module, and put its replacements in their place."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..common.nested import Form, find_tensors, map_tensors
from .errors import Rows

ROOT = "(root)"


class Call(NamedTuple):
    name: str
    number: int = 0  # of the calls of this module


class Site(NamedTuple):
    call: Call
    entering: bool


RESULT = Site(Call(ROOT), False)
Leaves = dict[str, Tensor]


class Tracer:
    """A subclass says in `visit` what to do at each site.

    A run is one pass through the model or, for an engine, many. Then `rows` tells which tokens a pass holds, and only
    tensors with a row for each token are visited.
    """

    def __init__(self) -> None:
        self.stack = [Call(ROOT)]
        self.calls: Counter[str] = Counter()
        self.rows: Rows = slice(None)
        self.tokens: int | None = None
        self.hooking = ExitStack()  # closed before the backward pass, where checkpointing calls modules again
        self._lent: list[list[tuple[Tensor, Tensor, Tensor]]] = []

    def visit(self, site: Site, leaves: Leaves) -> Leaves:
        raise NotImplementedError

    def begin(self, rows: Tensor) -> None:
        self.calls.clear()
        self.rows, self.tokens = rows, len(rows)

    def form(self, tensor: Tensor) -> Form:
        if self.tokens is None:
            return Form.of(tensor)
        return Form((tensor.numel() // self.tokens,), tensor.is_floating_point())

    def show(self, site: Site, value: Any) -> Any:
        """Visit the tensors of any nested value, and return it with their replacements."""
        replaced = self._visit(site, find_tensors(value))
        return map_tensors(value, lambda path, tensor: replaced.get(path, tensor)) if replaced else value

    @contextmanager
    def hooked(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        """A module's own hooks count as part of it."""
        with self.hooking as stack:
            for name, module in modules.items():
                enter = partial(self._enter, name, _argument_names(module))
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            yield

    def _visit(self, site: Site, leaves: Leaves) -> Leaves:
        with torch._C.DisableTorchFunction():  # our own arithmetic is neither widened nor a choice
            return self.visit(site, {path: tensor for path, tensor in leaves.items() if self._comparable(tensor)})

    def _comparable(self, tensor: Tensor) -> bool:
        if tensor.is_nested or tensor.is_complex() or tensor.layout != torch.strided or tensor.numel() == 0:
            return False
        return self.tokens is None or tensor.shape[:1] == (self.tokens,) or tensor.shape[:2] == (1, self.tokens)

    def _enter(self, name: str, names: list[str], _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call(name, self.calls[name])
        self.calls[name] += 1
        named = dict(zip([*names, *map(str, range(len(names), len(args)))], args, strict=False))
        leaves = {
            path: tensor
            for key, value in (named | kwargs).items()
            for path, tensor in find_tensors(value, key, mutable=False).items()
            if not isinstance(tensor, nn.Parameter)
        }
        replaced = self._visit(Site(call, True), leaves)
        self.stack.append(call)
        self._lent.append([(leaves[path], new, new.detach().clone()) for path, new in replaced.items()])

        def put(key: str, value: Any) -> Any:
            return map_tensors(value, lambda path, tensor: replaced.get(path, tensor), key, mutable=False)

        return tuple(put(*item) for item in named.items()), {key: put(key, value) for key, value in kwargs.items()}

    def _leave(self, _: nn.Module, __: Any, output: Any) -> Any:
        for original, given, before in self._lent.pop():
            if not torch.equal(given, before) and not before.isnan().any():
                original.copy_(given)  # the module wrote to its input, and its caller may count on that
        return self.show(Site(self.stack.pop(), False), output)


def _argument_names(module: nn.Module) -> list[str]:
    arguments = inspect.signature(module.forward).parameters.values()
    return [own.name for own in arguments if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]


def relay(tensor: Tensor, value: Tensor, on_gradient: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """A new tensor that holds `value` in the strides of `tensor`. Its gradient goes there, through `on_gradient`."""
    return _Relay.apply(tensor, value.detach(), on_gradient)


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: Tensor, on_gradient: Any) -> Tensor:
        ctx.on_gradient = on_gradient
        ctx.set_materialize_grads(False)
        if 0 in tensor.stride():
            return value.clone()
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        with torch._C.DisableTorchFunction():
            return gradient if gradient is None or ctx.on_gradient is None else ctx.on_gradient(gradient), None, None
