"""What every op shares: the choice between its kernel and its twin, argument checks and the precision of twins.

An op's twin is its plain PyTorch version, in `reference.py`.
"""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from ..quantized import Weight

EXACT = "exact"  # This back end is the Triton kernels without the forms whose bits depend on the batch.
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_MIN_COMPUTE_CAPABILITY = 8  # Ampere. Older cards, such as the T4, give a kernel 64 to 96 KB of shared memory.
_gpu_obstacles: dict[torch.device, str] = {}

_IntOrArray = TypeVar("_IntOrArray", int, np.ndarray)


def _warm_up_mkl() -> None:
    """Make MKL's first call of each function on one thread.

    If two threads share that call, one of them can get errors of 1e-4 (PyTorch issue 188792).
    """
    for dtype in (torch.float32, torch.float64):
        for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt):
            function(torch.ones(1, dtype=dtype, device="cpu"))


_warm_up_mkl()


def resolve_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Return "triton" or "torch". A back end that cannot serve this device and dtype raises.

    "auto" is the kernels on a GPU that can run them. On any other GPU it is the twins, with a warning.
    """
    if backend not in ("auto", "triton", "torch", EXACT):
        raise ValueError(f"backend must be 'auto', 'triton', 'torch' or 'exact', not {backend!r}")
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return "torch"
    obstacle = _gpu_obstacle(device) if device.type == "cuda" else ""
    if obstacle and backend == "auto":
        if not torch.compiler.is_compiling():
            _announce_torch_backend(device, obstacle)
        return "torch"
    if obstacle:
        raise ValueError(f"the Triton kernels cannot run on {device}: {obstacle}; use backend='torch'")
    if dtype not in KERNEL_DTYPES:
        raise ValueError(f"the Triton kernels take float32, float16 or bfloat16, not {dtype}; use backend='torch'")
    if not torch.compiler.is_compiling():
        _check_triton(device, dtype)
    return "triton"


def _gpu_obstacle(device: torch.device) -> str:
    """Return why the kernels cannot run on a GPU, or "" if they can."""
    if torch.version.hip is not None:
        return "they are written for NVIDIA's GPUs, and this torch is built for ROCm"
    if device not in _gpu_obstacles:
        if torch.compiler.is_compiling():  # a trace cannot search for a package, and torch.compile needs Triton itself
            return ""
        _gpu_obstacles[device] = _find_nvidia_obstacle(device)
    return _gpu_obstacles[device]


def _find_nvidia_obstacle(device: torch.device) -> str:
    if find_spec("triton") is None:
        return "Triton is not installed"
    major, minor = torch.cuda.get_device_capability(device)
    if major < _MIN_COMPUTE_CAPABILITY:
        return (
            f"they need the shared memory of compute capability {_MIN_COMPUTE_CAPABILITY}.0, and it has {major}.{minor}"
        )
    return ""


@cache
def _announce_torch_backend(device: torch.device, obstacle: str) -> None:
    message = f"the Triton kernels cannot run on {device}: {obstacle}. twinpass uses the slower torch back end"
    warnings.warn(f"{message}; pass backend='torch' to choose it yourself", RuntimeWarning, stacklevel=3)


@cache
def _check_triton(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless Triton is installed and can run kernels on this device in this dtype."""
    if find_spec("triton") is None:
        raise ValueError("Triton is not installed; install it or use backend='torch'")
    from .launch import INTERPRETED

    if INTERPRETED and dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter computes bfloat16 wrongly; use float16, float32 or backend='torch'")
    if not INTERPRETED and device.type not in ("cuda", "meta"):
        raise ValueError(f"backend='triton' needs a CUDA device or TRITON_INTERPRET=1, and the device is {device}")


def use_triton(backend: str, x: Tensor) -> bool:
    """Return whether an op on `x` runs its kernel and not its twin. A back end that cannot serve `x` raises."""
    return resolve_backend(backend, x.device, x.dtype) == "triton"


def expect_exact(backend: str, planned: bool) -> None:
    """Raise if the back end is the exact one and the batch was not `planned` for it."""
    if backend == EXACT and not planned:
        raise ValueError("backend='exact' needs a batch that was built with exact=True")


def needs_grad(*tensors: "Weight | None") -> bool:
    """Return whether autograd would record an op on these tensors."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def expect(
    name: str, tensor: "Weight | None", shape: tuple[int, ...], same_device_as: Tensor, dtype: torch.dtype | None
) -> None:
    """Raise unless the argument `name` has this shape and dtype, and is on the other tensor's device.

    Kernels trust their pointers, so every op checks its tensors first. A tensor of None passes, and a `dtype` of None
    allows any.
    """
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.device != same_device_as.device:
        raise ValueError(f"{name} must be on {same_device_as.device}, not {tensor.device}")
    if dtype is not None and tensor.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, not {tensor.dtype}")


def expect_floats(name: str, tensor: Tensor, shape: tuple[int, ...], same_device_as: Tensor) -> None:
    """Raise unless the argument `name` is a tensor of this shape in any float dtype, on the other tensor's device."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        actual_type = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(f"{name} must be a floating tensor of shape {list(shape)}, not {actual_type}")
    expect(name, tensor, shape, same_device_as, None)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast would round `x` before a matmul, or None if it would leave `x` alone."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


def contiguous_or_none(tensor: Tensor | None) -> Tensor | None:
    """Return an optional tensor in the contiguous layout that kernels assume."""
    return None if tensor is None else tensor.contiguous()


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which sums over `dtype` are taken: float32, or float64 for float64."""
    return torch.promote_types(dtype, torch.float32)


def wide(x: Tensor) -> Tensor:
    """Return `x` in at least float32. Float64 stays, so that a twin run in it can serve as the truth."""
    return x.to(wide_dtype(x.dtype))


def ceil_div(a: _IntOrArray, b: int) -> _IntOrArray:
    """Return `a / b` rounded up, for an integer or an array of them."""
    return -(-a // b)


def next_pow2(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
