"""Gemma 3's text model: Gemma 2 with a QK norm in place of the cap on the scores, and with two bases of RoPE."""

from pathlib import Path

from ...layers import Block
from .common import Config, TransformersDefaults, Wrapper, check_positive_integers
from .common.defaults import Entries
from .gemma2 import GEMMA_FEATURES, GemmaFamily, gemma2


def gemma3(config: Config, layer: int, backend: str) -> Block:
    """Build Gemma 2's block, with a zero-centred norm of each query and key head."""
    return gemma2(config, layer, backend, qk_norm_eps=config.rms_norm_eps, qk_norm_zero_centered=True)


class Gemma3Family(GemmaFamily):
    """Refuses a cap on the scores."""

    def complete_config(self, entries: Entries, overrides: Entries, file: Path) -> Entries:
        """Complete Gemma's config, and check the entry from which older configs' `layer_types` follow."""
        entries = super().complete_config(entries, overrides, file)
        if entries["attn_logit_softcapping"] is not None:
            raise ValueError(
                "attn_logit_softcapping is not supported in Gemma 3; to ignore it, as transformers does, override it "
                "with None"
            )
        if not entries.get("layer_types") and "sliding_window_pattern" in entries:
            check_positive_integers(entries, "sliding_window_pattern")
        return entries


MODEL_TYPES = {
    "gemma3_text": Gemma3Family(
        block=gemma3,
        defaults=TransformersDefaults("gemma3_text"),
        tokenizers=("GemmaTokenizer",),
        features=GEMMA_FEATURES.plus("rope_by_layer_type"),
        zero_centered_final_norm=True,
        wrappers=(
            Wrapper(
                "gemma3", "gemma3_text", other_modules=("vision_tower", "multi_modal_projector"), ties_embeddings=True
            ),
        ),
    )
}
