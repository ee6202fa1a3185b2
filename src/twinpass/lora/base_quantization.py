"""How the base model of an adapter was quantised, which an adapter learns to make up for.

The record lies in the header of `adapter_model.safetensors`. PEFT would warn of an unknown key in the config.
"""

import logging
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open
from torch import nn

from ..layers.quantized import quantized_weights
from ..models.checkpoint.files import explaining_damage
from ..models.checkpoint.names import QUANTIZATION_CONFIG
from ..models.load import DTYPES
from .reader import WEIGHTS_NAME

logger = logging.getLogger(__name__)

_FORMATS_KEY = "base_weight_formats"
_SCHEME_KEY = "base_quantization"
_DTYPE_KEY = "base_dtype"


class BaseQuantization(NamedTuple):
    """The quantised weights on which an adapter was trained."""

    formats: str  # those that occur, as in "nf4" or "int4+int8"
    scheme: str | None  # the `quantization` with which they were loaded, or None if the checkpoint had them
    dtype: str  # the model's, as in "bfloat16"; a checkpoint of another is rounded to it before it is quantised

    @classmethod
    def of(cls, model: nn.Module) -> "BaseQuantization | None":
        """Describe a model's quantised weights, or return None if it has none."""
        weights = list(quantized_weights(model).values())
        if not weights:
            return None
        is_from_checkpoint = bool(getattr(getattr(model, "config", None), QUANTIZATION_CONFIG, None))
        return cls(
            formats="+".join(sorted({weight.format for weight in weights})),
            scheme=None if is_from_checkpoint else getattr(model, "quantization", None),
            dtype=str(weights[0].dtype).removeprefix("torch."),
        )

    @classmethod
    def read(cls, folder: Path) -> "BaseQuantization | None":
        """Return the record of the adapter in a folder. It has none if its base held floats, or if PEFT saved it."""
        file = folder / WEIGHTS_NAME
        with explaining_damage(file), safe_open(file, "pt") as tensors:
            metadata = tensors.metadata() or {}
        if _FORMATS_KEY not in metadata:
            return None
        if metadata.get(_DTYPE_KEY) not in DTYPES:
            raise ValueError(f"the header of {file} is damaged: its {_DTYPE_KEY} is {metadata.get(_DTYPE_KEY)!r}")
        return cls(metadata[_FORMATS_KEY], metadata.get(_SCHEME_KEY), metadata[_DTYPE_KEY])

    def as_metadata(self) -> dict[str, str]:
        """Return the entries of a safetensors header from which `read` gets this record."""
        entries = {_FORMATS_KEY: self.formats, _SCHEME_KEY: self.scheme, _DTYPE_KEY: self.dtype}
        return {key: value for key, value in entries.items() if value is not None}


def warn_of_other_quantization(folder: Path, model: nn.Module) -> None:
    """Warn if the adapter in a folder was trained on quantised weights, and the model's have another format."""
    trained_on = BaseQuantization.read(folder)
    if trained_on is None:
        return
    present = BaseQuantization.of(model)
    if present is not None and present.formats == trained_on.formats:
        return
    remedy = "use the quantised base that its config names"
    if (scheme := trained_on.scheme) is not None:
        remedy = f"load the float checkpoint with quantization={scheme!r}, or --quantization {scheme}"
    logger.warning(
        "The adapter in %s was trained on %s weights, and this model's are %s, so its outputs will differ. "
        "For those of its training, %s.",
        folder,
        trained_on.formats,
        "floats" if present is None else present.formats,
        remedy,
    )
