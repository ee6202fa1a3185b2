"""Llama 2 to 3.x, and the models that share its architecture, such as SmolLM2."""

from ...layers import MLP, Block
from .common import LLAMA_FEATURES, Config, Family, TransformersDefaults, build_block


def llama(config: Config, layer: int, backend: str) -> Block:
    """Build a block of grouped-query attention and a SwiGLU MLP, either of which may have biases."""
    mlp = MLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias, backend=backend)
    return build_block(config, layer, backend, mlp, qkv_bias=config.attention_bias, o_bias=config.attention_bias)


MODEL_TYPES = {
    "llama": Family(
        block=llama,
        defaults=TransformersDefaults("llama"),
        tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
        features=LLAMA_FEATURES,
    )
}
