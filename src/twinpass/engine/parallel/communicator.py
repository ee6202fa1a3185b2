"""The collectives of one engine's ranks. They use no default process group, so a program may have its own."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from ...ops.runtime import private

TIMEOUT = timedelta(minutes=5)  # for a rank that lives and does not answer
# The driver ends a step after TIMEOUT. NCCL's own limit must not come first, since a step that it cuts gives garbage.
_NCCL_TIMEOUT = timedelta(days=1)
_NCCL_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_ABORT_COLLECTIVES_ONLY = "2"


class Communicator:
    """One rank's end of the collectives. They may be called only inside `connected` or `disconnected`."""

    def __init__(self, rank: int, devices: Sequence[torch.device]) -> None:
        self.rank = rank
        self.size = len(devices)
        self.devices = devices
        self.call_workers: Callable[..., None] = lambda *_: None  # on rank 0, calls a method of every `Worker`
        self._process_group: Any = None
        self._is_connected: bool | None = None

    def join(self, rendezvous_file: str) -> None:
        """Meet the other ranks through a file. Ranks that each have a GPU use NCCL, and others gloo on loopback."""
        distributed: Any = torch.distributed
        store = distributed.FileStore(rendezvous_file, self.size)
        store.set_timeout(TIMEOUT)
        device = self.devices[self.rank]
        if device.type == "cuda" and len(set(self.devices)) == self.size:
            self._process_group = _new_nccl_group(store, self.rank, self.size, device)
        else:
            options = private.loopback_gloo_options(TIMEOUT)
            self._process_group = distributed.ProcessGroupGloo(store, self.rank, self.size, options)
        with self.connected():
            # NCCL connects, and takes its memory, at its first call.
            self.all_reduce(torch.zeros(1, device=device)).item()

    def leave(self) -> None:
        """Leave the group, which also ends collectives that wait for a dead rank."""
        process_group, self._process_group = self._process_group, None
        if process_group is not None:
            process_group.abort()

    def connected(self) -> AbstractContextManager[None]:
        """Return a context in which collectives run, so every rank must make the same calls."""
        return self._mode(is_connected=True)

    def disconnected(self) -> AbstractContextManager[None]:
        """Return a context for warming up alone, in which collectives give garbage of the right shape."""
        return self._mode(is_connected=False)

    @property
    def is_connected(self) -> bool:
        """Whether collectives run. Outside both contexts it raises, since a user has then called the model."""
        if self._is_connected is None:
            raise ValueError("this module holds one rank's slice of the model, and runs only inside generate")
        return self._is_connected

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.is_connected:
            self._process_group.allreduce(tensor).wait()
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Give a tensor rank 0's value, in place."""
        if self.is_connected:
            self._process_group.broadcast(tensor, 0).wait()
        return tensor

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's tensor. All must have one shape."""
        gathered = [torch.zeros_like(tensor) for _ in range(self.size)]
        if self.is_connected:
            self._process_group.allgather(gathered, tensor).wait()
        return gathered

    @contextmanager
    def _mode(self, is_connected: bool) -> Iterator[None]:
        self._is_connected = is_connected
        try:
            yield
        finally:
            self._is_connected = None


def _new_nccl_group(store: Any, rank: int, size: int, device: torch.device) -> Any:
    """Return a NCCL group that is bound to its GPU, and whose errors do not abort the process.

    Without the binding torch guesses the GPU from the rank, which is wrong where the ranks do not start at GPU 0.
    Rank 0 is the user's process, and torch takes the handling of errors from the environment, as a group is made.
    """
    distributed: Any = torch.distributed
    users_setting = os.environ.get(_NCCL_ERROR_HANDLING)
    os.environ[_NCCL_ERROR_HANDLING] = _ABORT_COLLECTIVES_ONLY
    try:
        group = distributed.ProcessGroupNCCL(store, rank, size, private.nccl_options(_NCCL_TIMEOUT))
    finally:
        del os.environ[_NCCL_ERROR_HANDLING]
        if users_setting is not None:
            os.environ[_NCCL_ERROR_HANDLING] = users_setting
    group.bound_device_id = device
    return group
