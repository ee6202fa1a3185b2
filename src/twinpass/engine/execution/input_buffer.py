"""The one buffer on the device through which a step gets all its inputs, at addresses that CUDA graphs can rely on."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]
ALIGNMENT = 4  # in int32s. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.


def aligned(size: int) -> int:
    """Round a number of int32s up to the alignment."""
    return -(-size // ALIGNMENT) * ALIGNMENT


class InputBuffer:
    """An int32 buffer that starts with the previous step's sampled tokens, which never leave the device.

    The uploaded arrays follow in order, so an array's address depends on nothing but the sizes of those before it.
    """

    def __init__(self, max_sampled_tokens: int, capacity: int, device: torch.device) -> None:
        self.arrays_start = aligned(max_sampled_tokens)
        self.data = torch.zeros(self.arrays_start + capacity, dtype=torch.int32, device=device)
        self._as_floats = self.data.view(torch.float32)
        # There are two on the host, because one step is written while the copy of the step before may be under way.
        pinned = device.type == "cuda"
        self._host_buffers = [torch.zeros(capacity, dtype=torch.int32, pin_memory=pinned) for _ in range(2)]
        self._uploaded: dict[str, tuple[int, NDArray[Any]]] = {}  # each array with its start in `data`

    def upload(self, arrays: Arrays, reserved: Mapping[str, int]) -> None:
        """Start copying arrays to the device, integers as int32 and floats as float32. They replace the last ones.

        An array that is named in `reserved` takes that many entries whatever its size, so that it moves none of those
        after it. The unused entries are not copied, and without any there is one copy in all.
        """
        self._host_buffers.reverse()
        host_ints = self._host_buffers[0].numpy()
        host_floats = host_ints.view("f4")
        self._uploaded = {}
        copied = offset = 0
        for name, array in arrays.items():
            host = host_floats if array.dtype.kind == "f" else host_ints
            host[offset : offset + array.size] = array.ravel()
            self._uploaded[name] = self.arrays_start + offset, array
            if name in reserved:
                self._copy_to_device(copied, offset + array.size)
                offset += aligned(reserved[name])
                copied = offset
            else:
                offset += aligned(array.size)
        self._copy_to_device(copied, offset)

    def __contains__(self, name: str) -> bool:
        return name in self._uploaded

    def __getitem__(self, name: str) -> Tensor:
        """Return the uploaded array of this name, as a view of the buffer."""
        start, array = self._uploaded[name]
        data = self._as_floats if array.dtype.kind == "f" else self.data
        flat = data[start : start + array.size]
        return flat if array.ndim == 1 else flat.view(array.shape)

    def _copy_to_device(self, start: int, end: int) -> None:
        target = self.data[self.arrays_start + start : self.arrays_start + end]
        target.copy_(self._host_buffers[0][start:end], non_blocking=True)
