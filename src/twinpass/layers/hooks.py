"""Fused paths skip module calls. These checks say when nobody could notice."""

from torch import nn
from torch.nn.modules import module as registry


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_unmodified(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module is exactly a `kind`, neither replaced nor hooked."""
    return type(module) is kind and not has_hooks(module)
