"""CUDA graphs of decode steps, for each bucket of batch sizes."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

LARGEST_BUCKET = 512  # beyond this a step is long enough to hide its launches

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


class ModelOutputs(NamedTuple):
    """What a forward pass gives, with a row for every row of its input, padding included."""

    hidden: Tensor  # [T, hidden], after the final norm
    layer_inputs: dict[int, Tensor]  # the hidden states that were asked for, numbered as in transformers
    logits: Tensor | None = None  # [T, vocabulary]


class DecodeGraph(NamedTuple):
    """The two graphs of one bucket. They are apart so that the logits can be changed between them.

    The results hold until the graphs of any bucket are replayed, since all share their memory.
    """

    forward: torch.cuda.CUDAGraph
    outputs: ModelOutputs
    sampling: torch.cuda.CUDAGraph  # reads `outputs.logits`, and applies no filter or penalty
    token_ids: Tensor


def bucket_sizes(max_sequences: int) -> list[int]:
    """Return the batch sizes to capture.

    They are few because padding is cheap: a padding row attends to one key, and a matmul's tile has 64 rows anyway.
    """
    largest = min(max_sequences, LARGEST_BUCKET)
    sizes = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, largest, 64))
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    """Graphs by bucket. Each keeps all layers' hidden states, so asking for those costs a step only their copy."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._graphs: dict[int, DecodeGraph] = {}
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __contains__(self, size: int) -> bool:
        return size in self._graphs

    def __getitem__(self, size: int) -> DecodeGraph:
        return self._graphs[size]

    def bucket_for(self, rows: int) -> int | None:
        """Return the smallest captured size that holds this many rows, if one does."""
        index = bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def capture(self, size: int, forward: Callable[[], ModelOutputs], sample: Callable[[Tensor], Tensor]) -> None:
        """Record `forward`, and `sample` on its logits. Nothing runs, and their kernels must be loaded already."""
        forward_graph, outputs = record_graph(forward, self._memory_pool)
        assert outputs.logits is not None
        sampling_graph, token_ids = record_graph(partial(sample, outputs.logits), self._memory_pool)
        self._graphs[size] = DecodeGraph(forward_graph, outputs, sampling_graph, token_ids)
        self._sizes = sorted(self._graphs)


@garbage_collector_paused()
def record_graph(function: Callable[[], _Result], memory_pool: Any = None) -> tuple[torch.cuda.CUDAGraph, _Result]:
    """Return a graph of a function's launches, and the result that each replay fills in."""
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream(torch.cuda.current_device())
    with torch.cuda.graph(graph, pool=memory_pool, stream=stream, capture_error_mode="thread_local"):
        result = function()
    return graph, result


@cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return the stream for captures. Its lasting cuBLAS workspace is made here, outside any graph's memory."""
    stream = torch.cuda.Stream(device_index)
    with torch.cuda.stream(stream):
        matrix = torch.zeros(16, 16, device=f"cuda:{device_index}")
        torch.nn.functional.linear(matrix @ matrix, matrix, matrix[0])
    return stream
