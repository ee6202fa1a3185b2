"""Mistral 7B, NeMo and Small: Llama without biases, and in the first of them, with a sliding window."""

from ...layers import Block
from .common import WINDOWED_FEATURES, Config, Family, TransformersDefaults, Wrapper, build_block

# Mistral Small 3.1 and Ministral 3 are published inside this. Its `text_config` says which of the two it holds.
MISTRAL3 = Wrapper("mistral3", "mistral", other_modules=("vision_tower", "multi_modal_projector"), ties_embeddings=True)


def mistral(config: Config, layer: int, backend: str) -> Block:
    """Build a block of grouped-query attention and a SwiGLU MLP."""
    return build_block(config, layer, backend)


MODEL_TYPES = {
    "mistral": Family(
        block=mistral,
        defaults=TransformersDefaults("mistral"),
        tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
        features=WINDOWED_FEATURES,
        wrappers=(MISTRAL3,),
    )
}
