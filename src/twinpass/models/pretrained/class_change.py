"""Giving a model transformers' or PEFT's base class when something first needs it.

`Trainer` saves only a `PreTrainedModel` or a `PeftModel` as a folder that loads, and tells them by `isinstance`.
Importing those classes takes seconds, which nobody else should pay. So a model is loaded as a plain module, and its
class changes in place to a subclass, as it would under FSDP, when it is first asked for one of their attributes.

Any program may ask, if only with `hasattr`. So the subclass adds to what the model does, and changes none of it until
a trainer is made for the model.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from torch import nn

from .calling_trainer import find_calling_trainer

# What `Trainer`, TRL, accelerate and PEFT ask of a model before they look at its class, and what their users call.
TRANSFORMERS_NAMES = frozenset(
    {
        "accepts_loss_kwargs",
        "base_model",
        "enable_input_require_grads",
        "generation_config",
        "get_input_embeddings",
        "get_memory_footprint",
        "get_nb_trainable_parameters",
        "get_output_embeddings",
        "hf_device_map",
        "is_activation_checkpointing",
        "is_gradient_checkpointing",
        "is_loaded_in_4bit",
        "is_loaded_in_8bit",
        "is_quantized",
        "merge_and_unload",
        "num_parameters",
        "peft_config",
        "print_trainable_parameters",
        "push_to_hub",
        "resize_token_embeddings",
    }
)


class Unsupported:
    """Stands in a class for an attribute that its instances lack. Reading that raises, and says what to do instead."""

    def __init__(self, name: str, remedy: str) -> None:
        self.message = f"a model from load_model has no {name}; {remedy}"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self.refuse()

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise the error that `hasattr` takes for a no."""
        raise AttributeError(self.message)


GENERATE = Unsupported(
    "generate",
    "sample with twinpass.LLM, and in place of a trainer that samples, such as TRL's GRPOTrainer, use twinpass.rl.grpo",
)


def whole_model_class() -> type:
    """Import and return the subclass for a model without an adapter of ours."""
    from .whole import PretrainedCausalLM

    return PretrainedCausalLM


class ClassChangingModule(nn.Module):
    """A module that changes to the subclass for trainers when it is asked for one of `TRANSFORMERS_NAMES`."""

    plain_class: ClassVar[type | None] = None  # in a subclass for trainers, the class that the model had before
    generate = GENERATE
    _find_trainer_class: Callable[[], type] = staticmethod(whole_model_class)

    def set_trainer_class(self, find_class: Callable[[], type]) -> None:
        """Name the function that imports the model's class for trainers. Adding or merging an adapter changes it."""
        self._find_trainer_class = find_class
        if self.plain_class is not None:
            self.__class__ = self.plain_class
            self._change_class()

    def _change_class(self) -> bool:
        """Change to the subclass for trainers, and return whether the package that it needs is installed."""
        try:
            trainer_class: Any = self._find_trainer_class()
        except ImportError:
            if find_calling_trainer(self) is not None:
                raise
            return False
        self.__class__ = combine_classes(type(self), trainer_class)
        trainer_class.after_class_change(self)
        return True

    if not TYPE_CHECKING:  # The type checker keeps `nn.Module`'s signature.

        def __getattr__(self, name):
            if name in TRANSFORMERS_NAMES and self.plain_class is None and self._change_class():
                return getattr(self, name)
            try:
                return nn.Module.__getattr__(self, name)  # not `super()`: PEFT's would ask the model that it wraps
            except AttributeError:
                if isinstance(unsupported := getattr(type(self), name, None), Unsupported):
                    raise AttributeError(unsupported.message) from None
                raise


def combine_classes(plain_class: type, trainer_class: Any) -> type:
    """Return the class for trainers, or if the plain class is a user's subclass, one that keeps its methods."""
    if plain_class is trainer_class.plain_class:
        return trainer_class
    return type(plain_class.__name__, (plain_class, trainer_class), {"plain_class": plain_class})
