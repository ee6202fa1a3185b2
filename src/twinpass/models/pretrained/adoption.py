"""Making a model into an instance of transformers' or PEFT's base class, once a trainer has taken it.

`Trainer` saves only a `PreTrainedModel` or a `PeftModel` as a folder that loads, and tells them by `isinstance`.
Importing those classes takes seconds, which nobody else should pay. So a model is loaded as a plain module, and takes
on such a class in place, as it would under FSDP, when it is first asked for one of their attributes.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

# What `Trainer`, TRL, accelerate and PEFT ask of a model before they look at its class, and what their users call.
ADOPTING_NAMES = frozenset(
    {
        "base_model",
        "enable_input_require_grads",
        "generation_config",
        "get_input_embeddings",
        "get_output_embeddings",
        "hf_device_map",
        "is_activation_checkpointing",
        "is_gradient_checkpointing",
        "is_loaded_in_4bit",
        "is_loaded_in_8bit",
        "is_quantized",
        "num_parameters",
        "peft_config",
        "print_trainable_parameters",
        "resize_token_embeddings",
    }
)
NO_GENERATE = (
    "a model from load_model has no generate; sample with twinpass.LLM, and in place of a trainer that samples, "
    "such as TRL's GRPOTrainer, use twinpass.rl.grpo"
)


def whole_model_class() -> type:
    """Import and return the class that a model without an adapter of ours takes on."""
    from .whole import PretrainedCausalLM

    return PretrainedCausalLM


class Adoptable(nn.Module):
    """A module that takes on the class for trainers when it is asked for one of `ADOPTING_NAMES`."""

    unadopted_class: ClassVar[type | None] = None  # in a class for trainers, the one that the model had before

    def __init__(self) -> None:
        super().__init__()
        self._find_trainer_class: Callable[[], type] = whole_model_class

    def set_trainer_class(self, find_class: Callable[[], type]) -> None:
        """Name the function that imports the model's class for trainers. Adding or merging an adapter changes it."""
        self._find_trainer_class = find_class
        if self.unadopted_class is not None:
            self._adopt()

    def _adopt(self) -> None:
        """Change the model's class. That of a user's subclass keeps the subclass's methods."""
        trainer_class: Any = self._find_trainer_class()
        own_class = self.unadopted_class or type(self)
        if own_class is not trainer_class.unadopted_class:
            trainer_class = type(own_class.__name__, (own_class, trainer_class), {"unadopted_class": own_class})
        self.__class__ = trainer_class
        trainer_class.on_adoption(self)

    if not TYPE_CHECKING:  # The type checker keeps `nn.Module`'s signature.

        def __getattr__(self, name):
            if name in ADOPTING_NAMES and self.unadopted_class is None:
                self._adopt()
                return getattr(self, name)
            if name == "generate":
                raise AttributeError(NO_GENERATE)
            return nn.Module.__getattr__(self, name)  # not `super()`: PEFT's would ask the model that it wraps
