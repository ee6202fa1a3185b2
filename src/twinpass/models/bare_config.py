"""A transformers config for any family. Its own classes for each import torch's compiler, which doubles start-up."""

from typing import Any

from transformers import PreTrainedConfig


class BareConfig(PreTrainedConfig):
    # The base class reads these while it brings the spellings of RoPE to one. All other entries become attributes.
    rope_parameters: dict[str, Any] | None = None
    max_position_embeddings: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": self.model_type}
