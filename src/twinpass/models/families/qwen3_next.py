"""Qwen3-Next: Qwen3.5 with experts, but for its fused input projections and the layers that may have a dense MLP."""

from pathlib import Path
from typing import Any

from ...layers import Block
from ...layers.gated_delta import InterleavedGatedDeltaNet
from .common import Config, TransformersDefaults
from .qwen3_5 import HYBRID, Qwen35Family, qwen3_5
from .qwen3_5_moe import build_experts, check_experts
from .qwen3_moe import complete_sparse_layers, is_sparse_layer


def qwen3_next(config: Config, layer: int, backend: str) -> Block:
    """Build Qwen3.5's block, with experts in the layers that the config chooses."""
    moe = build_experts(config, backend, normalize=config.norm_topk_prob) if is_sparse_layer(config, layer) else None
    return qwen3_5(config, layer, backend, moe, InterleavedGatedDeltaNet)


class Qwen3NextFamily(Qwen35Family):
    """Adds the checks of the experts' entries."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Complete Qwen3.5's config, and check the experts' sizes and which layers have them."""
        entries = super().complete_config(entries, overrides, file)
        check_experts(entries)
        return complete_sparse_layers(entries)


MODEL_TYPES = {
    "qwen3_next": Qwen3NextFamily(block=qwen3_next, defaults=TransformersDefaults("qwen3_next"), **HYBRID),
}
