"""Ministral 3: Mistral with YaRN, and with queries that grow with the logarithm of their position."""

from torch import nn

from ...layers.rotary import QueryScalingRotaryEmbedding
from .common import (
    WINDOWED_FEATURES,
    Config,
    Family,
    TransformersDefaults,
    check_positive_integers,
    refuse_windows_by_layer,
)
from .common.checks import check_non_negative_numbers
from .common.rope import explaining_missing_rope_entries, rope_frequencies
from .mistral import MISTRAL3, mistral

# These entries of `rope_parameters` multiply the queries at position p by `1 + beta * log(1 + p // interval)`.
BETA = "llama_4_scaling_beta"
INTERVAL = "original_max_position_embeddings"


class Ministral3Family(Family):
    """Adds the scaling of the queries."""

    def check_config(self, config: Config) -> None:
        """Check a transformer's config, and the two entries that scale the queries."""
        super().check_config(config)
        refuse_windows_by_layer(config)
        with explaining_missing_rope_entries():
            check_non_negative_numbers(config.rope_parameters, BETA)
            check_positive_integers(config.rope_parameters, INTERVAL)

    def build_rotary_embedding(self, config: Config) -> nn.Module:
        """Build the RoPE, which also gives each position's factor on the queries."""
        table = config.rope_parameters
        return QueryScalingRotaryEmbedding(*rope_frequencies(config), beta=table[BETA], interval=table[INTERVAL])


MODEL_TYPES = {
    "ministral3": Ministral3Family(
        block=mistral,
        defaults=TransformersDefaults("ministral3"),
        tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
        features=WINDOWED_FEATURES,
        wrappers=(MISTRAL3,),
    )
}
