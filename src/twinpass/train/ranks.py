"""The processes of a run under torchrun, or the one process without it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..layers.lora import LoRAWeights
from ..models import CausalLM
from ..models.load import find_device


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    @contextmanager
    def joined(cls, name: str) -> Iterator["Ranks"]:
        device, ours = find_device(name), not dist.is_initialized()
        if ours and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                yield cls(device)
            return
        if device.type == "cuda":
            torch.cuda.set_device(device := find_device(f"cuda:{os.environ.get('LOCAL_RANK', device.index)}"))
        if ours:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield cls(device, dist.get_rank(), dist.get_world_size())
            dist.barrier()  # or one may close its sockets while another still reads
        finally:
            if ours:
                dist.destroy_process_group()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """All wait at the end, and a mistake that one meets inside is raised by all."""
        mistake: Exception | None = None
        try:
            yield
        except (ValueError, OSError) as error:
            mistake = error
        if first := next(filter(None, self.gather(mistake)), None):
            raise mistake or first

    def shard(self, root: nn.Module, model: CausalLM) -> None:
        """Matrices are sharded layer by layer. Vectors and adapters are small, and may be wider, so all keep them."""
        if self.size == 1:
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        whole = {weight for own in model.modules() if isinstance(own, LoRAWeights) for weight in own.parameters()}
        whole |= {own for own in model.parameters() if own.ndim < 2 or len(own.chunk(self.size)) < self.size}
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        mesh = init_device_mesh(self.device.type, (self.size,))
        for module in (*model.model.layers, root):
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=whole)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
