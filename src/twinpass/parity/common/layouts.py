"""Giving a reference's norms their heads in our layout, where transformers passes the same values in another.

These norms work on the last axis alone, so the reference computes what it did.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...layers import Attention
from ...layers.gated_delta import GatedDeltaNet
from .names import NamePairing

# Brings a norm's argument into our layout, and returns it with the function that brings a result back.
Rearrange = Callable[[Tensor], tuple[Tensor, Callable[[Tensor], Tensor]]]


@contextmanager
def in_our_layouts(names: NamePairing, hooked: Mapping[str, nn.Module]) -> Iterator[None]:
    """Rearrange what enters and leaves the reference's `hooked` norms, outside the hooks that they already have."""
    with ExitStack() as handles:
        for name, rearrange in _rearrangements(names.candidate_modules):
            if name in hooked:
                _rearrange_around(hooked[name], rearrange, handles)
        yield


def _rearrangements(candidate_modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, Rearrange]]:
    for name, module in candidate_modules.items():
        if isinstance(module, Attention):
            yield f"{name}.q_norm", partial(_tokens_before_heads, heads=module.state.q_heads)
            yield f"{name}.k_norm", partial(_tokens_before_heads, heads=module.state.kv_heads)
        elif isinstance(module, GatedDeltaNet):
            yield f"{name}.norm", partial(_heads_apart, heads=module.state.value_heads)


def _rearrange_around(module: nn.Module, rearrange: Rearrange, handles: ExitStack) -> None:
    restorers: list[Callable[[Tensor], Tensor]] = []

    def before(_module: nn.Module, args: Any) -> tuple[Tensor, ...]:
        rearranged = [rearrange(argument) for argument in args]
        restorers.append(rearranged[0][1])
        return tuple(argument for argument, _ in rearranged)

    def after(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        return restorers.pop()(output)

    handles.enter_context(module.register_forward_pre_hook(before, prepend=True))
    handles.enter_context(module.register_forward_hook(after))


def _tokens_before_heads(x: Tensor, heads: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """View Gemma 3's `[B, heads, T, D]` as `[B, T, heads, D]`. With as many tokens as heads, the strides tell."""
    if x.ndim != 4 or x.shape[1] != heads or (x.shape[2] == heads and x.stride(1) >= x.stride(2)):
        return x, lambda output: output
    return x.transpose(1, 2), lambda output: output.transpose(1, 2)


def _heads_apart(x: Tensor, heads: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """View Gated DeltaNet's `[T * heads, D]` as `[T, heads, D]`."""
    if x.ndim != 2:
        return x, lambda output: output
    return x.unflatten(0, (-1, heads)), lambda output: output.flatten(0, 1)
