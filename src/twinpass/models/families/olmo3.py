"""OLMo 3: OLMo 2 with a sliding window in three layers of four. Only the other layers have RoPE's scaling."""

from .common import WINDOWED_FEATURES, TransformersDefaults
from .olmo2 import OlmoFamily, olmo2

MODEL_TYPES = {
    "olmo3": OlmoFamily(
        block=olmo2,
        defaults=TransformersDefaults("olmo3"),
        tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
        features=WINDOWED_FEATURES.plus("rope_by_layer_type"),
    )
}
