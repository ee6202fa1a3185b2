"""Repeating a launcher's allocations and launches without its Python, which can take longer than its kernels do.

A launcher is a function that only allocates tensors and launches kernels. Its first call with some shapes is recorded
as a plan. Later calls allocate the results and one scratch buffer, and launch the same kernels on the new addresses.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import private
from .backend import ceil_div

_MAX_CACHED_PLANS = 4096
_PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter)
_ALIGNMENT = 512  # Torch's allocator aligns every tensor to this many bytes, and so does the scratch buffer.

_RunKernel = Callable[..., None]  # It is the `run` of a `private.DirectLaunch`.


class _ReplayPlan(NamedTuple):
    """What one call of a launcher did.

    Each launch picks its arguments from one list. That holds the addresses of the inputs, of the results and of the
    scratch tensors, and then the constants.
    """

    result_layouts: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides and dtype
    scratch_offsets: list[int]  # in bytes, for each new tensor that is not a result
    scratch_bytes: int
    constants: list[Any]
    launches: list[tuple[_RunKernel, Callable[[list[Any]], Any]]]  # each with the function that picks its arguments
    wrap_results: Callable[[list[Tensor]], Any]  # gives the results the form in which the launcher returns them


class _ScratchSpan(NamedTuple):
    """The room that a scratch tensor takes, and the first and last launch that use it."""

    size: int
    first_use: int
    last_use: int

    def is_live_with(self, other: "_ScratchSpan") -> bool:
        """Return whether the two tensors hold data at the same time, so that they cannot share bytes."""
        return other.first_use <= self.last_use and self.first_use <= other.last_use


class _LaunchRecorder(TorchFunctionMode):
    """Notes what a launcher allocates and launches, and refuses any other call that gives a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[Tensor] = []
        self.launches: list[tuple[_RunKernel, Sequence[Any]]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            if func.__name__ != "new_empty":
                raise RuntimeError(f"a launcher may only call new_empty and launch, and this one calls {func.__name__}")
            self.allocated.append(result)
        return result

    def plan(self, inputs: list[Tensor], returned: Any) -> _ReplayPlan:
        """Return the plan of the recorded call, which took these tensors and returned a tensor or a sequence."""
        wrap_results: Any
        if isinstance(returned, Tensor):
            results = [returned]
            wrap_results = itemgetter(0)
        else:
            results = list(returned)
            wrap_results = type(returned)
        result_ids = set(map(id, results))
        scratch = [tensor for tensor in self.allocated if id(tensor) not in result_ids]
        tensor_indices = {id(tensor): index for index, tensor in enumerate((*inputs, *results, *scratch))}
        constants: list[Any] = []

        def index_of(arg: Any) -> int:
            if isinstance(arg, Tensor):
                return tensor_indices[id(arg)]
            constants.append(arg)
            return len(tensor_indices) + len(constants) - 1

        launches: list[Any] = [(run_kernel, itemgetter(*map(index_of, args))) for run_kernel, args in self.launches]
        scratch_offsets, scratch_bytes = _pack([self._span(tensor) for tensor in scratch])
        return _ReplayPlan(
            result_layouts=[(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in results],
            scratch_offsets=scratch_offsets,
            scratch_bytes=scratch_bytes,
            constants=constants,
            launches=launches,
            wrap_results=wrap_results,
        )

    def _span(self, tensor: Tensor) -> _ScratchSpan:
        uses = [index for index, (_, args) in enumerate(self.launches) if any(arg is tensor for arg in args)]
        size = ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT
        return _ScratchSpan(size, first_use=min(uses, default=0), last_use=max(uses, default=0))


def _pack(spans: list[_ScratchSpan]) -> tuple[list[int], int]:
    """Return each span's offset in one buffer, and that buffer's size.

    The largest goes first, and each takes the lowest offset at which it meets no span that is live with it.
    """
    offsets: dict[int, int] = {}
    for index in sorted(range(len(spans)), key=spans.__getitem__, reverse=True):
        span = spans[index]
        offset = 0
        for other_index, other_offset in sorted(offsets.items(), key=itemgetter(1)):
            other = spans[other_index]
            if span.is_live_with(other) and other_offset < offset + span.size:
                offset = max(offset, other_offset + other.size)
        offsets[index] = offset
    buffer_size = max((offset + spans[index].size for index, offset in offsets.items()), default=0)
    return [offsets[index] for index in range(len(spans))], buffer_size


_plans: dict[tuple[Any, ...], _ReplayPlan] = {}
_recorder: ContextVar[_LaunchRecorder | None] = ContextVar("recorder", default=None)


def forget() -> None:
    """Drop every plan. Call this after changing a rule of launch sizes, because a plan holds the old sizes."""
    _plans.clear()


def record(direct: private.DirectLaunch, args: Sequence[Any]) -> None:
    """Note a launch with these positional arguments, if a launcher is being recorded."""
    recorder = _recorder.get()
    if recorder is not None:
        recorder.launches.append((direct.run, (*direct.handles, *args, *direct.constants)))


def run(launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Return `launcher(*args)`, from a plan where there is one.

    The tensors among the arguments must be contiguous and on one device, and the launcher must return new tensors.
    """
    signature: list[Any] = [launcher]
    inputs = []
    values = []  # This grows into the list from which the launches pick their arguments.
    for arg in args:
        if type(arg) in _PLAIN_TENSOR_TYPES:
            address = arg.data_ptr()
            signature += arg.shape, arg.dtype, address % 16 == 0
            values.append(address)
            inputs.append(arg)
        elif isinstance(arg, Tensor):
            return launcher(*args)
        else:
            signature += type(arg), arg
    gpu = inputs[0].get_device()
    if gpu not in private.trusted_gpus or gpu != private.current_gpu() or _recorder.get() is not None:
        return launcher(*args)
    key = (*signature, gpu)
    plan = _plans.get(key)
    if plan is None:
        return _run_and_record(launcher, args, inputs, key)

    allocate = private.empty_on_current_gpu
    results = [allocate(*layout) for layout in plan.result_layouts]
    values += [tensor.data_ptr() for tensor in results]
    if plan.scratch_offsets:
        scratch = allocate((plan.scratch_bytes,), (1,), torch.uint8)
        scratch_address = scratch.data_ptr()
        values += [scratch_address + offset for offset in plan.scratch_offsets]
    values += plan.constants
    stream = private.current_raw_stream(gpu)
    for run_kernel, pick_arguments in plan.launches:
        run_kernel(stream, *pick_arguments(values))
    return plan.wrap_results(results)


def _run_and_record(
    launcher: Callable[..., Any], args: Sequence[Any], inputs: list[Tensor], key: tuple[Any, ...]
) -> Any:
    """Return `launcher(*args)`, and keep the plan of that call under `key`."""
    with _LaunchRecorder() as recorder:
        token = _recorder.set(recorder)
        try:
            returned = launcher(*args)
        finally:
            _recorder.reset(token)
    # If one tensor came as two arguments, there is no telling which of them a kernel got.
    if len(set(map(id, inputs))) == len(inputs):
        if len(_plans) >= _MAX_CACHED_PLANS:
            _plans.clear()
        _plans[key] = recorder.plan(inputs, returned)
    return returned
