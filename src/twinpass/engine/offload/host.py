"""KV pages in host memory."""

import math
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ..cache.groups import KVCache
from ..needs import Needs
from .ring import Ring


class HostCache(KVCache):
    """MoBA's mean keys stay on the device. Its pages lie head by head, since each head chooses its own chunks."""

    def __init__(self, needs: Needs, pages: int, ring: Ring) -> None:
        self.ring, self.needs = ring, needs
        super().__init__(needs, pages, ring.data.device)

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type == "cuda":
            data = _pinned(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
            weakref.finalize(self, _unpin, data, device).atexit = False
        else:
            data = super()._new(shape, dtype, device)
        if self.needs.chunking is None:
            return data
        return data.view(*shape[:2], shape[3], shape[2], *shape[4:]).transpose(2, 3)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        if pairs:
            self.ring.settle()
            super().copy(pairs)


def _pinned(size: int) -> Tensor:
    """Torch's own pinned memory comes in powers of two, and is never given back."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only a hint
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.uint8).zero_()  # all cores take the page faults, not the driver's one
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(data.data_ptr(), size, 0))
    return data


def _unpin(data: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(data.data_ptr()))
