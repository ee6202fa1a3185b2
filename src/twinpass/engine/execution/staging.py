"""A step's inputs go to the device in one copy, into one buffer that CUDA graphs can read."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]
ALIGN = 4  # int32s. Triton compiles anew for a pointer that is not a multiple of 16 bytes.


def aligned(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


class Staging:
    """The buffer starts with the previous step's draws, which never leave the device. The arrays follow in order.

    So an array's address depends on nothing but the sizes of those before it.
    """

    def __init__(self, draws: int, size: int, device: torch.device) -> None:
        self.start = aligned(draws)
        self.buffer = torch.zeros(self.start + size, dtype=torch.int32, device=device)
        self._floats = self.buffer.view(torch.float32)
        # Two host buffers, because one step is written while the copy of the step before may be under way.
        self._hosts = [torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in range(2)]
        self._places: dict[str, tuple[int, NDArray[Any]]] = {}

    def upload(self, arrays: Arrays) -> None:
        """Integer arrays arrive as int32, and floats as float32."""
        self._hosts.reverse()
        ints, at = self._hosts[0].numpy(), 0
        floats = ints.view("f4")
        self._places = {}
        for name, array in arrays.items():
            (floats if array.dtype.kind == "f" else ints)[at : at + array.size] = array.ravel()
            self._places[name] = self.start + at, array
            at += aligned(array.size)
        self.buffer[self.start : self.start + at].copy_(self._hosts[0][:at], non_blocking=True)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Tensor:
        at, array = self._places[name]
        flat = (self._floats if array.dtype.kind == "f" else self.buffer)[at : at + array.size]
        return flat if array.ndim == 1 else flat.view(array.shape)
