"""Phi-3, Phi-3.5 and Phi-4: Mistral with fused projections, and in some of them, with partial RoPE and LongRoPE."""

from dataclasses import replace

from ...layers import Block
from ...layers.attention import FusedQKVAttention
from ...layers.mlp import FusedGateUpMLP
from .common import WINDOWED_FEATURES, Config, Family, TransformersDefaults, build_block, refuse_windows_by_layer


def phi3(config: Config, layer: int, backend: str) -> Block:
    """Build Llama's block, with one projection for q, k and v, and one for the MLP's gate and up."""
    mlp = FusedGateUpMLP(config.hidden_size, config.intermediate_size, backend=backend)
    return build_block(config, layer, backend, mlp, kind=FusedQKVAttention)


class Phi3Family(Family):
    """Refuses dropout on the residual branches, and drops a window that no sequence can fill."""

    def check_config(self, config: Config) -> None:
        """Check a transformer's config, and its dropout. transformers does not read `embd_pdrop`."""
        super().check_config(config)
        refuse_windows_by_layer(config)
        if config.resid_pdrop:
            raise ValueError("resid_pdrop is not supported; it changes only training, so override it with 0")

    def window(self, config: Config, layer: int) -> int | None:
        """Return the layer's window. Phi-3.5 and Phi-4-mini say that they have none with one of twice the context."""
        window = super().window(config, layer)
        return None if window is None or window > config.max_position_embeddings else window


MODEL_TYPES = {
    "phi3": Phi3Family(
        block=phi3,
        defaults=TransformersDefaults("phi3"),
        tokenizers=(),
        features=replace(WINDOWED_FEATURES.plus("partial_rotary_factor"), rope_types=("default", "longrope")),
    )
}
