"""Recording a function's launches as a CUDA graph, for the engine and the trainer."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """Pause Python's collector, which would rescan imports and vocabularies and could free a graph during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@garbage_collector_paused()
def record_graph(function: Callable[[], _Result], memory_pool: Any = None) -> tuple[torch.cuda.CUDAGraph, _Result]:
    """Return a graph of a function's launches, and the result that each replay fills in."""
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream(torch.cuda.current_device())
    with torch.cuda.graph(graph, pool=memory_pool, stream=stream, capture_error_mode="thread_local"):
        result = function()
    return graph, result


def leave_to_pool(result: Tensor) -> Tensor:
    """Return an alias of a graph's result that does not own its memory, so that later captures reuse that.

    The pool keeps the memory while any of its graphs exists. The values hold until another of them is replayed.
    """
    storage = result.untyped_storage()
    interface = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),), "typestr": "|u1", "version": 2}
    as_bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=result.device)
    return as_bytes.view(result.dtype).as_strided(result.shape, result.stride(), result.storage_offset())


def warm_up_for_capture(function: Callable[[], Any]) -> None:
    """Run a function on the stream of captures, which loads its kernels and makes what libraries keep for a stream."""
    stream = _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            function()
    finally:
        torch.cuda.current_stream().wait_stream(stream)


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return the stream for captures. Its lasting cuBLAS workspace is made here, outside any graph's memory."""
    stream = torch.cuda.Stream(device_index)
    with torch.cuda.stream(stream):
        matrix = torch.zeros(16, 16, device=f"cuda:{device_index}")
        torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0])
    return stream
