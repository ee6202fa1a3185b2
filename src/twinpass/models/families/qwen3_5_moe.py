"""Qwen3.5 and Qwen3.6 with experts: every layer has them, and beside them a shared expert with a gate."""

from pathlib import Path
from typing import Any

from ...layers import Block, MoE
from .common import Config, TransformersDefaults, Wrapper, check_expert_counts, check_positive_integers
from .qwen3_5 import HYBRID, Qwen35Family, qwen3_5


def qwen3_5_moe(config: Config, layer: int, backend: str) -> Block:
    """Build Qwen3.5's block with experts."""
    return qwen3_5(config, layer, backend, build_experts(config, backend, normalize=True))


def build_experts(config: Config, backend: str, *, normalize: bool) -> MoE:
    """Build the routed experts and the shared one. With `normalize`, a token's weights on the former sum to 1."""
    return MoE(
        config.hidden_size,
        config.moe_intermediate_size,
        config.num_experts,
        config.num_experts_per_tok,
        normalize=normalize,
        shared_intermediate=config.shared_expert_intermediate_size,
        shared_gate=True,
        backend=backend,
    )


def check_experts(entries: dict[str, Any]) -> None:
    """Check the entries that `build_experts` reads."""
    check_expert_counts(entries, "num_experts")
    check_positive_integers(entries, "moe_intermediate_size", "shared_expert_intermediate_size")


class Qwen35MoeFamily(Qwen35Family):
    """Adds the checks of the experts' entries."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Complete Qwen3.5's config, and refuse two entries of Qwen3-Next's that transformers would ignore."""
        entries = super().complete_config(entries, overrides, file)
        check_experts(entries)
        if entries.get("mlp_only_layers"):
            raise ValueError("mlp_only_layers is not supported in this family, whose layers all have experts")
        if entries.get("norm_topk_prob") is False:
            raise ValueError("norm_topk_prob: false is not supported in this family")
        return entries


MODEL_TYPES = {
    "qwen3_5_moe_text": Qwen35MoeFamily(
        block=qwen3_5_moe,
        defaults=TransformersDefaults("qwen3_5_moe_text"),
        wrappers=(Wrapper("qwen3_5_moe", "qwen3_5_moe_text", other_modules=("visual",)),),
        **HYBRID,
    )
}
