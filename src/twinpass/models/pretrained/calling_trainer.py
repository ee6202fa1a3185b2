"""Finding the `Trainer` that is calling a model.

A trainer never tells a model that it has taken it. It only reads attributes, as any program may, so the call stack
alone tells the two apart.
"""

import inspect
import sys
from typing import Any, NamedTuple

from torch import nn


class CallingTrainer(NamedTuple):
    """A trainer of the model, one of whose methods is running."""

    trainer: Any
    makes_reference: bool  # it is one of TRL's that compares with a reference, and is being made without `ref_model`


def find_calling_trainer(model: nn.Module) -> CallingTrainer | None:
    """Return the trainer of this model, or of a wrapper around it, from which the current call comes."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer_class is None:
        return None
    found = None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            variables = frame.f_locals
            caller = variables.get("self")
            if issubclass(type(caller), trainer_class) and _trains(caller, model):
                is_trl_constructor = frame.f_code.co_name == "__init__" and _package(frame.f_globals) == "trl"
                if is_trl_constructor and "ref_model" in variables:
                    return CallingTrainer(caller, makes_reference=variables["ref_model"] is None)
                found = CallingTrainer(caller, makes_reference=False)
        frame = frame.f_back
    return found


def _trains(trainer: Any, model: nn.Module) -> bool:
    trained = getattr(trainer, "model", None)
    return isinstance(trained, nn.Module) and any(module is model for module in trained.modules())


def _package(module_variables: dict[str, Any]) -> str:
    return module_variables.get("__name__", "").partition(".")[0]
