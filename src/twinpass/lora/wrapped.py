"""Adapters of multimodal models. PEFT names their weights as in the whole model, and twinpass runs the text model."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from ..models.families import all_wrappers
from ..models.families.common.wrappers import TEXT_PREFIXES
from .layouts import A_SUFFIX, B_SUFFIX
from .targets import LoRATarget

logger = logging.getLogger(__name__)

DECODER_PREFIX = "model."


def find_decoder_prefix(keys: Iterable[str]) -> str:
    """Return how the names of the decoder's modules begin in an adapter that has these keys."""
    prefixes = [stored_prefix for stored_prefix, prefix in TEXT_PREFIXES if prefix == DECODER_PREFIX]
    return next((prefix for key in keys for prefix in prefixes if key.startswith(prefix)), DECODER_PREFIX)


def with_decoder_prefix(name: str, prefix: str) -> str:
    """Return the name that one of our modules has in a model whose decoder's modules begin with `prefix`."""
    return prefix + name.removeprefix(DECODER_PREFIX) if name.startswith(DECODER_PREFIX) else name


def rename_targets(targets: Mapping[str, LoRATarget], prefix: str) -> dict[str, LoRATarget]:
    """Return the targets, in their order, under the names that `with_decoder_prefix` gives them."""
    renamed = [target._replace(name=with_decoder_prefix(name, prefix)) for name, target in targets.items()]
    return {target.name: target for target in renamed}


def without_other_modules(tensors: Mapping[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """Return an adapter's tensors less those for a vision tower or its projector. Raise if those were trained.

    Target names such as `q_proj` match in a vision tower too. Training on text leaves every B there zero.
    """
    prefixes = tuple(prefix for wrapper in all_wrappers().values() for prefix in wrapper.other_prefixes)
    other_keys = [key for key in tensors if key.startswith(prefixes)]
    for key in other_keys:
        if not key.endswith(A_SUFFIX) and tensors[key].any():
            raise ValueError(
                f"the adapter in {folder} adapts {key.removesuffix(B_SUFFIX)}, and twinpass runs the text model alone, "
                "with no vision tower; merge it with PEFT, or train one whose targets are all in the language model"
            )
    if other_keys:
        logger.warning("The adapter in %s has untrained factors for a vision tower, which are left out.", folder)
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(prefixes)}
