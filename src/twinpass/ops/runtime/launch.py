"""How kernels are launched: overlapped with their predecessor on Hopper, or only compiled.

With programmatic dependent launch (PDL) a kernel starts while the one before it still runs, and fetches its weights
meanwhile. Every kernel calls `join` before it reads an activation or writes anything.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import replay

INTERPRETED = bool(triton.knobs.runtime.interpret)

_Result = TypeVar("_Result")
_THREADS = min(os.cpu_count() or 1, 16)
_REMEMBERED = 4096
_launches: dict[tuple[Any, ...], tuple[replay.Runner, Any, list[Any]]] = {}  # runner, handles and last arguments
_compiled: ContextVar[list[Any] | None] = ContextVar("compiled", default=None)


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside, kernels compile in parallel and do not run, so their outputs are garbage. Yields the compiled kernels."""
    kernels: list[Any] = []
    token = _compiled.set(kernels)
    try:
        with ThreadPoolExecutor(_THREADS) as pool, triton.AsyncCompileMode(pool):
            yield kernels
    finally:
        _compiled.reset(token)
    kernels[:] = {id(k): k for k in (k.result() if hasattr(k, "result") else k for k in kernels)}.values()


def load_kernels(kernels: list[Any]) -> None:
    """Load compiled kernels on the current GPU.

    In Triton 3.6 each new signature costs a run of the C compiler, so threads fill that cache first. Their launchers
    are dropped: all are imported under one module name, and a thread may get another's.
    """
    build = triton.runtime.driver.active.launcher_cls
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), kernels))
    for kernel in kernels:
        _ = kernel.run


@cache
def _arch(device: torch.device) -> int:
    """The compute capability, as 90 for Hopper, or 0 where there is none."""
    if INTERPRETED:
        return 0
    target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument. An empty grid does nothing, nor do fake tensors.

    A launch like an earlier one skips Triton's dispatch, which takes the host longer than a small kernel takes the GPU.
    """
    if isinstance(first, FakeTensor) or 0 in grid:
        return
    index = first.get_device()
    if index >= 0 and index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return launch(kernel, grid, first, *args, **options)
    if index < 0 or INTERPRETED or _compiled.get() is not None:
        _dispatch(kernel, grid, (first, *args), options)
        return
    traits, values = _traits((first, *args))
    key = (kernel.fn, index, grid, *options, *options.values(), *traits)
    if known := _launches.get(key):
        known[0](torch._C._cuda_getCurrentRawStream(index), *known[1], *values, *known[2])
    else:
        compiled = _dispatch(kernel, grid, (first, *args), options)
        runner = partial(compiled.run, *(*grid, 1, 1)[:3])
        handles = compiled.function, compiled.packed_metadata, None, None, None  # the last are for Triton's hooks
        known = runner, handles, [options[name] for name in kernel.arg_names[len(values) :]]
        if len(_launches) >= _REMEMBERED:
            _launches.clear()
        _launches[key] = known
    replay.record(known[0], known[1], (first, *args), known[2])


def _traits(args: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """All that a compiled kernel can depend on, and the arguments with addresses in place of tensors."""
    traits: list[Any] = []
    values = []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            value = arg.data_ptr()
            traits += arg.dtype, arg.is_cuda, value % 16 == 0
        else:
            value = arg
            traits += type(arg), arg
        values.append(value)
    return traits, values


def _dispatch(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Adds to `options` those that depend on the chip."""
    arch, collected = _arch(args[0].device), _compiled.get()
    options["PDL"] = options["launch_pdl"] = arch >= 90
    if arch not in (90, 100):  # launch sizes count on the 227 KB of shared memory that only these have
        options["num_stages"] = 2
    compiled = kernel.run(*args, grid=grid, warmup=collected is not None, **options)
    if collected is not None:
        collected.append(compiled)
    return compiled.result() if collected is None and hasattr(compiled, "result") else compiled


def compilable(launcher: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make a launcher one opaque step to torch.compile. Eager calls skip the dispatcher, and are replayed.

    It may only allocate with `new_empty` and launch. On fake tensors it is therefore its own shape function.
    """
    op = torch.library.custom_op(f"twinpass::{launcher.__name__}", launcher, mutates_args=())
    op.register_fake(launcher)

    def call(*args: Any) -> _Result:
        if torch.compiler.is_compiling():
            return op(*args)
        return launcher(*args) if INTERPRETED or _compiled.get() is not None else replay.run(launcher, args)

    return call


@triton.jit
def release(PDL: tl.constexpr) -> None:
    """Let the next kernel start."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def join(PDL: tl.constexpr, HOLD: tl.constexpr = False) -> None:
    """Wait until every earlier kernel has finished. The next one may start meanwhile, or with HOLD, afterwards."""
    release(PDL and not HOLD)
    if PDL:
        gdc_wait()
    release(PDL and HOLD)


@triton.jit
def touch(pointers: tl.tensor, PDL: tl.constexpr) -> None:
    """Bring the lines at `pointers` into L2, so that a load after `join` does not queue behind the weights' traffic."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ prefetch.global.L2 [$1]; mov.u32 $0, 0; }", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1
        )


@triton.jit
def prefetch(starts: tl.tensor, sizes: tl.tensor) -> None:
    """Bring spans of bytes into L2. Both are multiples of 16, and `[threads]`, so that each span is asked for once."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r", [starts.to(tl.int64), sizes.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip
