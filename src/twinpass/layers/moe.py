"""The sparse feed-forward sublayer: a router and stacked SwiGLU experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.runtime.backend import wide
from .linear import Linear
from .lora import LoRAWeights


class Routing(NamedTuple):
    logits: Tensor  # [T, E]
    weights: Tensor  # [T, k]
    ids: Tensor


class Router(Linear):
    def __init__(self, hidden: int, experts: int, k: int, normalize: bool, *, backend: str = "auto") -> None:
        super().__init__(hidden, experts, backend=backend)
        self.k, self.normalize = k, normalize

    def forward(self, input: Tensor) -> Routing:  # type: ignore[override]
        logits = super().forward(input)
        return Routing(logits, *ops.moe_route(logits, self.k, normalize=self.normalize, backend=self.backend))


class Experts(nn.Module):
    """`lora` has the adapters that train, under the names of `ADAPTABLE`. An engine sets `served_lora` for one step."""

    ADAPTABLE = ("gate_proj", "up_proj", "down_proj", "gate_up_proj")  # in the order of `ops.ExpertLora`

    def __init__(self, hidden: int, intermediate: int, experts: int, *, backend: str = "auto") -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * intermediate, hidden))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, intermediate))
        self.backend = backend
        self.lora: nn.ModuleDict | None = None
        self.served_lora: ops.ExpertLora | None = None
        if not self.down_proj.is_meta:
            for weight in (self.gate_up_proj, self.down_proj):
                nn.init.uniform_(weight, -(weight.shape[2] ** -0.5), weight.shape[2] ** -0.5)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return ops.moe_experts(
            hidden_states, self.gate_up_proj, self.down_proj, top_k_index, top_k_weights,
            lora=self._factors(self.lora, hidden_states.shape[0]) if self.lora else self.served_lora,
            backend=self.backend,
        )  # fmt: skip

    def _factors(self, adapters: nn.ModuleDict, tokens: int) -> ops.ExpertLora:
        """Those that read the same input drop the same channels of it."""
        found, keeps = {}, dict[bool, Tensor | None]()
        for name, adapter in adapters.items():
            assert isinstance(adapter, LoRAWeights)
            if (down := name == "down_proj") not in keeps:
                keeps[down] = adapter.draw_keep(tokens)
            found[name] = adapter.factors(keeps[down])
        return ops.ExpertLora(*map(found.get, self.ADAPTABLE))

    def extra_repr(self) -> str:
        return "experts={}, hidden={}, intermediate={}".format(*self.down_proj.shape)


class MoE(nn.Module):
    """Maps `[..., hidden]`. Each token takes k experts, and with `normalize` their weights sum to 1."""

    def __init__(
        self, hidden: int, intermediate: int, experts: int, k: int, *, normalize: bool = True,
        router_name: str = "gate", backend: str = "auto",
    ) -> None:  # fmt: skip
        super().__init__()
        self.experts, self.router_name = Experts(hidden, intermediate, experts, backend=backend), router_name
        self.add_module(router_name, Router(hidden, experts, k, normalize, backend=backend))

    def forward(self, h: Tensor) -> Tensor:
        rows = h if h.ndim == 2 else h.reshape(-1, h.shape[-1])
        _, weights, ids = getattr(self, self.router_name)(rows)
        y = self.experts(rows, ids, weights)
        return y if h.ndim == 2 else y.view(h.shape)


def load_balancing_loss(routings: Sequence[Routing]) -> Tensor:
    """As in transformers: over all layers together, E times the sum of each expert's share of the tokens times its mean
    probability. Even routing gives k."""
    rows, experts = sum(len(own.ids) for own in routings), routings[0].logits.shape[1]
    probability = torch.stack([wide(own.logits).softmax(1).sum(0) for own in routings]).sum(0) / rows
    ids = torch.cat([own.ids.flatten() for own in routings])
    counts = ids.new_zeros(experts).index_add_(0, ids, torch.ones_like(ids))
    return experts * (counts * probability).sum() / rows
