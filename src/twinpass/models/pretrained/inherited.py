"""Hiding the methods of transformers' and PEFT's base classes that need those libraries' own layers."""

import inspect
from collections.abc import Collection
from typing import Any

from torch import nn

from .class_change import Unsupported

_USE_TRANSFORMERS = "call save_pretrained, and load that folder with transformers"
_USE_PEFT = "for that, wrap a model that has no adapter with PEFT's get_peft_model"
_REMEDIES = {
    "from_pretrained": "call twinpass.load_model, and for an adapter twinpass.lora.load",
    "delete_adapter": "call twinpass.lora.merge, or load the model again",
    "disable_adapters": "use `with twinpass.lora.disabled(model):`",
    "enable_adapters": "an adapter runs everywhere but inside `with twinpass.lora.disabled(model):`",
    "set_requires_grad": "call requires_grad_ on the parameters",
    "set_attn_implementation": "give backend to load_model",
    "set_experts_implementation": "give backend to load_model",
    "set_use_kernels": "its layers are already fused",
    "get_decoder": "use base_model",
    "set_input_embeddings": "assign to model.embed_tokens, or call resize_token_embeddings",
    "set_output_embeddings": "assign to lm_head",
    "init_weights": "give load_format='dummy' to load_model",
}


def hide_inherited(model_class: type, working: Collection[str]) -> None:
    """Make each public method and property that the class has from another library unsupported, unless it is `working`.

    One that a later version of the library adds is hidden too, since nothing says that it works on our layers.
    """
    for name in dir(model_class):
        owner = next(base for base in model_class.__mro__ if name in vars(base))
        package = owner.__module__.partition(".")[0]
        if package not in ("transformers", "peft") or name.startswith("_") or name in working:
            continue
        if hasattr(nn.Module, name):  # such as `to` and `train`, which stay as they were before the class changed
            setattr(model_class, name, getattr(nn.Module, name))
        elif _is_method_or_property(vars(owner)[name]):
            is_about_adapters = package == "peft" or "adapter" in name
            remedy = _REMEDIES.get(name, _USE_PEFT if is_about_adapters else _USE_TRANSFORMERS)
            setattr(model_class, name, Unsupported(name, remedy))


def _is_method_or_property(attribute: Any) -> bool:
    return inspect.isfunction(attribute) or isinstance(attribute, property | classmethod | staticmethod)
