"""Mixtral: Mistral with experts in place of the MLP."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...layers import Block, MoE
from ..checkpoint.expert_layouts import EXPERT_LAYOUTS, ExpertBlock
from ..checkpoint.files import Destination
from ..checkpoint.quantized_names import QuantizedNames
from .common import (
    WINDOWED_FEATURES,
    Config,
    Family,
    TransformersDefaults,
    build_block,
    check_expert_counts,
    refuse_windows_by_layer,
)
from .common.checks import check_non_negative_numbers

_MODULE = ".mlp."
_HUB_MODULE = ".block_sparse_moe."  # the same module in transformers 4
_HUB_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def mixtral(config: Config, layer: int, backend: str) -> Block:
    """Build a block of attention and experts, without biases."""
    moe = MoE(
        config.hidden_size,
        config.intermediate_size,
        config.num_local_experts,
        config.num_experts_per_tok,
        jitter=config.router_jitter_noise,
        backend=backend,
    )
    return build_block(config, layer, backend, moe)


def hub_layout(block: ExpertBlock) -> dict[str, Destination]:
    """Name the experts as the checkpoints on the hub do, with three numbered matrices for each."""
    experts_name = f"{block.name}.experts".replace(_MODULE, _HUB_MODULE)
    return {
        f"{experts_name}.{expert}.{_HUB_PROJECTIONS[projection]}.weight": Destination(parameter, (expert, rows))
        for expert in range(block.num_experts)
        for projection, (parameter, rows) in block.projections().items()
    }


class MixtralFamily(Family):
    """Adds the checks of the experts' entries, and the name that their module has on the hub."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Complete a transformer's config, and check the experts' counts and the noise on their input."""
        entries = super().complete_config(entries, overrides, file)
        check_expert_counts(entries, "num_local_experts")
        check_non_negative_numbers(entries, "router_jitter_noise")
        return entries

    def check_config(self, config: Config) -> None:
        """Check a transformer's config, and that any window is in every layer."""
        super().check_config(config)
        refuse_windows_by_layer(config)

    def find_destinations(self, parameters: Mapping[str, Tensor], stored: Container[str]) -> dict[str, Destination]:
        """Name every tensor that a checkpoint must hold. Those of `mlp` may be stored under `block_sparse_moe`."""
        destinations = {}
        for name, destination in super().find_destinations(parameters, stored).items():
            hub_name = name.replace(_MODULE, _HUB_MODULE)
            destinations[hub_name if hub_name in stored else name] = destination
        return destinations


MODEL_TYPES = {
    "mixtral": MixtralFamily(
        block=mixtral,
        defaults=TransformersDefaults("mixtral"),
        tokenizers=(),
        features=WINDOWED_FEATURES,
        expert_layouts=(*EXPERT_LAYOUTS, hub_layout),
        quantized_names=QuantizedNames(hub_layout, renames=((_MODULE, _HUB_MODULE),)),
    )
}
