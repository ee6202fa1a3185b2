"""The buffers on the device, which a copy stream fills ahead of attention and empties behind it."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...layers.state import StateTensor
from ...ops.attention.batch import AttentionShape
from .transfers import Transfer

_KEYS_AND_VALUES = (0, 1)


class _Prefetch(NamedTuple):
    """A transfer of one layer whose fetch has been launched."""

    host_kv: Tensor
    transfer: Transfer
    buffer: Tensor
    done: Any  # an event on the copy stream


class Ring:
    """The memory of `pages` pages of every layer of a group, as a buffer for each layer, or two for a lone layer.

    All copies share one stream, so a page is stored before a later step fetches it. On the CPU they happen at once, in
    the same order.
    """

    def __init__(self, page: StateTensor, num_layers: int, pages: int, device: torch.device) -> None:
        total_pages = num_layers * pages
        num_buffers = min(max(num_layers, 2), total_pages)
        halves, heads, block_size, dim = page.shape
        shape = num_buffers, halves, total_pages // num_buffers, heads, block_size, dim
        self.buffers = torch.empty(shape, dtype=page.dtype, device=device)
        self.fetched_bytes = 0
        self._device_module: Any = torch.get_device_module(device)
        self._copy_stream = self._device_module.Stream()
        self._prefetches: deque[_Prefetch] = deque()
        self._upcoming: Iterator[tuple[Tensor, Transfer]] = iter(())

    def pages_per_buffer(self, shape: AttentionShape) -> int:
        """Return how many pages of this shape a buffer holds."""
        return self.buffers[0, 0].numel() // (shape.kv_heads * shape.block_size * shape.dim)

    def stream(self, layers: Sequence[Tensor], transfers: Sequence[Transfer]) -> Iterator[tuple[Transfer, Tensor]]:
        """Yield each transfer of the first of these host caches with its filled buffer, and store it afterwards.

        The other layers are expected to follow with the same transfers, so their fetches run ahead.
        """
        compute_stream = self._device_module.current_stream()
        if not self._is_next(layers[0], transfers[0]):
            self._prefetches.clear()
            self._upcoming = product(layers, transfers)
            self._copy_stream.wait_stream(compute_stream)
            with self._device_module.stream(self._copy_stream):
                for buffer in self.buffers:
                    self._prefetch_into(buffer.view(2, -1, *layers[0].shape[2:]))
        for _ in transfers:
            host_kv, transfer, buffer, fetched = self._prefetches.popleft()
            compute_stream.wait_event(fetched)
            yield transfer, buffer
            self._copy_stream.wait_stream(compute_stream)
            with self._device_module.stream(self._copy_stream):
                for half, run in product(_KEYS_AND_VALUES, transfer.store):
                    host_kv[half, run.host].copy_(buffer[half, run.buffer], non_blocking=True)
                self._prefetch_into(buffer)

    def synchronize(self) -> None:
        """Wait until the host may touch its cache."""
        if self.buffers.is_cuda:
            self._copy_stream.synchronize()

    def _is_next(self, host_kv: Tensor, transfer: Transfer) -> bool:
        """Return whether this is what the ring has fetched ahead. It is not at a step's start, or after an error."""
        if not self._prefetches:
            return False
        return self._prefetches[0].host_kv is host_kv and self._prefetches[0].transfer is transfer

    def _prefetch_into(self, buffer: Tensor) -> None:
        upcoming = next(self._upcoming, None)
        if upcoming is None:
            return
        host_kv, transfer = upcoming
        for half, run in product(_KEYS_AND_VALUES, transfer.fetch):
            target = buffer[half, run.buffer]
            target.copy_(host_kv[half, run.host], non_blocking=True)
            self.fetched_bytes += target.nbytes
        self._prefetches.append(_Prefetch(host_kv, transfer, buffer, self._copy_stream.record_event()))
