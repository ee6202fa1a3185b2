"""The buffers on the device, which a copy stream fills ahead of attention and empties behind it."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.attention.batch import AttentionShape
from .loads import Load


class _Fill(NamedTuple):
    host: Tensor
    load: Load
    buffer: Tensor
    done: Any  # an event


class Ring:
    """Takes the memory of `pages` pages of every layer: a buffer for each layer, or two for a lone layer.

    All copies share one stream, so a page is stored before a later step fetches it. On the CPU they happen at once, in
    the same order.
    """

    def __init__(self, geometry: AttentionShape, layers: int, pages: int, device: torch.device) -> None:
        count = min(max(layers, 2), layers * pages)
        shape = count, 2, layers * pages // count, geometry.kv_heads, geometry.block_size, geometry.dim
        self.pages, self.data = pages, torch.empty(shape, dtype=geometry.dtype, device=device)
        self.fetched_bytes = 0
        self._streams: Any = torch.get_device_module(device)
        self._copies = self._streams.Stream()
        self._fills: deque[_Fill] = deque()
        self._upcoming: Iterator[tuple[Tensor, Load]] = iter(())

    def room(self, geometry: AttentionShape) -> int:
        """How many such pages a buffer holds."""
        return self.data[0, 0].numel() // (geometry.kv_heads * geometry.block_size * geometry.dim)

    def stream(self, layers: Sequence[Tensor], loads: Sequence[Load]) -> Iterator[tuple[Load, Tensor]]:
        """Each load of the first of these host caches, in its buffer. The other layers are expected to follow."""
        compute = self._streams.current_stream()
        if not self._fills or self._fills[0].host is not layers[0] or self._fills[0].load is not loads[0]:
            self._fills.clear()
            self._upcoming = product(layers, loads)
            self._copies.wait_stream(compute)
            with self._streams.stream(self._copies):
                for buffer in self.data:
                    self._fill(buffer.view(2, -1, *layers[0].shape[2:]))
        for _ in loads:
            host, load, buffer, done = self._fills.popleft()
            compute.wait_event(done)
            yield load, buffer
            self._copies.wait_stream(compute)
            with self._streams.stream(self._copies):
                for half, run in product((0, 1), load.store):
                    host[half, run.host].copy_(buffer[half, run.buffer], non_blocking=True)
                self._fill(buffer)

    def settle(self) -> None:
        """Wait until the host may touch its cache."""
        if self.data.is_cuda:
            self._copies.synchronize()

    def _fill(self, buffer: Tensor) -> None:
        if upcoming := next(self._upcoming, None):
            host, load = upcoming
            for half, run in product((0, 1), load.fetch):
                self.fetched_bytes += buffer[half, run.buffer].copy_(host[half, run.host], non_blocking=True).nbytes
            self._fills.append(_Fill(host, load, buffer, self._copies.record_event()))
