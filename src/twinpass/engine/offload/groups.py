"""Paged groups whose keys and values are in host memory."""

import math
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ...layers.state import ChunkState, StateTensor
from ..cache.groups import StateGroup
from .ring import Ring


class OffloadedGroup(StateGroup):
    """A group whose tensor "kv" is on the host, with a ring of `ring_pages` pages a layer on the device.

    Its other tensors, such as MoBA's mean keys, stay on the device.
    """

    def __init__(self, group: StateGroup, ring_pages: int) -> None:
        super().__init__(group.layers, group.settings, group.device)
        self.ring = Ring(self.spec.tensors(self.settings)["kv"], len(self.layers), ring_pages, self.device)

    def copy(self, source: int, target: int) -> None:
        self.ring.synchronize()
        super().copy(source, target)

    def _new_tensor(self, name: str, shape: tuple[int, ...], description: StateTensor) -> Tensor:
        if name != "kv":
            return super()._new_tensor(name, shape, description)
        if self.device.type == "cuda":
            memory = _allocate_pinned(math.prod(shape) * description.dtype.itemsize)
            weakref.finalize(self, _unpin, memory, self.device).atexit = False
            kv = memory.view(description.dtype).view(shape)
        else:
            kv = super()._new_tensor(name, shape, description)
        if not isinstance(self.spec, ChunkState):
            return kv
        # Each head of MoBA chooses its own chunks, so in memory the pages lie head by head.
        layers, halves, pages, heads, block_size, dim = shape
        return kv.view(layers, halves, heads, pages, block_size, dim).transpose(2, 3)


def offload_paged_groups(groups: Sequence[StateGroup], ring_pages: int) -> list[StateGroup]:
    """Return the groups with each paged one moved to the host. Slots do not grow, and stay on the device."""
    return [OffloadedGroup(group, ring_pages) if group.is_paged else group for group in groups]


def _allocate_pinned(num_bytes: int) -> Tensor:
    """Return pinned bytes. torch's own pinned memory comes in powers of two, and is never given back."""
    memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only a hint
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.uint8).zero_()  # all cores take the page faults, not the driver's one
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(data.data_ptr(), num_bytes, 0))
    return data


def _unpin(data: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(data.data_ptr()))
