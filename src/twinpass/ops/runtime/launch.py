"""How kernels are launched: directly where that is safe, overlapped with their predecessor on Hopper, or only compiled.

Triton's dispatch takes the host longer than a small kernel takes the GPU, so `launch` remembers what it chose and calls
the compiled kernel directly the next time. That needs private calls, which `private.py` makes and checks.

With programmatic dependent launch (PDL) a kernel starts while the one before it still runs, and fetches its weights
meanwhile. Every kernel calls `join` before it reads an activation or writes anything.
"""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from . import private, replay

INTERPRETED = bool(triton.knobs.runtime.interpret)

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_COMPILE_THREADS = min(os.cpu_count() or 1, 16)
_MAX_CACHED_LAUNCHES = 4096
# Gluon is experimental, and our kernels rely on where it puts barriers, so other versions take the plain kernels.
_GLUON_VERSIONS = ("3.6", "3.7")
_H100_MULTIPROCESSORS = 132
_direct_launches: dict[tuple[Any, ...], private.DirectLaunch] = {}
# Inside `compile_only`, this is the list that collects the compiled kernels.
_collected_kernels: ContextVar[list[Any] | None] = ContextVar("collected_kernels", default=None)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor | TensorDescriptor, *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument. An empty grid does nothing, nor do fake tensors.

    Give tensors, tensor descriptors and run-time numbers by position, and constants and Triton's options by keyword.
    The constant `PDL`, which every kernel takes, is added here.
    """
    args = (first, *args)
    tensor = first if isinstance(first, Tensor) else first.base
    if isinstance(tensor, private.FakeTensor) or 0 in grid:
        return
    gpu = tensor.get_device()
    if gpu not in private.trusted_gpus or gpu != private.current_gpu() or _collected_kernels.get() is not None:
        _launch_indirectly(kernel, grid, tensor, args, options)
        return
    specialization, raw_args = _specialize(args)
    key = (id(kernel), gpu, grid, *options, *options.values(), *specialization)
    direct = _direct_launches.get(key)
    if direct is None:
        options |= _chip_options(tensor.device)
        compiled = kernel[grid](*args, **options)
        direct = private.bind_direct_launch(kernel, compiled, grid, len(args), options)
        if len(_direct_launches) >= _MAX_CACHED_LAUNCHES:
            _direct_launches.clear()
        _direct_launches[key] = direct
    else:
        direct.run(private.current_raw_stream(gpu), *direct.handles, *raw_args, *direct.constants)
    replay.record(direct, args)


def _specialize(args: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """Return all that a compiled kernel can depend on, and the arguments with addresses in place of tensors."""
    specialization: list[Any] = []
    raw_args = []
    for arg in args:
        if isinstance(arg, Tensor):
            address = arg.data_ptr()
            specialization += arg.dtype, arg.is_cuda, address % 16 == 0
            raw_args.append(address)
        elif type(arg) is TensorDescriptor:
            specialization += arg.base.dtype, arg.padding, *arg.block_shape
            raw_args.append(arg)
        else:
            specialization += type(arg), arg
            raw_args.append(arg)
    return specialization, raw_args


def _launch_indirectly(
    kernel: Any, grid: tuple[int, ...], tensor: Tensor, args: tuple[Any, ...], options: dict[str, Any]
) -> None:
    """Handle every launch that cannot be direct, with public calls alone.

    Those are the launches on a GPU that is not the current one or is not trusted, in the interpreter, and inside
    `compile_only`. `tensor` is on the launch's device.
    """
    device = tensor.device
    gpu = tensor.get_device()
    if gpu >= 0 and gpu != torch.cuda.current_device():
        with torch.cuda.device(gpu):
            launch(kernel, grid, *args, **options)
        return
    needs_check = gpu >= 0 and not INTERPRETED and private.needs_check(gpu)
    options |= _chip_options(device)
    collected = _collected_kernels.get()
    if collected is None:
        if needs_check:
            private.check_gpu(device, _probe)
        kernel[grid](*args, **options)
    else:
        if needs_check and not collected:  # The probe compiles and loads with the rest, so the check need not wait.
            collected.append(private.compile_probe(_probe))
        collected.append(kernel.warmup(*args, grid=grid, **options))


@cache
def _chip_options(device: torch.device) -> dict[str, Any]:
    """Return the options of a launch that depend on the chip. `device` is the current one, and keys the cache."""
    capability = 0  # It is 90 for Hopper, and stays 0 for anything but an NVIDIA GPU.
    if not INTERPRETED:
        target = triton.runtime.driver.active.get_current_target()
        if target.backend == "cuda":
            capability = int(target.arch)
    has_pdl = capability >= 90
    # Fusing a product with a sum changes the last bits, so it is asked for, whatever Triton's default is.
    options: dict[str, Any] = {"PDL": has_pdl, "launch_pdl": has_pdl, "enable_fp_fusion": True}
    if capability not in (90, 100):  # Launch sizes count on the 227 KB of shared memory that only these have.
        options["num_stages"] = 2
    return options


def can_launch_gluon(*tensors: Tensor) -> bool:
    """Return whether our Gluon kernels can take these tensors. They need Hopper, and copy 16 aligned bytes at once."""
    first = tensors[0]
    if isinstance(first, private.FakeTensor) or not _runs_gluon(first.device):
        return False
    return all(tensor.data_ptr() % 16 == 0 for tensor in tensors)


@cache
def _runs_gluon(device: torch.device) -> bool:
    """Return whether a device runs our Gluon kernels, and log it if only Triton's version is in the way."""
    if not _is_hopper(device):
        return False
    if ".".join(triton.__version__.split(".")[:2]) in _GLUON_VERSIONS:
        return True
    logger.warning(
        "attention, projections and WKV-7 on %s use slower kernels: those for Hopper need Triton %s, and this is %s",
        device,
        " or ".join(_GLUON_VERSIONS),
        triton.__version__,
    )
    return False


def _is_hopper(device: torch.device) -> bool:
    if INTERPRETED or torch.version.hip:  # AMD's MI200 reports the capability 9.0 too.
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) == (9, 0)
    return triton.runtime.driver.active.get_current_target().arch == 90  # Meta tensors are compiled for this target.


@cache
def multiprocessors(device: torch.device) -> int:
    """Return how many multiprocessors a GPU has, and an H100's number for any other device."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return _H100_MULTIPROCESSORS


def can_use_descriptors(*tensors: Tensor) -> bool:
    """Return whether our kernels can copy tiles of these contiguous tensors by descriptors, on this chip."""
    if isinstance(tensors[0], private.FakeTensor) or not _suits_descriptors(tensors[0].device):
        return False
    return all(tensor.data_ptr() % 16 == 0 and tensor.shape[-1] * tensor.itemsize % 16 == 0 for tensor in tensors)


@cache
def _suits_descriptors(device: torch.device) -> bool:
    """Return whether the chip has the copy engine, and the shared memory that those kernels count on."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) in ((9, 0), (10, 0))
    return INTERPRETED or triton.runtime.driver.active.get_current_target().arch in (90, 100)


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Inside this context, kernels compile in parallel and do not run, so their outputs are garbage.

    It yields a list that holds each compiled kernel once by the time the context ends.
    """
    kernels: list[Any] = []
    token = _collected_kernels.set(kernels)
    try:
        with ThreadPoolExecutor(_COMPILE_THREADS) as pool, private.compiling_on(pool):
            yield kernels
    finally:
        _collected_kernels.reset(token)
    distinct = {id(kernel): kernel for kernel in map(private.wait_for_kernel, kernels)}
    kernels[:] = distinct.values()


def load_kernels(kernels: list[Any]) -> None:
    """Load the kernels from `compile_only` on the current GPU, so that their first launches do not wait for that."""
    with ThreadPoolExecutor(_COMPILE_THREADS) as pool:
        private.load_compiled_kernels(kernels, pool)


def compilable(launcher: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make a launcher one opaque step to torch.compile. Eager calls skip torch's dispatcher, and are replayed.

    A launcher is a function that allocates results and launches kernels on them. This one takes its arguments by
    position, and may call nothing but `new_empty` and `launch`. On fake tensors it is therefore its own shape function.
    """
    op = torch.library.custom_op(f"twinpass::{launcher.__name__}", launcher, mutates_args=())
    op.register_fake(launcher)

    def call(*args: Any) -> _Result:
        if torch.compiler.is_compiling():
            return op(*args)
        if INTERPRETED or _collected_kernels.get() is not None:
            return launcher(*args)
        return replay.run(launcher, args)

    return call


@triton.jit
def _probe(
    Out: tl.tensor, Absent: tl.tensor, one: tl.tensor, integer: tl.tensor, real: tl.tensor, CONSTANT: tl.constexpr
) -> None:
    """Write to `Out[2, 3, 4, 7]` each program's place in the grid and the numbers that it got, for `check_gpu`."""
    program = (tl.program_id(0) * 3 + tl.program_id(1)) * 4 + tl.program_id(2)
    if Absent is None:  # noqa: SIM102 (this test is made at compile time)
        if program < 2 * 3 * 4:  # A grid that arrives scrambled must not write past the end.
            row = Out + program * 7
            for axis in tl.static_range(3):
                tl.store(row + axis, tl.program_id(axis))
            tl.store(row + 3, one)
            tl.store(row + 4, integer)
            tl.store(row + 5, real)
            tl.store(row + 6, CONSTANT)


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
            asm="{ prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
            constraints="=r,l",
            args=[pointers.to(tl.int64)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch(starts: tl.tensor, sizes: tl.tensor) -> None:
    """Bring spans of bytes into L2, given their addresses and their sizes, which are all multiples of 16.

    Both have one element for each thread of the program, so that each span is asked for once. A size of 0 skips a span.
    """
    tl.inline_asm_elementwise(
        asm="{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        constraints="=r,l,r",
        args=[starts.to(tl.int64), sizes.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


def start_triton(device: torch.device) -> None:
    """Do on the current GPU what would delay its first launch: start Triton, and check the calls of direct launches."""
    if not INTERPRETED:
        private.check_gpu(device, _probe)
