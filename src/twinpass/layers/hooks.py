"""Checks of whether a fused kernel may stand in for a module's call.

A fused path reads a module's weights and never calls it. That is right only while the user has neither hooked the
module nor replaced it, so every fused path asks here first, at every call.
"""

from torch import nn

from ..ops.runtime.private import has_registered_hooks


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling the module does more than its class's `forward`, by a hook or a `forward` set on it."""
    return has_registered_hooks(module) or "forward" in module.__dict__


def is_unmodified(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether the module's class is exactly `kind`, not a subclass, and the module has no hooks."""
    return type(module) is kind and not has_hooks(module)
