"""The collectives of one engine's ranks. They use no default process group, so a program may have its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

TIMEOUT = timedelta(minutes=5)  # for a rank that lives and does not answer


class Group:
    def __init__(self, rank: int, devices: Sequence[torch.device]) -> None:
        self.rank, self.size, self.devices = rank, len(devices), devices
        self.announce: Callable[..., None] = lambda *_: None  # on rank 0, has the others make the same call
        self._backend: Any = None
        self._together: bool | None = None

    def join(self, file: str) -> None:
        """Ranks meet through a file, and gloo listens on loopback alone."""
        dist: Any = torch.distributed
        store, device = dist.FileStore(file, self.size), self.devices[self.rank]
        store.set_timeout(TIMEOUT)
        if device.type == "cuda" and len(set(self.devices)) == self.size:
            kind, options = dist.ProcessGroupNCCL, dist.ProcessGroupNCCL.Options()
        else:
            kind, options = dist.ProcessGroupGloo, dist.ProcessGroupGloo._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = TIMEOUT
        self._backend = kind(store, self.rank, self.size, options)
        with self.mode(together=True):
            self.sum(torch.zeros(1, device=device)).item()  # NCCL connects, and takes its memory, at its first call

    def leave(self) -> None:
        """Also ends collectives that wait for a dead rank."""
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.abort()

    @contextmanager
    def mode(self, together: bool) -> Iterator[None]:
        """Ranks rehearse apart, to compile and to measure. Results are then garbage of the right shape."""
        self._together = together
        try:
            yield
        finally:
            self._together = None

    @property
    def together(self) -> bool:
        if self._together is None:
            raise ValueError("this module holds one rank's slice of the model, and runs only inside generate")
        return self._together

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.together:
            self._backend.allreduce(tensor).wait()
        return tensor

    def spread(self, tensor: Tensor) -> Tensor:
        """Rank 0's value, in place."""
        if self.together:
            self._backend.broadcast(tensor, 0).wait()
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.zeros_like(tensor) for _ in range(self.size)]
        if self.together:
            self._backend.allgather(parts, tensor).wait()
        return parts
