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

Runner = Callable[..., None]  # takes a kernel's arguments, with addresses for tensors, and `stream`


class _Plan(NamedTuple):
    """It picks from one list: the addresses of the given tensors, those of the new ones, and the constants."""

    new: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides and dtype
    constants: list[Any]
    launches: list[tuple[Runner, Callable[[list[Any]], Any]]]
    result: Callable[[list[Tensor]], Any]  # from the new tensors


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
        places = {id(tensor): place for place, tensor in enumerate((*given, *self.new))}
        constants: list[Any] = []

        def place(value: Any) -> int:
            if isinstance(value, Tensor):
                return places[id(value)]
            constants.append(value)
            return len(places) + len(constants) - 1

        launches: list[Any] = [(runner, itemgetter(*map(place, args))) for runner, args in self.launches]
        kind, new = type(result), [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in self.new]
        if isinstance(result, Tensor):
            return _Plan(new, constants, launches, itemgetter(place(result) - len(given)))
        picks = [place(tensor) - len(given) for tensor in result]
        return _Plan(new, constants, launches, lambda tensors: kind([tensors[pick] for pick in picks]))


_plans: dict[tuple[Any, ...], _Plan] = {}
_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def forget() -> None:
    """For whoever changes a rule of launch sizes."""
    _plans.clear()


def record(runner: Runner, args: Sequence[Any], constants: Sequence[Any]) -> None:
    if (recording := _recording.get()) is not None:
        recording.launches.append((runner, (*args, *constants)))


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
    values += plan.constants
    for runner, pick in plan.launches:
        runner(*pick(values), stream=stream)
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
