"""How kernels are launched: overlapped with their predecessor on Hopper, or only compiled.

With programmatic dependent launch (PDL) a kernel starts while the one before it still runs, and fetches its weights
meanwhile. Every kernel calls `join` before it reads an activation or writes anything.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = bool(triton.knobs.runtime.interpret)

_compiled: ContextVar[list[Any] | None] = ContextVar("compiled", default=None)


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside, kernels compile in parallel and do not run, so their outputs are garbage. Yields the compiled kernels."""
    kernels: list[Any] = []
    token = _compiled.set(kernels)
    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, triton.AsyncCompileMode(pool):
            yield kernels
    finally:
        _compiled.reset(token)
    kernels[:] = {id(k): k for k in (k.result() if hasattr(k, "result") else k for k in kernels)}.values()


@cache
def _has_pdl(device: torch.device) -> bool:
    if INTERPRETED:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return bool(target.backend == "cuda" and target.arch >= 90)


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument. An empty grid does nothing."""
    if 0 in grid:
        return
    device = first.device
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, first, *args, **options)
    pdl, collected = _has_pdl(device), _compiled.get()
    compiled = kernel.run(first, *args, grid=grid, warmup=collected is not None, PDL=pdl, launch_pdl=pdl, **options)
    if collected is not None:
        collected.append(compiled)


@triton.jit
def release(PDL: tl.constexpr) -> None:
    """Let the next kernel start."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def join(PDL: tl.constexpr) -> None:
    """Let the next kernel start, and wait until every earlier one has finished."""
    release(PDL)
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Ask Hopper to bring `size` bytes into L2. Both arguments must be multiples of 16 bytes."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [start.to(tl.int64), size.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
