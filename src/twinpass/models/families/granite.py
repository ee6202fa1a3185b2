"""The dense Granite 3 models: Llama with multipliers on its embeddings, attention scores, residuals and logits."""

from pathlib import Path

from ...layers import MLP, Block
from .common import Config, Family, TransformersDefaults, build_attention, check_positive_numbers
from .common.defaults import Entries

# The block applies the middle two. `Family` hands the first and the last to the model.
_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def granite(config: Config, layer: int, backend: str) -> Block:
    """Build Llama's block, with Granite's scale of the scores and of each sublayer's output."""
    bias = config.attention_bias
    attention = build_attention(config, layer, backend, float(config.attention_multiplier), qkv_bias=bias, o_bias=bias)
    mlp = MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias, backend=backend)
    multiplier = config.residual_multiplier
    return Block(attention, mlp, config.hidden_size, config.rms_norm_eps, multiplier=multiplier, backend=backend)


class GraniteFamily(Family):
    """Adds the checks of the multipliers."""

    def complete_config(self, entries: Entries, overrides: Entries, file: Path) -> Entries:
        """Complete a transformer's config, and check the multipliers."""
        entries = super().complete_config(entries, overrides, file)
        check_positive_numbers(entries, *_MULTIPLIERS)
        return entries


MODEL_TYPES = {
    "granite": GraniteFamily(
        block=granite,
        defaults=TransformersDefaults("granite"),
        tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
    )
}
