"""The dense Qwen3.5 and Qwen3.6 models: three layers of Gated DeltaNet to one of gated attention.

Their multimodal RoPE gives time, height and width each some frequencies. A text token has the same position in all
three, so `mrope_section` and `mrope_interleaved` change nothing here.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...layers import MLP, Block
from ...layers.attention import GatedAttention
from ...layers.gated_delta import GatedDeltaNet
from ...layers.state.gated_delta import GatedDeltaState
from .common import (
    LINEAR_ATTENTION,
    LLAMA_FEATURES,
    Config,
    Family,
    OptimiserRecipe,
    TransformersDefaults,
    Wrapper,
    build_attention,
    check_positive_integers,
)

_DELTA_SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)
# Published configs have these entries, which transformers does not read. Any other value is another model.
_FIXED_ENTRIES = {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}


def qwen3_5(
    config: Config,
    layer: int,
    backend: str,
    mlp: nn.Module | None = None,
    delta_class: type[GatedDeltaNet] = GatedDeltaNet,
) -> Block:
    """Build a block of the layer's type, whose norms scale by 1 + weight. `mlp` replaces the dense MLP."""
    eps = config.rms_norm_eps
    mixer: nn.Module
    if config.layer_types[layer] == LINEAR_ATTENTION:
        mixer_name = "linear_attn"
        mixer = delta_class(config.hidden_size, _delta_state(config, layer), eps, backend=backend)
    else:
        mixer_name = "self_attn"
        mixer = build_attention(
            config,
            layer,
            backend,
            kind=GatedAttention,
            qkv_bias=config.attention_bias,
            o_bias=config.attention_bias,
            qk_norm_eps=eps,
            qk_norm_zero_centered=True,
        )
    if mlp is None:
        mlp = MLP(config.hidden_size, config.intermediate_size, backend=backend)
    return Block(mixer, mlp, config.hidden_size, eps, mixer_name=mixer_name, zero_centered=True, backend=backend)


def _delta_state(config: Config, layer: int) -> GatedDeltaState:
    return GatedDeltaState(
        layer,
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )


def _draw_decay_rates(log_rates: Tensor, generator: torch.Generator) -> None:
    """Fill `A_log` as transformers does, with the logarithms of rates between 0.01 and 16."""
    log_rates.uniform_(0.01, 16, generator=generator).log_()


class Qwen35Family(Family):
    """Adds the checks of Gated DeltaNet's entries."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Complete a transformer's config, and check the sizes of Gated DeltaNet and the entries that cannot vary."""
        entries = super().complete_config(entries, overrides, file)
        check_positive_integers(entries, *_DELTA_SIZES)
        if "full_attention_interval" in entries:
            check_positive_integers(entries, "full_attention_interval")
        if entries["linear_num_value_heads"] % entries["linear_num_key_heads"]:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        for name, implemented in _FIXED_ENTRIES.items():
            if entries.get(name) not in (None, *implemented):
                raise ValueError(f"{name} {entries[name]!r} is not supported; twinpass has {implemented[0]!r}")
        return entries

    def check_config(self, config: Config) -> None:
        """Also refuse sizes of Gated DeltaNet that its ops do not take."""
        super().check_config(config)
        _delta_state(config, 0)


# What the families with Gated DeltaNet share, as keywords of `Family`.
HYBRID: dict[str, Any] = {
    "tokenizers": (),
    "features": LLAMA_FEATURES.plus("partial_rotary_factor", LINEAR_ATTENTION),
    "zero_centered_final_norm": True,
    "unused_tensors": ("mtp.",),  # the layer that predicts the token after the next
    "unused_layers_entry": "mtp_num_hidden_layers",
    "fp32_weights": (".A_log", ".dt_bias", ".linear_attn.norm.weight"),
    "initial_values": {".A_log": _draw_decay_rates, ".dt_bias": 1.0},
    "optimiser": OptimiserRecipe(no_decay=(".conv1d.weight",)),
}

MODEL_TYPES = {
    "qwen3_5_text": Qwen35Family(
        block=qwen3_5,
        defaults=TransformersDefaults("qwen3_5_text"),
        wrappers=(Wrapper("qwen3_5", "qwen3_5_text", other_modules=("visual",)),),
        **HYBRID,
    )
}
