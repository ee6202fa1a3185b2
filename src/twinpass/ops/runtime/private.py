"""Every use of a private part of torch or Triton. No other module of twinpass has one."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals


def has_registered_hooks(module: nn.Module) -> bool:
    """Return whether a forward or backward hook, the module's or a global one, runs when the module is called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the dict in which a module keeps its direct parameters. Writing to it changes the module."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its direct buffers. Writing to it changes the module."""
    return module._buffers


def child_modules(module: nn.Module) -> Iterable[tuple[str, nn.Module | None]]:
    """Return a module's children by name. Unlike `named_children`, it repeats a child that has several names."""
    return module._modules.items()


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    """Return whether the module's buffer of this name is part of its state dict."""
    return name not in module._non_persistent_buffers_set


def is_compiled_in_place(module: nn.Module) -> bool:
    """Return whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def write_count(tensor: Tensor) -> int:
    """Return how many in-place writes to the tensor autograd has seen. It misses those made through `.data`."""
    return tensor._version


def torch_function_disabled() -> AbstractContextManager[Any]:
    """Return a context in which no torch function mode or tensor subclass sees the calls."""
    return torch._C.DisableTorchFunction()


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, with few launches."""
    torch._foreach_copy_(list(targets), list(sources))


def norm_of_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the 2-norm of each tensor, with few launches."""
    return torch._foreach_norm(list(tensors))


def nccl_options(timeout: timedelta) -> Any:
    """Return the options of a NCCL process group whose collectives give up after `timeout`."""
    distributed: Any = torch.distributed
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def loopback_gloo_options(timeout: timedelta) -> Any:
    """Return the options of a gloo process group that listens on loopback alone and gives up after `timeout`."""
    distributed: Any = torch.distributed
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return options
