"""GPU memory that can be given back to the driver and taken again at the same address, so that graphs stay valid.

torch has no call for this, so it uses the virtual memory management of CUDA's driver API.
"""

import ctypes
import weakref
from functools import cache
from typing import Any

import torch

_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_PINNED = 1  # CU_MEM_ALLOCATION_TYPE_PINNED
_ON_DEVICE = 1  # CU_MEM_LOCATION_TYPE_DEVICE
_READ_AND_WRITE = 3  # CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_RECOMMENDED_GRANULARITY = 1  # CU_MEM_ALLOC_GRANULARITY_RECOMMENDED


class _Location(ctypes.Structure):
    """The driver's `CUmemLocation`."""

    _fields_ = (("type", ctypes.c_int), ("id", ctypes.c_int))


class _AllocationProperties(ctypes.Structure):
    """The driver's `CUmemAllocationProp`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("requested_handle_types", ctypes.c_int),
        ("location", _Location),
        ("win32_handle_metadata", ctypes.c_void_p),
        ("flags", ctypes.c_ubyte * 8),
    )


class _AccessDescription(ctypes.Structure):
    """The driver's `CUmemAccessDesc`."""

    _fields_ = (("location", _Location), ("flags", ctypes.c_int))


class VirtualMemory:
    """A range of at least `num_bytes` addresses on a GPU, which has memory behind it from `map` until `unmap`.

    It starts mapped. `torch.as_tensor` gives its bytes, and keeps it alive. torch's statistics do not count it.
    """

    def __init__(self, num_bytes: int, device: torch.device) -> None:
        self._num_bytes = num_bytes
        self._range = _AddressRange(num_bytes, device)
        weakref.finalize(self, self._range.free).atexit = False
        self.map()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"data": (self._range.address, False), "shape": (self._num_bytes,), "typestr": "|u1", "version": 2}

    def map(self) -> None:
        """Put memory of undefined content behind the addresses, or raise `torch.OutOfMemoryError`."""
        self._range.map()

    def unmap(self) -> None:
        """Wait for the GPU, and give the memory back. No kernel may touch the addresses until `map`."""
        self._range.unmap()


class _AddressRange:
    """The driver's side of a `VirtualMemory`. It is an object of its own, so that it can be freed after its owner."""

    def __init__(self, num_bytes: int, device: torch.device) -> None:
        self._device = device
        self._is_mapped = False
        self._properties = _AllocationProperties(type=_PINNED, location=_Location(_ON_DEVICE, device.index))
        torch.cuda.synchronize(device)  # This starts the driver, if nothing has.
        granularity = ctypes.c_size_t()
        self._call(
            "cuMemGetAllocationGranularity",
            ctypes.byref(granularity),
            ctypes.byref(self._properties),
            _RECOMMENDED_GRANULARITY,
        )
        self._size = max(-(-num_bytes // granularity.value), 1) * granularity.value
        address = ctypes.c_uint64()
        self._call("cuMemAddressReserve", ctypes.byref(address), self._size, 0, 0, 0)
        self.address = address.value

    def map(self) -> None:
        if self._is_mapped:
            return
        handle = ctypes.c_uint64()
        self._call("cuMemCreate", ctypes.byref(handle), self._size, ctypes.byref(self._properties), 0)
        try:
            self._call("cuMemMap", self.address, self._size, 0, handle.value, 0)
            self._is_mapped = True
        finally:
            self._call("cuMemRelease", handle.value)  # From here on, the mapping alone keeps the memory.
        access = _AccessDescription(self._properties.location, _READ_AND_WRITE)
        try:
            self._call("cuMemSetAccess", self.address, self._size, ctypes.byref(access), 1)
        except BaseException:
            self.unmap()
            raise

    def unmap(self) -> None:
        if self._is_mapped:
            torch.cuda.synchronize(self._device)
            self._call("cuMemUnmap", self.address, self._size)
            self._is_mapped = False

    def free(self) -> None:
        self.unmap()
        self._call("cuMemAddressFree", self.address, self._size)

    def _call(self, name: str, *arguments: Any) -> None:
        """Call a function of the driver. Its integers are passed in 64 bits, of which an enum reads the lower half."""
        widened = [ctypes.c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments]
        with torch.cuda.device(self._device):
            status = getattr(_driver(), name)(*widened)
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"{name} found no room on {self._device}")
        if status:
            description = ctypes.c_char_p()
            _driver().cuGetErrorString(status, ctypes.byref(description))
            raise RuntimeError(f"{name} failed with CUDA error {status}: {(description.value or b'unknown').decode()}")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
