"""CUDA graphs of whole decode steps, one for each bucket of batch sizes."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

LARGEST = 512  # beyond this a step is long enough to hide its launches


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector would rescan imports and vocabularies many times, and could free a graph during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Outputs(NamedTuple):
    """Each has a row for every row of the bucket."""

    hidden: Tensor
    tapped: dict[int, Tensor]
    logits: Tensor
    drawn: Tensor  # at the staged temperatures, without filters or penalties


def buckets(most: int) -> list[int]:
    """Few, because a padding row costs attention nothing and a matmul tile is 64 rows anyway."""
    most = min(most, LARGEST)
    sizes = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, most, 64))
    return [*(size for size in sizes if size < most), most]


class Graphs:
    """Every graph keeps all layers' hidden states alive, so asking for them costs a step nothing but their copy."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Outputs]] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __contains__(self, size: int) -> bool:
        return size in self._graphs

    @collector_paused()
    def capture(self, size: int, step: Callable[[], Outputs]) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, _capture_stream(torch.cuda.current_device()), "thread_local"):
            outputs = step()
        self._graphs[size] = graph, outputs
        self._sizes = sorted(self._graphs)

    def bucket(self, rows: int) -> int | None:
        at = bisect_left(self._sizes, rows)
        return self._sizes[at] if at < len(self._sizes) else None

    def replay(self, size: int) -> Outputs:
        """The outputs hold until the next replay of any graph."""
        graph, outputs = self._graphs[size]
        graph.replay()
        return outputs


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream for good. Here it is made once, outside any graph's memory."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        x = torch.zeros(16, 16, device=f"cuda:{device}")
        torch.nn.functional.linear(x @ x, x, x[0])
    return stream
