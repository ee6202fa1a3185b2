"""The class that a model with an adapter of ours has in a trainer, which then treats it as it treats PEFT's.

`Trainer` saves and restores the adapter alone, and TRL's `DPOTrainer` takes its reference from the same weights. The
layers stay ours, with their fused paths. Importing this module imports PEFT.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch
from peft import LoraConfig, PeftModel

from ..layers.lora import LoRAWeights
from ..models.pretrained.calling_trainer import CallingTrainer
from ..models.pretrained.class_change import Unsupported
from ..models.pretrained.conventions import TransformersConventions
from ..models.pretrained.inherited import hide_inherited
from .attach import merge, save
from .restoring import restore
from .switching import AdapterCopy, disabled, frozen_copy, swapped
from .targets import find_targets
from .writer import describe

TRAINED = "default"  # PEFT's name for a model's first adapter
REFERENCE = "ref"  # TRL's name for a frozen copy of the adapter with which training began
# Options of PEFT's `save_pretrained` that have nothing to decide: ours is one safetensors file, with no embedding.
_IDLE_SAVING_OPTIONS = ("max_shard_size", "safe_serialization", "save_embedding_layers")


def _refuse_second_adapter(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("the model already has an adapter; call lora.merge first, or load the model again")


class FixedConfigs(dict[str, LoraConfig]):
    """The configs by their adapters' names. Taking no more, it stops `get_peft_model` before a layer changes."""

    update = _refuse_second_adapter


class PeftCausalLM(TransformersConventions, PeftModel):  # type: ignore[misc]
    """A `CausalLM` with an adapter of ours that is also a `PeftModel`, as far as trainers use one."""

    def after_class_change(self) -> None:
        """Set what `__init__` would."""
        super().after_class_change()
        self.active_adapter = TRAINED
        self._reference: AdapterCopy | None = None
        self._switches = ExitStack()
        self._lora_config: LoraConfig | None = None

    def set_trainer_class(self, find_class: Callable[[], type]) -> None:
        """Let go of the adapter, which has been merged, and take on the new class."""
        del self.active_adapter, self._reference
        super().set_trainer_class(find_class)

    @property
    def peft_config(self) -> Mapping[str, LoraConfig]:  # type: ignore[override]
        """The adapter's config, under its name and under that of its frozen copy, if it has one."""
        if self._lora_config is None:
            if not self._adapters():  # inside `lora.disabled`
                return FixedConfigs()
            with torch.no_grad():
                config = describe(find_targets(self), base_model=self.name_or_path)
            self._lora_config = LoraConfig(task_type="CAUSAL_LM", **asdict(config))
        names = [TRAINED] if self._reference is None else [TRAINED, REFERENCE]
        return FixedConfigs(dict.fromkeys(names, self._lora_config))

    @property
    def active_peft_config(self) -> LoraConfig | None:
        """The config of the adapter that runs."""
        return self.peft_config.get(self.active_adapter)

    @property
    def active_adapters(self) -> list[str]:
        """The name of the adapter that runs."""
        return [self.active_adapter]

    def get_base_model(self) -> "PeftCausalLM":
        """Return the model itself, whose layers hold the adapter."""
        return self

    def disable_adapter(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Return a context in which the model runs as its base does."""
        return disabled(self)

    def set_adapter(self, adapter_name: str, inference_mode: bool = False) -> None:
        """Run the adapter that trains, or its frozen copy."""
        if adapter_name not in self.peft_config:
            raise ValueError(f"the model has no adapter {adapter_name!r}, only {', '.join(self.peft_config)}")
        self._switches.close()
        if self._reference is not None and adapter_name == REFERENCE:
            on_device = {name: copy.to(self.device) for name, copy in self._reference.items()}
            self._switches.enter_context(swapped(self, on_device))
        self.active_adapter = adapter_name

    def load_adapter(self, model_id: Any, adapter_name: str = TRAINED, is_trainable: bool = False) -> None:  # type: ignore[override]
        """Put the values of a saved adapter into the model's own, as `Trainer` does to resume."""
        if adapter_name != TRAINED:
            raise ValueError(f"a model has one adapter of twinpass's, named {TRAINED!r}, and none {adapter_name!r}")
        restore(self, model_id)

    def save_pretrained(  # type: ignore[override]
        self,
        folder: str | os.PathLike[str],
        *,
        state_dict: Any = None,
        is_main_process: bool = True,
        selected_adapters: Sequence[str] = (TRAINED,),
        **options: Any,
    ) -> list[Path]:
        """Once a trainer has taken the model, write the adapter as `lora.save` does, and as PEFT would.

        Before that, this is `CausalLM`'s method, which writes whole models alone.
        """
        if not self._check_if_taken():
            options.pop("safe_serialization", None)
            return super().save_pretrained(folder, state_dict=state_dict, **options) if is_main_process else []
        for name in _IDLE_SAVING_OPTIONS:
            options.pop(name, None)
        if list(selected_adapters) != [TRAINED]:
            raise ValueError(f"only the adapter {TRAINED!r} can be saved, not {list(selected_adapters)}")
        if state_dict is not None:
            raise ValueError("an adapter is saved from the model's own weights; to shard them, use twinpass.train")
        self._check_only_the_adapter_trains()
        if not is_main_process:
            return []
        files = save(self, folder, **options)
        has_end_tokens = options.get("eos_token_ids") is not None
        return self._finish_saving(Path(folder).expanduser(), files, has_end_tokens)

    def merge_and_unload(self) -> "PeftCausalLM":
        """Call `lora.merge`, which has this name in PEFT."""
        return merge(self)

    add_adapter = _refuse_second_adapter
    # A `PeftModel` may get these from the model inside it, so they are not all inherited.
    merge_adapter = Unsupported("merge_adapter", "call merge_and_unload or twinpass.lora.merge, which cannot be undone")
    unmerge_adapter = Unsupported("unmerge_adapter", "a merge cannot be undone, so load the model again")
    unload = Unsupported("unload", "use `with twinpass.lora.disabled(model):`, or load the model again")

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, since the new rows would neither train nor be saved."""
        raise ValueError(
            "an adapter of twinpass's holds no embedding; resize a whole model, or use PEFT's modules_to_save"
        )

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        """Return how many weights train, and how many there are, quantised ones too."""
        return self.num_parameters(only_trainable=True), self.num_parameters()

    def _prepare_for_trainer(self, calling: CallingTrainer) -> None:
        """Refuse a run that could not be saved, and fix the reference of a trainer that needs one.

        TRL copies an adapter that is already trained only if it has PEFT's names, so the copy is made here.
        """
        self._check_only_the_adapter_trains()
        if calling.makes_reference:
            is_trained = any(adapter.B.any() for adapter in self._adapters())
            self._reference = {name: copy.cpu() for name, copy in frozen_copy(self).items()} if is_trained else None

    def _adapters(self) -> list[LoRAWeights]:
        """Return the adapter of each weight that has one."""
        return [module for module in self.modules() if isinstance(module, LoRAWeights)]

    def _check_only_the_adapter_trains(self) -> None:
        """Raise if a weight trains that a saved adapter would not hold."""
        factors = {factor for adapter in self._adapters() for factor in adapter.parameters()}
        for name, weight in self.named_parameters():
            if weight.requires_grad and weight not in factors:
                raise ValueError(
                    f"{name} trains beside the adapter, and would not be saved with it; freeze it, or in place of "
                    "lora.add use PEFT's get_peft_model with modules_to_save"
                )


hide_inherited(
    PeftCausalLM,
    working=("create_or_update_model_card", "print_trainable_parameters", "push_to_hub"),
)
