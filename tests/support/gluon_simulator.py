"""Runs Gluon kernels on the CPU, for which Triton has no interpreter. It has only what our kernels use.

Each warpgroup is a thread. A copy or a product takes effect as late as it may, and a buffer holds NaN until its copy
has. Only a copy by a tensor descriptor is made at once. So a wrong index, a missing wait and a deadlock all show here.
Layouts and registers show only on a GPU.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product as grid_indices
from types import FunctionType, SimpleNamespace

import torch
from triton.experimental.gluon import language as gl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITCallable

from twinpass.ops.activation.reference import gated_activation
from twinpass.ops.quantized.formats import scale_values

WARPGROUP_THREADS = 128
DEADLOCK_SECONDS = 30

_warpgroup = threading.local()  # its unfinished `copies` and `products`
_barriers_changed = threading.Condition()
_program = SimpleNamespace(index=(), grid=(), arrivals={})


def _wait_for(condition):
    with _barriers_changed:
        assert _barriers_changed.wait_for(condition, DEADLOCK_SECONDS), "the kernel deadlocks"


class Pointers:
    def __init__(self, tensor, offsets=0):
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.memory = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
        self.offsets = torch.as_tensor(offsets)
        self.dtype = SimpleNamespace(element_ty=tensor.dtype)

    def __add__(self, offsets):
        return Pointers(self.memory, self.offsets + offsets)

    def select(self, mask):
        """Return the mask in the shape of the access, and the offsets that it lets through."""
        offsets, mask = torch.broadcast_tensors(self.offsets, torch.as_tensor(mask))
        assert (offsets[mask] >= 0).all()
        return mask, offsets[mask].long()


def load(pointers, mask=True, other=0, cache_modifier=""):
    mask, offsets = pointers.select(mask)
    return pointers.memory.new_full(mask.shape, other).masked_scatter(mask, pointers.memory[offsets])


def store(pointers, values, mask):
    mask, offsets = pointers.select(mask)
    pointers.memory[offsets] = values[mask].to(pointers.memory.dtype)


class Barrier:
    def init(self, count):
        self.count = self.pending = count
        self.phase = 0
        self.pending_bytes = 0

    def expect(self, nbytes):
        self.arrive(nbytes=nbytes)

    def arrive(self, count=1, pred=True, nbytes=0):
        if not pred:
            return
        with _barriers_changed:
            self.pending -= count
            self.pending_bytes += nbytes
            assert self.pending >= 0
            if self.pending == self.pending_bytes == 0:
                self.pending = self.count
                self.phase += 1
            _barriers_changed.notify_all()

    def wait(self, parity):
        _wait_for(lambda: self.phase % 2 != parity)


class Shared:
    def __init__(self, values):
        self.values = values
        self.shape = values.shape
        self.dtype = values.dtype

    def index(self, index):
        return Shared(self.values[int(index)])

    def permute(self, order):
        return Shared(self.values.permute(order))

    def slice(self, start, length, dim=0):
        return Shared(self.values.narrow(dim, start, length))

    def load(self, layout):
        return self.values.clone()

    def store(self, values):
        self.values.copy_(values)


class Descriptor:
    layout = None

    def __init__(self, tensor, *tile_shape):
        self.tensor = tensor
        self.block_shape = tile_shape
        self.dtype = tensor.dtype

    def copy_tile(self, corner, barrier, buffer):
        assert buffer.shape == self.block_shape
        assert corner[-1] * self.tensor.itemsize % 16 == 0
        spans = [slice(start, start + size) for start, size in zip(corner, self.block_shape, strict=True)]
        inside = self.tensor[tuple(spans)]
        buffer.values.zero_()
        buffer.values[tuple(map(slice, inside.shape))] = inside
        barrier.arrive(count=0, nbytes=-buffer.values.nbytes)


def allocate_shared_memory(dtype, shape, layout, value=None):
    if dtype == torch.int64:
        barriers = [Barrier() for _ in range(shape[0])]
        return SimpleNamespace(shape=shape, index=barriers.__getitem__)
    poison = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
    return Shared(torch.full(shape, poison, dtype=dtype) if value is None else value)


def start_copy(buffer, pointers, mask, cache_modifier=""):
    buffer.values.fill_(torch.nan)
    _warpgroup.copies.append((buffer, load(pointers, mask)))


def arrive_after_copies(barrier, increment_count):
    while _warpgroup.copies:
        buffer, values = _warpgroup.copies.pop()
        buffer.values.copy_(values)
    barrier.arrive(WARPGROUP_THREADS)


def warpgroup_mma(a, b, total, *, is_async, use_acc=True):
    a = a.values if isinstance(a, Shared) else a

    def compute():
        earlier = total if isinstance(total, torch.Tensor) else total.result
        return a.float() @ b.values.float() + (earlier if use_acc else 0)

    product = SimpleNamespace(compute=compute)
    _warpgroup.products.append(product)
    return product


def warpgroup_mma_wait(outstanding, deps):
    while len(_warpgroup.products) > outstanding:
        product = _warpgroup.products.pop(0)
        product.result = product.compute()
    # A product that has not finished stays what it is, and only another product can take it.
    results = [getattr(dep, "result", dep) for dep in deps]
    return results[0] if len(results) == 1 else results


def inline_asm(asm, constraints, args, dtype, is_pure, pack):
    """Run a product, a move, or an operation on a numbered barrier at which one warpgroup arrives and another waits."""
    if "mul.rn.f32" in asm:
        return args[0] * args[1]
    instruction, barrier = asm.split()[:2]
    if instruction == "mov.b32":
        return args[0]
    arrivals = _program.arrivals
    if instruction == "bar.sync":
        _wait_for(lambda: arrivals.get(barrier))
    with _barriers_changed:
        arrivals[barrier] = arrivals.get(barrier, 0) + {"bar.arrive": 1, "bar.sync": -1}[instruction]
        assert arrivals[barrier] <= 1
        _barriers_changed.notify_all()


def warp_specialize(functions_and_args, worker_num_warps, worker_num_regs):
    def run(function, args):
        _warpgroup.copies = []
        _warpgroup.products = []
        function(*args)
        assert not _warpgroup.copies + _warpgroup.products

    with ThreadPoolExecutor(len(functions_and_args)) as pool:
        warpgroups = [pool.submit(run, function, args) for function, args in functions_and_args]
    errors = [warpgroup.exception() for warpgroup in warpgroups if warpgroup.exception()]
    if errors:
        raise ExceptionGroup("warpgroups failed", errors)
    assert not any(_program.arrivals.values())


def check_prefetch(starts, sizes):
    ends = starts.offsets + sizes // starts.memory.itemsize
    assert (sizes % 16 == 0).all()
    assert (ends <= len(starts.memory)).all()


def ignore(*args, **kwargs):
    return None


LANGUAGE = SimpleNamespace(
    **{name: ignore for name in dir(gl) if name.endswith("Layout")},
    int32=torch.int32,
    uint32=torch.int64,
    int64=torch.int64,
    float32=torch.float32,
    allocate_shared_memory=allocate_shared_memory,
    arange=lambda start, end, layout: torch.arange(start, end),
    assume=ignore,
    cast=lambda value, dtype: torch.tensor(int(value), dtype=dtype),
    cdiv=lambda a, b: (a + b - 1) // b,
    constexpr=lambda value: value,
    convert_layout=lambda values, layout, assert_trivial=False: values,
    exp2=torch.exp2,
    fma=lambda a, b, c: a * b + c,
    full=lambda shape, value, dtype, layout: torch.full(shape, value, dtype=dtype),
    inline_asm_elementwise=inline_asm,
    load=load,
    log2=torch.log2,
    max=torch.amax,
    maximum=lambda a, b: torch.as_tensor(a).clamp(min=b),
    minimum=lambda a, b: torch.as_tensor(a).clamp(max=b),
    num_programs=lambda axis: _program.grid[axis],
    program_id=lambda axis: _program.index[axis],
    split=lambda values: values.unbind(-1),
    static_range=range,
    store=store,
    sum=torch.sum,
    to_tensor=torch.as_tensor,
    warp_specialize=warp_specialize,
    where=torch.where,
    zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
)
SIMULATED_NAMES = {
    "gl": LANGUAGE,
    "tl": LANGUAGE,
    "mbarrier": SimpleNamespace(
        MBarrierLayout=ignore, init=Barrier.init, expect=Barrier.expect, arrive=Barrier.arrive, wait=Barrier.wait
    ),
    "tma": SimpleNamespace(async_copy_global_to_shared=Descriptor.copy_tile),
    "async_copy": SimpleNamespace(async_copy_global_to_shared=start_copy, mbarrier_arrive=arrive_after_copies),
    "warpgroup_mma": warpgroup_mma,
    "warpgroup_mma_wait": warpgroup_mma_wait,
    "fence_async_shared": ignore,
    "join": ignore,
    "release": ignore,
    "touch": lambda pointers, pdl: load(pointers),
    "prefetch": check_prefetch,
    "load_scales": lambda pointers: scale_values(load(pointers), torch.float32),
    "activate_and_mul": gated_activation,
}
_simulated_modules = {}


def _simulate(value):
    """Return a jit function as plain Python that sees the simulated names, and a constant as its value."""
    if isinstance(value, gl.constexpr):
        return value.value
    if not isinstance(value, JITCallable | InterpretedFunction):
        return value
    function = value.fn
    if function.__module__ not in _simulated_modules:
        names = _simulated_modules[function.__module__] = {}
        for name, member in function.__globals__.items():
            names[name] = SIMULATED_NAMES.get(name) or _simulate(member)
    return FunctionType(function.__code__, _simulated_modules[function.__module__], argdefs=function.__defaults__)


def launch(kernel, grid, *args, num_warps, maxnreg=None, **constants):
    """Stand in for `runtime.launch.launch`, with the programs run one after another."""
    args = [Pointers(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    _program.grid = grid
    for index in grid_indices(*map(range, grid)):
        _program.index = index
        _program.arrivals = {}
        _simulate(kernel)(*args, **constants, PDL=False)
