"""Qwen3-MoE: Qwen3 with experts in place of the MLP, in all layers or in some."""

from pathlib import Path
from typing import Any

from ...layers import Block, MoE
from .common import (
    WINDOWED_FEATURES,
    Config,
    Family,
    TransformersDefaults,
    check_expert_counts,
    check_positive_integers,
    refuse_windows_by_layer,
)
from .qwen3 import qwen3


def qwen3_moe(config: Config, layer: int, backend: str) -> Block:
    """Build Qwen3's block, with experts in the layers that the config chooses."""
    if not is_sparse_layer(config, layer):
        return qwen3(config, layer, backend)
    moe = MoE(
        config.hidden_size,
        config.moe_intermediate_size,
        config.num_experts,
        config.num_experts_per_tok,
        normalize=config.norm_topk_prob,
        backend=backend,
    )
    return qwen3(config, layer, backend, moe)


def is_sparse_layer(config: Config, layer: int) -> bool:
    """Return whether a layer has experts. Every `decoder_sparse_step`-th has, unless `mlp_only_layers` lists it."""
    return (layer + 1) % config.decoder_sparse_step == 0 and layer not in (config.mlp_only_layers or ())


def complete_sparse_layers(entries: dict[str, Any]) -> dict[str, Any]:
    """Check the entries that `is_sparse_layer` reads, and return all entries with `mlp_only_layers` as a list."""
    check_positive_integers(entries, "decoder_sparse_step")
    dense_layers = entries["mlp_only_layers"] or []
    if not isinstance(dense_layers, list | tuple) or not all(type(layer) is int for layer in dense_layers):
        raise ValueError(f"mlp_only_layers must be a list of layer numbers, not {dense_layers!r}")
    return entries | {"mlp_only_layers": list(dense_layers)}


class Qwen3MoeFamily(Family):
    """Adds the checks of the experts' entries."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Complete a transformer's config, and check the experts' sizes and which layers have them."""
        entries = super().complete_config(entries, overrides, file)
        check_expert_counts(entries, "num_experts")
        check_positive_integers(entries, "moe_intermediate_size")
        return complete_sparse_layers(entries)

    def check_config(self, config: Config) -> None:
        """Check a transformer's config, and that any window is in every layer."""
        super().check_config(config)
        refuse_windows_by_layer(config)

    def has_sliding_window(self, entries: dict[str, Any]) -> bool:
        """Return whether the layers have a window. Unlike the dense Qwen3, this model ignores `max_window_layers`."""
        return super().has_sliding_window(entries | {"max_window_layers": 0})


MODEL_TYPES = {
    "qwen3_moe": Qwen3MoeFamily(
        block=qwen3_moe,
        defaults=TransformersDefaults("qwen3_moe"),
        tokenizers=("Qwen2Tokenizer",),
        features=WINDOWED_FEATURES,
    )
}
