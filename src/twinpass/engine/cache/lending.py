"""Groups of the cache whose memory a trainer can use between two rounds of sampling."""

import math

import torch
from torch import Tensor

from ...layers.state import StateTensor
from ...ops.runtime.virtual_memory import VirtualMemory
from .groups import StateGroup


class HostMemory:
    """Bytes on the host, with the `map` and `unmap` of a `VirtualMemory`. No graph reads them, so they may move."""

    def __init__(self, num_bytes: int) -> None:
        self.bytes = torch.empty(num_bytes, dtype=torch.uint8, device="cpu")

    def map(self) -> None:
        """Put memory of undefined content behind the tensor and its views."""
        self.bytes.untyped_storage().resize_(len(self.bytes))

    def unmap(self) -> None:
        """Give the memory back. The tensor and its views must not be read until `map`."""
        self.bytes.untyped_storage().resize_(0)


class LendableGroup(StateGroup):
    """A group whose tensors hold no memory from `lend` until `reclaim`. On a GPU they keep their addresses."""

    def __init__(self, group: StateGroup) -> None:
        super().__init__(group.layers, group.settings, group.device)
        self._memories: list[VirtualMemory | HostMemory] = []

    def allocate(self, num_units: int) -> None:
        self._memories = []
        super().allocate(num_units)

    def lend(self) -> None:
        """Give the memory back. What the units held is lost."""
        for memory in self._memories:
            memory.unmap()

    def reclaim(self) -> None:
        """Undo `lend`, which leaves the group as `allocate` does."""
        for memory in self._memories:
            memory.map()
        self.zero_scratch_unit()

    def _new_tensor(self, name: str, shape: tuple[int, ...], description: StateTensor) -> Tensor:
        num_bytes = math.prod(shape) * description.dtype.itemsize
        if not num_bytes:
            return super()._new_tensor(name, shape, description)
        memory: VirtualMemory | HostMemory
        if self.device.type == "cuda":
            memory = VirtualMemory(num_bytes, self.device)
            as_bytes = torch.as_tensor(memory, device=self.device)
        else:
            memory = HostMemory(num_bytes)
            as_bytes = memory.bytes
        self._memories.append(memory)
        return as_bytes.view(description.dtype).view(shape)
