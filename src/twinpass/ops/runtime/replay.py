"""Repeating a launcher's allocations and launches without its Python, which can take longer than its kernels do."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_REMEMBERED = 4096
_PLAIN = (Tensor, nn.Parameter)
# Allocates on the current GPU without the dispatcher, as torch.compile's own code does.
_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

_ALIGNMENT = 512  # that of torch's allocator

Runner = Callable[..., None]  # takes the stream, a kernel's handles, and its arguments with addresses for tensors


class _Plan(NamedTuple):
    """It picks from one list: the addresses of the given tensors, the results and the scratch, then the constants."""

    new: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides and dtype of each result
    scratch: list[int]  # where each other tensor starts in one buffer
    scratch_bytes: int
    constants: list[Any]
    launches: list[tuple[Runner, Callable[[list[Any]], Any]]]
    result: Callable[[list[Tensor]], Any]  # from the results


class _Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.new: list[Tensor] = []
        self.launches: list[tuple[Runner, Sequence[Any]]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            if func.__name__ != "new_empty":
                raise RuntimeError(f"a launcher may only call new_empty and launch, and this one calls {func.__name__}")
            self.new.append(result)
        return result

    def plan(self, given: list[Tensor], result: Any) -> _Plan:
        results = [result] if isinstance(result, Tensor) else list(result)
        scratch = [tensor for tensor in self.new if not any(tensor is own for own in results)]
        places = {id(tensor): place for place, tensor in enumerate((*given, *results, *scratch))}
        constants: list[Any] = []

        def place(value: Any) -> int:
            if isinstance(value, Tensor):
                return places[id(value)]
            constants.append(value)
            return len(places) + len(constants) - 1

        launches: list[Any] = [(runner, itemgetter(*map(place, args))) for runner, args in self.launches]
        new = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in results]
        kind: Any = itemgetter(0) if isinstance(result, Tensor) else type(result)
        return _Plan(new, *self._pack(scratch), constants, launches, kind)

    def _pack(self, tensors: list[Tensor]) -> tuple[list[int], int]:
        """Starts in one buffer, and its size. Tensors share bytes if one's last launch precedes the other's first."""
        spans = []
        for tensor in tensors:
            uses = [at for at, (_, args) in enumerate(self.launches) if any(arg is tensor for arg in args)] or [0]
            spans.append((-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT, uses[0], uses[-1]))
        starts: dict[int, int] = {}
        for own in sorted(range(len(spans)), key=spans.__getitem__, reverse=True):
            (size, first, last), start = spans[own], 0
            for other in sorted(starts, key=starts.__getitem__):
                if spans[other][1] <= last and first <= spans[other][2] and starts[other] < start + size:
                    start = max(start, starts[other] + spans[other][0])
            starts[own] = start
        ends = [starts[own] + spans[own][0] for own in starts]
        return [starts[own] for own in range(len(spans))], max(ends, default=0)


_plans: dict[tuple[Any, ...], _Plan] = {}
_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def forget() -> None:
    """For whoever changes a rule of launch sizes."""
    _plans.clear()


def record(runner: Runner, handles: Sequence[Any], args: Sequence[Any], constants: Sequence[Any]) -> None:
    if (recording := _recording.get()) is not None:
        recording.launches.append((runner, (*handles, *args, *constants)))


def run(launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
    """The launcher's tensors are contiguous and on one device, and it returns new ones."""
    key: list[Any] = [launcher]
    values, given = [], []
    for arg in args:
        if type(arg) in _PLAIN:
            address = arg.data_ptr()
            key += arg.shape, arg.dtype, address % 16 == 0
            values.append(address)
            given.append(arg)
        elif isinstance(arg, Tensor):
            return launcher(*args)
        else:
            key += type(arg), arg
    first = given[0]
    if (stream := _stream(first)) is None or _recording.get() is not None:
        return launcher(*args)
    if (plan := _plans.get(known := (*key, first.get_device()))) is None:
        return _first_run(launcher, args, given, known)
    new = [_empty(*layout) for layout in plan.new]
    values += [tensor.data_ptr() for tensor in new]
    if plan.scratch:
        scratch = _empty((plan.scratch_bytes,), (1,), torch.uint8)
        base = scratch.data_ptr()
        values += [base + start for start in plan.scratch]
    values += plan.constants
    for runner, pick in plan.launches:
        runner(stream, *pick(values))
    return plan.result(new)


def _first_run(launcher: Callable[..., Any], args: Sequence[Any], given: list[Tensor], key: tuple[Any, ...]) -> Any:
    with _Recording() as recording:
        token = _recording.set(recording)
        try:
            result = launcher(*args)
        finally:
            _recording.reset(token)
    if len(set(map(id, given))) == len(given):  # or there is no telling which argument a kernel got
        if len(_plans) >= _REMEMBERED:
            _plans.clear()
        _plans[key] = recording.plan(given, result)
    return result


def _stream(tensor: Tensor) -> int | None:
    """The current stream, if the tensor is on the current GPU."""
    index = tensor.get_device()
    return torch._C._cuda_getCurrentRawStream(index) if index >= 0 and index == torch._C._cuda_getDevice() else None
