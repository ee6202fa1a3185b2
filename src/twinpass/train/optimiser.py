"""AdamW on fp32 copies of the weights, with clipping."""

import re
from typing import Any

import torch
from torch import Tensor

from ..models import CausalLM
from ..models.checkpoint.files import EMBEDDING
from ..models.families import is_rwkv
from ..ops.runtime.backend import wide_dtype
from .ranks import Ranks, is_sharded, local

_LOW_RANK = re.compile(r"att\.([wavg][12]\.weight|r_k)$")
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimiser:
    """For the weights that need gradients. Only large matrices decay, and an RWKV follows its authors' recipe."""

    def __init__(
        self, model: CausalLM, weight_decay: float = 0.0, clip: float = 1.0, ranks: Ranks | None = None
    ) -> None:
        self.clip, self.ranks, rwkv = clip, ranks or Ranks(model.device), is_rwkv(model.config)
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        wide = wide_dtype(model.dtype)
        self.masters = {name: local(weight).to(wide) for name, weight in self.weights.items()}
        self._narrow = [name for name, weight in self.weights.items() if weight.dtype != wide]
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, master in self.masters.items():
            decays = master.ndim > 1 and name != EMBEDDING and not _LOW_RANK.search(name)
            groups.setdefault((weight_decay * decays, 2.0 if name.endswith("att.w0") else 1.0), []).append(master)
        self._adam: Any = torch.optim.AdamW(
            [{"params": own, "weight_decay": decay, "factor": factor} for (decay, factor), own in groups.items()],
            betas=(0.9, 0.99 if rwkv else 0.95), eps=1e-18 if rwkv else 1e-8, fused=True,
        )  # fmt: skip
        for master in self.masters.values():
            moments = {name: torch.zeros_like(master) for name in _MOMENTS}
            self._adam.state[master] = {"step": master.new_zeros((), dtype=torch.float32), **moments}

    def accumulate(self) -> None:
        """Move the weights' gradients into sums in fp32."""
        fresh: list[tuple[Tensor, Tensor]] = []
        for weight, master in zip(self.weights.values(), self.masters.values(), strict=True):
            if weight.grad is not None:
                gradient, weight.grad = local(weight.grad), None
                if master.grad is not None:
                    master.grad += gradient
                elif gradient.dtype == master.dtype:
                    master.grad = gradient.contiguous()
                else:
                    master.grad = torch.empty_like(master)
                    fresh.append((master.grad, gradient))
        if fresh:
            torch._foreach_copy_([total for total, _ in fresh], [gradient for _, gradient in fresh])

    def step(self, lr: float, loss: Tensor | None = None) -> Tensor:
        """Returns the gradients' norm without waiting for it. If it or the loss is not finite, nothing changes."""
        self.accumulate()
        norm = self._reduced_norm()
        for group in self._adam.param_groups:
            group["lr"] = lr * group["factor"]
        # The fused step takes these two from whoever scales the loss.
        self._adam.found_inf = (~(norm if loss is None else norm + loss).isfinite()).float()
        self._adam.grad_scale = (norm / self.clip).clamp(min=1).float() if self.clip else None
        self._adam.step()
        self._publish()
        return norm

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, sharded as the weights are. Call `restored` after writing to them."""
        found = {}
        for name, master in self.masters.items():
            for kind, own in (("weight", master), *((kind, self._adam.state[master][kind]) for kind in _MOMENTS)):
                found[f"{kind}/{name}"] = _like(own, self.weights[name])
        return found

    def restored(self, steps: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(steps)
        self._publish()

    def _publish(self) -> None:
        if self._narrow:
            weights = [local(self.weights[name]) for name in self._narrow]
            torch._foreach_copy_(weights, [self.masters[name] for name in self._narrow])

    def _reduced_norm(self) -> Tensor:
        """FSDP has averaged the sharded gradients. The others are averaged here."""
        sharded: list[Tensor] = []
        whole: list[Tensor] = []
        for name, master in self.masters.items():
            master.grad = torch.zeros_like(master) if master.grad is None else master.grad
            (sharded if is_sharded(self.weights[name]) else whole).append(master.grad)
        if self.ranks.size > 1 and whole:
            mean = self.ranks.sum(torch.cat([own.flatten() for own in whole])) / self.ranks.size
            for own, part in zip(whole, mean.split([own.numel() for own in whole]), strict=True):
                own.copy_(part.view(own.shape))
        squares = [torch.stack(torch._foreach_norm(own)).square().sum() for own in (sharded, whole) if own]
        if sharded:
            self.ranks.sum(squares[0])
        return torch.stack(squares).sum().sqrt()


def _like(shard: Tensor, weight: Any) -> Tensor:
    if not is_sharded(weight):
        return shard
    return type(weight).from_local(
        shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )
