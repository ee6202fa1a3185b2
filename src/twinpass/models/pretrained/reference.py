"""Checking that a model is still the one in its folder, from which TRL loads the reference of whole-model DPO."""

from typing import Any

import torch

from ..causal_lm import CausalLM
from ..load import load_model

# The config's entries that trainers set, and which change no logit.
_TRAINERS_ENTRIES = (
    "_name_or_path",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "output_router_logits",
    "pad_token_id",
    "router_aux_loss_coef",
    "use_cache",
)


def check_same_as_folder(model: CausalLM, trainer_name: str) -> None:
    """Raise unless loading the model's source again gives the same config and weights."""
    source = model.config._name_or_path
    if difference := _find_difference(model, source):
        raise ValueError(
            f"without ref_model, {trainer_name} would load its reference from {source!r}, but {difference}; give it "
            "ref_model=copy.deepcopy(model), or set precompute_ref_log_probs=True"
        )


def _find_difference(model: CausalLM, source: str) -> str | None:
    """Say how the model differs from its source, which is read onto the host for that."""
    if not source:
        return "the model came from no folder"
    try:
        stored = load_model(source, model.dtype, "cpu", "torch")
    except (OSError, ValueError) as error:
        return f"that does not load as it is ({error})"
    entries, stored_entries = _config_entries(model), _config_entries(stored)
    for name in entries | stored_entries:
        if entries.get(name) != stored_entries.get(name):
            return f"the model's config has another {name}"
    stored_weights = stored.state_dict()
    for name, weight in model.state_dict().items():
        if name not in stored_weights or not torch.equal(weight.cpu(), stored_weights[name].to(weight.dtype)):
            return f"the model's {name} has changed, as by a merge or by training"
    return None


def _config_entries(model: CausalLM) -> dict[str, Any]:
    return {name: value for name, value in model.config.to_dict().items() if name not in _TRAINERS_ENTRIES}
