"""The mixture-of-experts (MoE) feed-forward sublayer: a router, stacked SwiGLU experts, and the load-balancing loss.

In shapes, E is the number of experts, and k the number that each token takes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.runtime.backend import wide
from .linear import Linear
from .lora import LoRAWeights


class Routing(NamedTuple):
    """What a router has decided for T tokens."""

    logits: Tensor  # [T, E]
    weights: Tensor  # [T, k], with which the chosen experts' outputs are summed
    ids: Tensor  # [T, k], of the chosen experts


class Router(Linear):
    """Scores the experts with a projection, and picks the top k. With `normalize`, a token's k weights sum to 1."""

    def __init__(self, hidden: int, experts: int, k: int, normalize: bool, *, backend: str = "auto") -> None:
        super().__init__(hidden, experts, backend=backend)
        self.k = k
        self.normalize = normalize

    def forward(self, input: Tensor) -> Routing:  # type: ignore[override]
        """Route the hidden states `input[T, hidden]`."""
        logits = super().forward(input)
        weights, ids = ops.moe_route(logits, self.k, normalize=self.normalize, backend=self.backend)
        return Routing(logits, weights, ids)


class Experts(nn.Module):
    """The SwiGLU experts of one layer, with their weights stacked as in transformers.

    The weights are `gate_up_proj[E, 2 * intermediate, hidden]`, gate first, and `down_proj[E, hidden, intermediate]`.
    `lora` holds adapters that belong to the model and can train, under the names in `ADAPTABLE`. `served_lora` holds
    the adapters that requests have asked for, and the engine sets it for one step at a time.
    """

    ADAPTABLE = ("gate_proj", "up_proj", "down_proj", "gate_up_proj")

    def __init__(self, hidden: int, intermediate: int, experts: int, *, backend: str = "auto") -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * intermediate, hidden))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, intermediate))
        self.backend = backend
        self.lora: nn.ModuleDict | None = None
        self.served_lora: ops.ExpertLora | None = None
        if not self.down_proj.is_meta:
            for weight in (self.gate_up_proj, self.down_proj):
                bound = weight.shape[2] ** -0.5  # as for an `nn.Linear` with that many inputs
                nn.init.uniform_(weight, -bound, bound)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return `[T, hidden]`: for each token, the outputs of its experts `[T, k]`, summed with weights `[T, k]`."""
        lora = self._trained_lora(self.lora, hidden_states.shape[0]) if self.lora else self.served_lora
        return ops.moe_experts(
            hidden_states,
            self.gate_up_proj,
            self.down_proj,
            top_k_index,
            top_k_weights,
            lora=lora,
            backend=self.backend,
        )

    def _trained_lora(self, adapters: nn.ModuleDict, tokens: int) -> ops.ExpertLora:
        """Return the adapters as `ops.moe_experts` takes them. Those that read one input share one dropout mask."""
        factors = {}
        mask_by_input: dict[str, Tensor | None] = {}
        for name, adapter in adapters.items():
            assert isinstance(adapter, LoRAWeights)
            input_name = "intermediate" if name == "down_proj" else "hidden"
            if input_name not in mask_by_input:
                mask_by_input[input_name] = adapter.dropout_mask(tokens)
            factors[name] = adapter.factors(mask_by_input[input_name])
        return ops.ExpertLora(
            gate=factors.get("gate_proj"),
            up=factors.get("up_proj"),
            down=factors.get("down_proj"),
            gate_up=factors.get("gate_up_proj"),
        )

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down_proj.shape
        return f"experts={experts}, hidden={hidden}, intermediate={intermediate}"


class MoE(nn.Module):
    """The sparse feed-forward sublayer. Each token takes k of the experts, and with `normalize` their weights sum to 1.

    The router is stored under `router_name`, so that its weight gets the name that the family's checkpoints use.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        k: int,
        *,
        normalize: bool = True,
        router_name: str = "gate",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.router_name = router_name
        self.experts = Experts(hidden, intermediate, experts, backend=backend)
        self.add_module(router_name, Router(hidden, experts, k=k, normalize=normalize, backend=backend))

    def forward(self, h: Tensor) -> Tensor:
        """Return the sublayer's output `[..., hidden]` for the normalised hidden states `h[..., hidden]`."""
        rows = h if h.ndim == 2 else h.reshape(-1, h.shape[-1])
        router = getattr(self, self.router_name)
        _, weights, ids = router(rows)
        output = self.experts(rows, ids, weights)
        return output if h.ndim == 2 else output.view(h.shape)


def load_balancing_loss(routings: Sequence[Routing], is_real: Tensor | None = None) -> Tensor:
    """Return the auxiliary loss of transformers' MoE models, given the routing of each layer.

    It is E times the sum, over the experts, of the share of tokens that chose an expert times its mean probability.
    Both are taken over all layers together. Even routing gives k. Where `is_real[T]` is false, a token is padding and
    does not count.
    """
    num_experts = routings[0].logits.shape[1]
    probabilities = (wide(routing.logits).softmax(1) for routing in routings)
    ids = torch.cat([routing.ids.flatten() for routing in routings])
    if is_real is None:
        num_tokens: int | Tensor = sum(len(routing.ids) for routing in routings)
        votes = torch.ones_like(ids)
    else:
        num_tokens = is_real.sum() * len(routings)
        probabilities = (layer_probabilities * is_real[:, None] for layer_probabilities in probabilities)
        votes = torch.cat([is_real[:, None].expand_as(routing.ids).flatten() for routing in routings]).to(ids.dtype)
    probability_sums = [layer_probabilities.sum(0) for layer_probabilities in probabilities]
    mean_probability = torch.stack(probability_sums).sum(0) / num_tokens
    tokens_per_expert = ids.new_zeros(num_experts).index_add_(0, ids, votes)
    return num_experts * (tokens_per_expert * mean_probability).sum() / num_tokens


def count_active_weights(module: nn.Module, *, trainable_only: bool = False) -> float:
    """Return by how many of a module's weights one token is multiplied. It meets only k of an MoE's experts."""
    shares = {
        weight: getattr(moe, moe.router_name).k / len(moe.experts.down_proj)
        for moe in module.modules()
        if isinstance(moe, MoE)
        for weight in moe.experts.parameters()
    }
    weights = [weight for weight in module.parameters() if weight.requires_grad or not trainable_only]
    return sum(weight.numel() * shares.get(weight, 1.0) for weight in weights)
