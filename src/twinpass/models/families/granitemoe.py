"""GraniteMoE: Llama with experts, and with multipliers on its embeddings, attention scores, residuals and logits."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...layers import Block, MoE
from ..checkpoint.expert_layouts import EXPERT_LAYOUTS, ExpertBlock
from ..checkpoint.files import Destination
from ..checkpoint.quantized_names import QuantizedNames
from .common import LLAMA_FEATURES, Config, TransformersDefaults, build_attention, check_expert_counts
from .granite import GraniteFamily

_NUMBERED_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
HUB_NAMES = (
    (".router.weight", ".router.layer.weight"),
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
)


def granitemoe(config: Config, layer: int, backend: str) -> Block:
    """Build a block of attention and experts, with Granite's scale of the scores and of each sublayer's output."""
    bias = config.attention_bias
    scale = float(config.attention_multiplier)
    attention = build_attention(config, layer, backend, scale, qkv_bias=bias, o_bias=bias)
    moe = MoE(
        config.hidden_size,
        config.intermediate_size,
        config.num_local_experts,
        config.num_experts_per_tok,
        router_name="router",
        backend=backend,
    )
    return Block(
        attention,
        moe,
        config.hidden_size,
        config.rms_norm_eps,
        multiplier=config.residual_multiplier,
        mlp_name="block_sparse_moe",
        backend=backend,
    )


def hub_layout(block: ExpertBlock) -> dict[str, Destination]:
    """Name the experts as the checkpoints on the hub do: stacked like ours, under other names."""
    return {
        f"{block.name}.input_linear.weight": Destination(block.gate_up),
        f"{block.name}.output_linear.weight": Destination(block.down),
    }


def numbered_layout(block: ExpertBlock) -> dict[str, Destination]:
    """Name the experts as vLLM wants quantised ones, with three numbered matrices for each."""
    return {
        f"{block.name}.experts.{expert}.{_NUMBERED_PROJECTIONS[projection]}.weight": Destination(
            parameter, (expert, rows)
        )
        for expert in range(block.num_experts)
        for projection, (parameter, rows) in block.projections().items()
    }


class GraniteMoeFamily(GraniteFamily):
    """Adds the checks of the experts, and the name that the router has on the hub."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Complete Granite's config, and check the experts."""
        entries = super().complete_config(entries, overrides, file)
        self.check_experts(entries)
        return entries

    def check_experts(self, entries: dict[str, Any]) -> None:
        """Check how many experts there are, and how many each token takes."""
        check_expert_counts(entries, "num_local_experts")

    def find_destinations(self, parameters: Mapping[str, Tensor], stored: Container[str]) -> dict[str, Destination]:
        """Name every tensor that a checkpoint must hold. A router's weight may be stored as `router.layer.weight`."""
        destinations = super().find_destinations(parameters, stored)
        for name in parameters:
            hub_name = name.removesuffix(".weight") + ".layer.weight"
            if name.endswith(".router.weight") and hub_name in stored:
                destinations[hub_name] = destinations.pop(name)
        return destinations


MODEL_TYPES = {
    "granitemoe": GraniteMoeFamily(
        block=granitemoe,
        defaults=TransformersDefaults("granitemoe"),
        tokenizers=(),
        features=LLAMA_FEATURES,
        expert_layouts=(*EXPERT_LAYOUTS, hub_layout, numbered_layout),
        quantized_names=QuantizedNames(numbered_layout, HUB_NAMES, transformers_reads_experts=False),
    )
}
