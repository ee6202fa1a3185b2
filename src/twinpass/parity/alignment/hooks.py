"""Forward hooks that see every tensor that enters or leaves a module, and can replace it and its gradient."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops.runtime.private import torch_function_disabled
from ..common.nested import find_tensors, map_tensors
from ..report import ROOT
from .errors import ALL_ROWS, RowSelection
from .matching import TensorSignature

TensorsByPath = dict[str, Tensor]
GradientHook = Callable[[Tensor], Tensor]  # sees a gradient, and returns the one that the backward pass goes on with


class ModuleCall(NamedTuple):
    """One call of a module. In both models the module goes by the candidate's name for it."""

    name: str
    number: int = 0  # how many calls of this module came before


class HookPoint(NamedTuple):
    """The place where a call's arguments go in, or where its outputs come out."""

    call: ModuleCall
    is_input: bool


ROOT_CALL = ModuleCall(ROOT)
MODEL_INPUT = HookPoint(ROOT_CALL, is_input=True)
MODEL_OUTPUT = HookPoint(ROOT_CALL, is_input=False)


class _ReplacedArgument(NamedTuple):
    """What it takes to pass a module's in-place write to a replaced argument on to the caller's tensor."""

    original: Tensor
    replacement: Tensor
    values_on_entry: Tensor


class Tracer:
    """Follows one run of a model. A subclass says in `visit` what to do at each hook point.

    A run of a module is one forward pass. A run of an engine is many, each on some of the tokens. Then `begin_pass`
    tells which tokens the next pass holds, and only tensors with a row for each of them are visited.
    """

    def __init__(self) -> None:
        self.call_stack = [ROOT_CALL]
        self.call_counts: Counter[str] = Counter()  # in this pass, by module name
        self.rows: RowSelection = ALL_ROWS  # where this pass's tokens lie among those of the whole run
        self.num_tokens: int | None = None  # in this pass, or None if the run is a single pass
        self._hook_handles = ExitStack()
        self._replaced_arguments: list[list[_ReplacedArgument]] = []  # a list for each call that has not returned

    def visit(self, point: HookPoint, tensors: TensorsByPath) -> TensorsByPath:
        """See the tensors at a hook point, and return replacements for any of them."""
        raise NotImplementedError

    @property
    def has_replaced_input(self) -> bool:
        """Whether the innermost running module was given the truth as its input."""
        return False

    def begin_pass(self, rows: Tensor) -> None:
        """Start a forward pass on the tokens whose indices in the whole run are `rows[num_tokens]`."""
        self.call_counts.clear()
        self.rows = rows
        self.num_tokens = len(rows)

    def signature(self, tensor: Tensor) -> TensorSignature:
        """Return a tensor's signature. In a run of many passes it is that of one token, which all passes share."""
        if self.num_tokens is None:
            return TensorSignature.of(tensor)
        return TensorSignature((tensor.numel() // self.num_tokens,), tensor.is_floating_point())

    def visit_output(self, point: HookPoint, output: Any) -> Any:
        """Visit the tensors inside a module's output, and return the output with their replacements."""
        replacements = self._visit_comparable(point, find_tensors(output))
        if not replacements:
            return output
        return map_tensors(output, replacements.get)

    @contextmanager
    def hooked(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        """Hook the modules until the context ends. Hooks that a module already has count as part of the module."""
        with self._hook_handles as handles:
            for name, module in modules.items():
                before_call = partial(self._before_call, name, _positional_names(module))
                handles.enter_context(module.register_forward_pre_hook(before_call, prepend=True, with_kwargs=True))
                handles.enter_context(module.register_forward_hook(self._after_call))
            yield

    def remove_hooks(self) -> None:
        """Remove the hooks early, before a backward pass in which activation checkpointing calls modules again."""
        self._hook_handles.close()

    def _visit_comparable(self, point: HookPoint, tensors: TensorsByPath) -> TensorsByPath:
        with torch_function_disabled():  # the tracer's arithmetic must neither be upcast nor count as a choice
            return self.visit(point, {path: tensor for path, tensor in tensors.items() if self._is_comparable(tensor)})

    def _is_comparable(self, tensor: Tensor) -> bool:
        """Return whether a tensor is dense, real and not empty and, in a run of many passes, has a row per token."""
        if tensor.is_nested or tensor.is_complex() or tensor.layout != torch.strided or tensor.numel() == 0:
            return False
        if self.num_tokens is None:
            return True
        return tensor.shape[:1] == (self.num_tokens,) or tensor.shape[:2] == (1, self.num_tokens)

    def _before_call(
        self, name: str, positional_names: list[str], module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Visit a call's arguments by their names, and return the args and kwargs that the module should get."""
        call = ModuleCall(name, self.call_counts[name])
        self.call_counts[name] += 1
        variadic_names = [str(position) for position in range(len(positional_names), len(args))]
        named_args = dict(zip(positional_names + variadic_names, args, strict=False))
        tensors = {
            path: tensor
            for key, argument in (named_args | kwargs).items()
            for path, tensor in find_tensors(argument, key, tuples_only=True).items()
            if not isinstance(tensor, nn.Parameter)
        }
        replacements = self._visit_comparable(HookPoint(call, is_input=True), tensors)
        self.call_stack.append(call)
        self._replaced_arguments.append(
            [
                _ReplacedArgument(tensors[path], replacement, replacement.detach().clone())
                for path, replacement in replacements.items()
            ]
        )

        def with_replacements(key: str, argument: Any) -> Any:
            return map_tensors(argument, replacements.get, key, tuples_only=True)

        new_args = tuple(with_replacements(key, argument) for key, argument in named_args.items())
        new_kwargs = {key: with_replacements(key, argument) for key, argument in kwargs.items()}
        return new_args, new_kwargs

    def _after_call(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Visit a call's output, and return the output that its caller should get."""
        for original, replacement, values_on_entry in self._replaced_arguments.pop():
            if not torch.equal(replacement, values_on_entry) and not values_on_entry.isnan().any():
                original.copy_(replacement)  # the module wrote to its input, and its caller may count on that
        return self.visit_output(HookPoint(self.call_stack.pop(), is_input=False), output)


def _positional_names(module: nn.Module) -> list[str]:
    """Return the names of the arguments that the module's `forward` takes by position."""
    positional_kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    arguments = inspect.signature(module.forward).parameters.values()
    return [argument.name for argument in arguments if argument.kind in positional_kinds]


def straight_through(tensor: Tensor, values: Tensor, gradient_hook: GradientHook | None = None) -> Tensor:
    """Return a new tensor that holds `values`, in the strides of `tensor`, and whose gradient flows back to `tensor`.

    On its way there the gradient passes through `gradient_hook`.
    """
    return _StraightThroughFunction.apply(tensor, values.detach(), gradient_hook)


class _StraightThroughFunction(torch.autograd.Function):
    """Replaces a tensor's values in the forward pass, and lets a hook see or replace its gradient in the backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor, gradient_hook: GradientHook | None) -> Tensor:
        ctx.gradient_hook = gradient_hook
        ctx.set_materialize_grads(False)  # a missing gradient must not look like one of zeros
        if 0 in tensor.stride():  # an expanded tensor's layout cannot be written to
            return values.clone()
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad_output is None or ctx.gradient_hook is None:
            return grad_output, None, None
        with torch_function_disabled():
            return ctx.gradient_hook(grad_output), None, None
