"""What every op shares: the choice between kernel and twin, argument checks and the precision of twins."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

EXACT = "exact"  # a back end: the Triton kernels, without the forms whose bits depend on the batch
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _settle_mkl() -> None:
    """If two threads share MKL's first call of a function, one can get errors of 1e-4 (PyTorch issue 188792)."""
    for dtype in (torch.float32, torch.float64):
        for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt):
            function(torch.ones(1, dtype=dtype, device="cpu"))


_settle_mkl()


def resolve_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """Return "triton" or "torch". A back end that cannot serve this device and dtype raises."""
    if backend not in ("auto", "triton", "torch", EXACT):
        raise ValueError(f"backend must be 'auto', 'triton', 'torch' or 'exact', not {backend!r}")
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return "torch"
    if dtype not in KERNEL_DTYPES:
        raise ValueError(f"the Triton kernels take float32, float16 or bfloat16, not {dtype}; use backend='torch'")
    if not torch.compiler.is_compiling():
        _check_triton(device, dtype)
    return "triton"


@cache
def _check_triton(device: torch.device, dtype: torch.dtype) -> None:
    if find_spec("triton") is None:
        raise ValueError("Triton is not installed; install it or use backend='torch'")
    from .launch import INTERPRETED

    if INTERPRETED and dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter computes bfloat16 wrongly; use float16, float32 or backend='torch'")
    if not INTERPRETED and device.type not in ("cuda", "meta"):
        raise ValueError(f"backend='triton' needs a CUDA device or TRITON_INTERPRET=1, and the device is {device}")


def use_triton(backend: str, x: Tensor) -> bool:
    return resolve_backend(backend, x.device, x.dtype) == "triton"


def expect_exact(backend: str, planned: bool) -> None:
    if backend == EXACT and not planned:
        raise ValueError("backend='exact' needs a batch that was built with exact=True")


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def expect(name: str, tensor: Tensor | None, shape: tuple[int, ...], beside: Tensor, dtype: torch.dtype | None) -> None:
    """Kernels trust their pointers, so every op checks its tensors first. None passes; so does any dtype for None."""
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.device != beside.device:
        raise ValueError(f"{name} must be on {beside.device}, not {tensor.device}")
    if dtype is not None and tensor.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, not {tensor.dtype}")


def expect_floats(name: str, tensor: Tensor, shape: tuple[int, ...], beside: Tensor) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(f"{name} must be a floating tensor of shape {list(shape)}, not {found}")
    expect(name, tensor, shape, beside, None)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would round x before a matmul."""
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


def contiguous_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def wide(x: Tensor) -> Tensor:
    """Promote to at least fp32, keeping fp64."""
    return x.to(wide_dtype(x.dtype))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
