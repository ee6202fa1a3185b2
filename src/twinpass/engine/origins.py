"""What `LLM` takes from the origin of its model, which is a loader of files or a program's own model object."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ..checks import integer
from ..models import CausalLM
from ..models.load import DTYPES, ModelLoader, find_device
from ..models.tokenizer import eos_token_ids, load_tokenizer, named_tokenizer, stated_eos_token_ids
from .lora.adapters import read_adapter_tokenizer


def check_model_object(model: nn.Module, loading_options: Mapping[str, Any], *, is_divided: bool) -> None:
    """Raise unless an engine can be made around the model, and the arguments of `ModelLoader.read` agree with it."""
    if not isinstance(model, CausalLM) and hasattr(model, "peft_config"):
        raise ValueError(
            f"an LLM cannot run PEFT's layers, which a {type(model).__name__} has; save its adapter, make the LLM from "
            "the base model's folder, and pass the adapter's folder as lora="
        )
    if not isinstance(model, CausalLM):
        raise ValueError(
            f"model must be a folder, a hub id or a model from load_model, not a {type(model).__name__}; of a "
            "wrapper such as DistributedDataParallel, give the model inside"
        )
    if is_divided:
        raise ValueError("a model object goes with neither enable_cpu_offload nor tensor_parallel_size")
    dtype, device = loading_options["dtype"], loading_options["device"]
    agrees = {
        "dtype": dtype == "auto" or DTYPES.get(dtype, dtype) == model.dtype,
        "device": device == "auto" or find_device(device) == model.device,
        "backend": loading_options["backend"] in ("auto", model.backend),
        "exact": loading_options["exact"] in (False, model.exact),
        "load_format": loading_options["load_format"] == "auto",
        "config_overrides": not loading_options["overrides"],
        "revision": loading_options["revision"] is None,
        "quantization": loading_options["quantization"] in (None, model.quantization),
    }
    for argument, is_in_agreement in agrees.items():
        if not is_in_agreement:
            raise ValueError(f"a model object is served as it is, so give {argument} to load_model, and not to LLM")


def find_tokenizer(origin: ModelLoader | CausalLM, given: Any) -> Any:
    """Return the tokenizer that is given or named, or else that of the model or its adapter, which may be None."""
    if isinstance(given, str | os.PathLike):
        return named_tokenizer(origin.source.pin(given) if isinstance(origin, ModelLoader) else given, origin.config)
    if given is not None:
        if not hasattr(given, "backend_tokenizer"):
            raise ValueError(f"tokenizer must be a folder, a hub id or a fast tokenizer, not a {type(given).__name__}")
        return given
    model_folder, adapter_folder = _folders(origin)
    tokenizer = None if model_folder is None else load_tokenizer(model_folder, origin.config)
    carried = None if adapter_folder is None else read_adapter_tokenizer(adapter_folder, origin.config, tokenizer)
    return tokenizer if carried is None else carried


def find_end_tokens(origin: ModelLoader | CausalLM, tokenizer: Any, given: Iterable[int] | None) -> set[int]:
    """Return the `given` end-of-text ids, or else those of the config, the tokenizer and the origin's folders."""
    if given is not None:
        if not isinstance(given, Iterable):
            raise ValueError(f"eos_token_ids must be a list of token ids, not {given!r}")
        return {integer("each of eos_token_ids", token_id, 0) for token_id in given}
    folders = [folder for folder in _folders(origin) if folder is not None]
    if not folders:
        return set(stated_eos_token_ids({}, origin.config, tokenizer))
    return {token_id for folder in folders for token_id in eos_token_ids(folder, origin.config, tokenizer)}


def _folders(origin: ModelLoader | CausalLM) -> tuple[Path | None, Path | None]:
    """Return the folders from which the model and its adapter came."""
    if isinstance(origin, ModelLoader):
        return origin.source.folder, None
    return origin.folder, origin.adapter_folder
