"""The processes of a run under torchrun, or the one process without it, and how FSDP shards a model over them."""

import math
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..layers.lora import LoRAWeights
from ..layers.quantized import quantized_weights
from ..models import CausalLM
from ..models.load import find_device

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of a run. With one process, the collectives need no process group."""

    device: torch.device
    rank: int = 0
    size: int = 1  # the number of processes

    @classmethod
    @contextmanager
    def join(cls, device_name: str, timeout: timedelta | None = None) -> Iterator["Ranks"]:
        """Select this process's device, and join the other processes if there are any.

        A process group that the caller has initialised is used, and is left as it is. In a new one, a process waits for
        the others no longer than `timeout`, or than torch's default.
        """
        device = find_device(device_name)
        has_callers_group = dist.is_initialized()
        if not has_callers_group and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            with torch.cuda.device(device.index if device.type == "cuda" else -1):  # -1 selects nothing
                yield cls(device)
            return

        if device.type == "cuda":
            local_rank = os.environ.get("LOCAL_RANK", device.index)
            device = find_device(f"cuda:{local_rank}")
            torch.cuda.set_device(device)
        if not has_callers_group:
            _join_process_group(device, timeout)
        try:
            yield cls(device, dist.get_rank(), dist.get_world_size())
            dist.barrier()  # or one may close its sockets while another still reads
        finally:
            if not has_callers_group:
                dist.destroy_process_group()

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that shows progress and manages the run's folder."""
        return self.rank == 0

    def share_of(self, count: int) -> slice:
        """Return this process's stretch of `count` items. They are in order, and the main process has the first."""
        return slice(math.ceil(count * self.rank / self.size), math.ceil(count * (self.rank + 1) / self.size))

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all processes, in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, value: Any) -> list[Any]:
        """Return every process's picklable `value`, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_main(self, function: Callable[[], Result]) -> Result:
        """Call a function in the main process alone. Each process gets its picklable result, or its error."""
        result = None
        with self.failing_together():
            if self.is_main:
                result = function()
        gathered = self.all_gather(result)
        return result if self.is_main else gathered[0]  # type: ignore[return-value]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """End the block with a barrier. If any process met a user's mistake or ran out of memory, all raise that error.

        Without this, the others would hang in their next collective. So the block itself must have no collective that
        a process could miss.
        """
        local_error: Exception | None = None
        try:
            yield
        except (ValueError, OSError, FloatingPointError) as error:
            local_error = error
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # whose tensors would keep the memory that the barrier needs
            local_error = error
        errors = [error for error in self.all_gather(local_error) if error is not None]
        if errors:
            raise local_error or errors[0]  # a gathered error has lost its traceback

    def shard(self, root: nn.Module, model: CausalLM) -> None:
        """Shard the model's matrices with FSDP, layer by layer. `root` is the module that holds it and gets called.

        Vectors and adapters are small, and may have a wider dtype than the matrices, so every process keeps them whole.
        So it does with a matrix that has too few rows to give each process a shard. FSDP cannot shard
        quantised weights, so a model that has any stays whole, and only its adapters' gradients are exchanged.
        """
        if self.size == 1 or quantized_weights(model):
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        replicated = {
            weight for weight in model.parameters() if weight.ndim < 2 or len(weight.chunk(self.size)) < self.size
        }
        for module in model.modules():
            if isinstance(module, LoRAWeights):
                replicated.update(module.parameters())
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        mesh = init_device_mesh(self.device.type, (self.size,))
        for module in (*model.model.layers, root):
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=replicated)


def is_sharded(tensor: Tensor) -> bool:
    """Return whether this is one of FSDP's DTensors, without importing their package."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Return this process's shard of a tensor, or all of an unsharded one. It is detached and shares the memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def _join_process_group(device: torch.device, timeout: timedelta | None) -> None:
    """Join torchrun's processes. NCCL is told the GPU, which it would otherwise guess from the rank."""
    if device.type == "cuda":
        dist.init_process_group("nccl", device_id=device, timeout=timeout)
    else:
        dist.init_process_group("gloo", timeout=timeout)
