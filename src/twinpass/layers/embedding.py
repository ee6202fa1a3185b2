"""An embedding that scales its rows, as Gemma's does."""

from typing import Any

import torch
from torch import Tensor, nn

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ScaledEmbedding(nn.Embedding):
    """Looks up rows, and multiplies them by `scale`. The other arguments are those of `nn.Embedding`.

    As in transformers, the scale is first rounded to the weight's dtype. In bf16, `sqrt(3072)` thus becomes 55.5.
    """

    def __init__(self, *args: Any, scale: float = 1.0, **options: Any) -> None:
        super().__init__(*args, **options)
        self.scale = scale

    @property
    def scale(self) -> float:
        """The factor on the rows, before it is rounded."""
        return self._scale_by_dtype[torch.float64]

    @scale.setter
    def scale(self, scale: float) -> None:
        self._scale_by_dtype = {dtype: torch.tensor(scale, dtype=dtype, device="cpu").item() for dtype in _DTYPES}

    def forward(self, input: Tensor) -> Tensor:
        """Map the ids `input[...]` to `[..., embedding_dim]`."""
        rows = super().forward(input)
        return rows * self._scale_by_dtype[rows.dtype]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scale={self.scale:g}"
