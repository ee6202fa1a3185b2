"""OLMo 2: Llama with its norms after the sublayers, and with a norm across all heads of the queries and of the keys."""

from ...layers import MLP, Block
from .common import Config, Family, TransformersDefaults, build_attention


def olmo2(config: Config, layer: int, backend: str) -> Block:
    """Build a block whose sublayers read the residual stream as it is, and whose outputs are normalised."""
    bias = config.attention_bias
    eps = config.rms_norm_eps
    attention = build_attention(
        config, layer, backend, qkv_bias=bias, o_bias=bias, qk_norm_eps=eps, qk_norm_across_heads=True
    )
    mlp = MLP(config.hidden_size, config.intermediate_size, backend=backend)
    return Block(attention, mlp, config.hidden_size, eps, norm_placement="after", backend=backend)


class OlmoFamily(Family):
    """Refuses the clipping of the first OLMo, whose entry some configs of its successors still have."""

    def check_config(self, config: Config) -> None:
        """Check a transformer's config, and that it clips nothing."""
        super().check_config(config)
        if getattr(config, "clip_qkv", None) is not None:
            raise ValueError("clip_qkv is not supported; to ignore it, as transformers does, override it with None")


MODEL_TYPES = {
    "olmo2": OlmoFamily(
        block=olmo2,
        defaults=TransformersDefaults("olmo2"),
        tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
    )
}
