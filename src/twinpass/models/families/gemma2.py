"""Gemma 2: four zero-centred norms a layer, a GELU gate, a window in every other layer, and two soft caps."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...layers import MLP, Block
from ...layers.block import NORM_PLACEMENTS
from ...ops.quantized import Weight
from ..checkpoint.source import Source
from .common import (
    WINDOWED_FEATURES,
    Config,
    Family,
    TransformersDefaults,
    WeightPlan,
    build_attention,
    check_positive_numbers,
)
from .common.defaults import Entries

logger = logging.getLogger(__name__)

# Published configs also have a `hidden_act`, which transformers does not read.
GEMMA_FEATURES = replace(WINDOWED_FEATURES, activations=("gelu_pytorch_tanh",), activation_entry="hidden_activation")
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


def gemma2(config: Config, layer: int, backend: str, **attention_options: Any) -> Block:
    """Build a block with norms on both sides of each sublayer. `attention_options` go to `Attention`."""
    attention = build_attention(
        config,
        layer,
        backend,
        scale=config.query_pre_attn_scalar**-0.5,
        softcap=config.attn_logit_softcapping,
        qkv_bias=config.attention_bias,
        o_bias=config.attention_bias,
        **attention_options,
    )
    mlp = MLP(config.hidden_size, config.intermediate_size, activation="gelu_tanh", backend=backend)
    eps = config.rms_norm_eps
    return Block(attention, mlp, config.hidden_size, eps, norm_placement="around", zero_centered=True, backend=backend)


class GemmaFamily(Family):
    """Adds the scaled embedding, the cap on the logits, and the check that float16 can hold the hidden states."""

    def complete_config(self, entries: Entries, overrides: Entries, file: Path) -> Entries:
        """Complete a transformer's config, and check the scale of the scores and the soft caps."""
        entries = super().complete_config(entries, overrides, file)
        soft_caps = [name for name in _SOFT_CAPS if entries[name] is not None]
        check_positive_numbers(entries, "query_pre_attn_scalar", *soft_caps)
        return entries

    def embedding_scale(self, config: Config) -> float:
        """Return the factor on the embedding's rows."""
        return config.hidden_size**0.5

    def logits_soft_cap(self, config: Config) -> float | None:
        """Return the bound of the logits, if they have one."""
        return config.final_logit_softcapping

    def read_weights(self, plan: WeightPlan, source: Source) -> dict[str, Weight]:
        """Read the planned weights, and refuse float16 if their hidden states may outgrow it."""
        weights = super().read_weights(plan, source)
        if plan.dtype == torch.float16:
            floats = {name: weight for name, weight in weights.items() if isinstance(weight, Tensor)}
            bound = _bound_on_updates(floats, plan.config.hidden_size)
            if bound > torch.finfo(torch.float16).max:
                raise ValueError(
                    f"this Gemma's norms let its hidden states reach {bound:,.0f}, which overflows float16; "
                    "use dtype='bfloat16' or 'float32'"
                )
            logger.warning("Gemma is trained in bfloat16, and its activations may overflow float16; prefer bfloat16")
        return weights


def _bound_on_updates(weights: Mapping[str, Tensor], hidden_size: int) -> float:
    """Return the most that all sublayers together can add to one channel of the hidden states.

    Each one's output is normalised, so that no channel exceeds `sqrt(hidden_size)`, and then scaled by 1 + weight.
    """
    names = NORM_PLACEMENTS["around"]
    endings = (f".{names.after_mixer}.weight", f".{names.after_mlp}.weight")
    gains = torch.stack([1 + weight.float() for name, weight in weights.items() if name.endswith(endings)])
    return hidden_size**0.5 * float(gains.abs().sum(0).max())


MODEL_TYPES = {
    "gemma2": GemmaFamily(
        block=gemma2,
        defaults=TransformersDefaults("gemma2"),
        tokenizers=("GemmaTokenizer",),
        features=GEMMA_FEATURES,
        zero_centered_final_norm=True,
    )
}
