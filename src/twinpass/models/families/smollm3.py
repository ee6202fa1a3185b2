"""SmolLM3: Llama in which some layers, by default every fourth, have no RoPE."""

from pathlib import Path

from ...layers import MLP, Block
from .common import WINDOWED_FEATURES, Config, Family, TransformersDefaults, build_block, check_positive_integers
from .common.defaults import Entries


def smollm3(config: Config, layer: int, backend: str) -> Block:
    """Build Llama's block. Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE."""
    mlp = MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias, backend=backend)
    bias = config.attention_bias
    use_rope = bool(config.no_rope_layers[layer])
    return build_block(config, layer, backend, mlp, qkv_bias=bias, o_bias=bias, use_rope=use_rope)


class SmolLM3Family(Family):
    """Adds the checks of which layers have RoPE."""

    def complete_config(self, entries: Entries, overrides: Entries, file: Path) -> Entries:
        """Complete a transformer's config, and check `no_rope_layers` or the interval from which it follows."""
        entries = super().complete_config(entries, overrides, file)
        has_rope = entries["no_rope_layers"]
        num_layers = entries["num_hidden_layers"]
        if has_rope is None:
            check_positive_integers(entries, "no_rope_layer_interval")
        elif len(has_rope) < num_layers or any(flag not in (0, 1) for flag in has_rope):
            raise ValueError(f"no_rope_layers must have a 0 or a 1 for each of the {num_layers} layers, not {has_rope}")
        return entries


MODEL_TYPES = {
    "smollm3": SmolLM3Family(
        block=smollm3,
        defaults=TransformersDefaults("smollm3"),
        tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
        features=WINDOWED_FEATURES,
    )
}
