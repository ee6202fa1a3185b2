"""Granite 4.0 without Mamba layers: Granite with a fused MLP, which may have experts beside it, and optional RoPE."""

from functools import partial
from pathlib import Path

from torch import nn

from ...layers import Block, MoE
from ...layers.mlp import FusedGateUpMLP
from ..checkpoint.expert_layouts import EXPERT_LAYOUTS
from ..checkpoint.quantized_names import QuantizedNames
from .common import (
    LINEAR_ATTENTION,
    Config,
    TransformersDefaults,
    build_attention,
    check_positive_integers,
)
from .common.defaults import Entries
from .granitemoe import HUB_NAMES, GraniteMoeFamily, hub_layout, numbered_layout

_MAMBA_LAYER_TYPES = ("mamba", LINEAR_ATTENTION)  # in transformers 4 and 5
_POSITION_TYPES = ("rope", "nope", None)  # the last means no RoPE too


def granitemoehybrid(config: Config, layer: int, backend: str) -> Block:
    """Build a block of attention and `shared_mlp`, to whose output that of any experts is added."""
    bias = config.attention_bias
    scale = float(config.attention_multiplier)
    attention = build_attention(config, layer, backend, scale, qkv_bias=bias, o_bias=bias, use_rope=_has_rope(config))
    names = ("input_linear", "output_linear")
    shared_mlp = FusedGateUpMLP(config.hidden_size, config.shared_intermediate_size, names=names, backend=backend)
    build = partial(
        Block,
        hidden=config.hidden_size,
        eps=config.rms_norm_eps,
        multiplier=config.residual_multiplier,
        backend=backend,
    )
    if not config.num_local_experts:
        return build(attention, shared_mlp, mlp_name="shared_mlp")
    moe = MoE(
        config.hidden_size,
        config.intermediate_size,
        config.num_local_experts,
        config.num_experts_per_tok,
        router_name="router",
        backend=backend,
    )
    return build(attention, moe, mlp_name="block_sparse_moe", shared_mlp=shared_mlp)


def _has_rope(config: Config) -> bool:
    return config.position_embedding_type == "rope"


class GraniteMoeHybridFamily(GraniteMoeFamily):
    """Refuses Mamba layers, and stores any experts as GraniteMoE does."""

    def complete_config(self, entries: Entries, overrides: Entries, file: Path) -> Entries:
        """Complete Granite's config, and check the kinds of layer, the positions and the shared MLP."""
        entries = dict(entries)
        if "layers_block_type" in entries:  # transformers' other name for the list
            entries["layer_types"] = entries.pop("layers_block_type")
        layer_types = (entries | overrides).get("layer_types")
        if not layer_types or any(layer_type in layer_types for layer_type in _MAMBA_LAYER_TYPES):
            raise ValueError(
                "Mamba layers are not supported, and this model's layer_types has some; use a Granite 4.0 without "
                "'-h-' in its name, such as ibm-granite/granite-4.0-350m"
            )
        entries = super().complete_config(entries, overrides, file)
        if entries["position_embedding_type"] not in _POSITION_TYPES:
            raise ValueError(
                f"position_embedding_type {entries['position_embedding_type']!r} is not supported; "
                "twinpass has rope and nope"
            )
        check_positive_integers(entries, "shared_intermediate_size")
        return entries

    def check_experts(self, entries: Entries) -> None:
        """Check the experts' counts, if the model has any."""
        if entries["num_local_experts"] != 0:
            super().check_experts(entries)

    def build_rotary_embedding(self, config: Config) -> nn.Module | None:
        """Build the RoPE, if the model has it."""
        return super().build_rotary_embedding(config) if _has_rope(config) else None


MODEL_TYPES = {
    "granitemoehybrid": GraniteMoeHybridFamily(
        block=granitemoehybrid,
        defaults=TransformersDefaults("granitemoehybrid"),
        tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
        expert_layouts=(*EXPERT_LAYOUTS, hub_layout, numbered_layout),
        quantized_names=QuantizedNames(renames=HUB_NAMES, transformers_reads_experts=False),
    )
}
