"""Qwen2 and Qwen2.5."""

from ...layers import Block
from .common import WINDOWED_FEATURES, Config, Family, TransformersDefaults, build_block


def qwen2(config: Config, layer: int, backend: str) -> Block:
    """Build Llama's block, with biases on the query, key and value projections alone."""
    return build_block(config, layer, backend, qkv_bias=True)


MODEL_TYPES = {
    "qwen2": Family(
        block=qwen2,
        defaults=TransformersDefaults("qwen2"),
        tokenizers=("Qwen2Tokenizer",),
        features=WINDOWED_FEATURES,
    )
}
