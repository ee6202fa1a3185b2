"""The dense Qwen3 models."""

from torch import nn

from ...layers import Block
from .common import WINDOWED_FEATURES, Config, Family, TransformersDefaults, build_block


def qwen3(config: Config, layer: int, backend: str, mlp: nn.Module | None = None) -> Block:
    """Build Llama's block, with an RMS norm of each query and key head. `mlp` replaces the dense MLP."""
    bias = config.attention_bias
    return build_block(config, layer, backend, mlp, qkv_bias=bias, o_bias=bias, qk_norm_eps=config.rms_norm_eps)


MODEL_TYPES = {
    "qwen3": Family(
        block=qwen3,
        defaults=TransformersDefaults("qwen3"),
        tokenizers=("Qwen2Tokenizer",),
        features=WINDOWED_FEATURES,
    )
}
