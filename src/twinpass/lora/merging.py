"""Making a model's folder from the files of an adapter and its base model."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..layers.quantized import is_transposed, quantized_weights
from ..models import CausalLM
from ..models.checkpoint import pth
from ..models.checkpoint.files import list_tensors, read_dtype
from ..models.checkpoint.names import GENERATION_CONFIG
from ..models.checkpoint.saving import MODEL, check_destination
from ..models.checkpoint.small_files import read_optional_json
from ..models.load import DTYPES, ModelLoader, wide_weight_names
from ..models.quantization.rounding import LOAD_SCHEMES, dtype_to_round_from
from ..models.tokenizer import has_tokenizer, load_tokenizer, stated_eos_token_ids
from .attach import load_on_any_base, merge_and_measure
from .base_quantization import BaseQuantization, warn_of_other_quantization
from .config import AdapterConfig
from .reader import find_folder, read_adapter
from .rounding import RoundingMeter
from .targets import find_targets, join_gate_and_up

logger = logging.getLogger(__name__)


def merge_and_save(
    adapter: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    dtype: str | torch.dtype = "auto",
    overwrite: bool = False,
    text_only: bool = False,
    quantization: str | None = "auto",
    config_overrides: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Add a saved adapter into its base model on the CPU, and save that in `out`. Return the files' paths.

    The base is `model` at `revision`, by default as the adapter's config names them. The adapter's tokenizer, chat
    template and end tokens win over the base's. `dtype="auto"` is that of the base's files. A model that is already in
    `out` is replaced only with `overwrite`, and the base never is. `text_only` leaves out what the base has beside its
    text model. `config_overrides` replace entries of the base's config, as they may have in training.

    The saved model holds floats, and a quantised base is dequantised as it is written. A float base is first rounded to
    the scheme `quantization`, which by default is the one that the adapter was trained with. None or "none" leaves it
    as it is.
    """
    destination = Path(out).expanduser()
    check_destination(destination, MODEL)
    if (destination / "run.json").exists():
        raise ValueError(f"{out} holds a training run, whose next result would replace the model; give another folder")
    if MODEL.is_in(destination) and not overwrite:
        raise ValueError(f"{out} holds a model; give another folder, or pass --overwrite to replace it")
    if has_tokenizer(destination) and not MODEL.is_in(destination):  # `save_pretrained` would keep it
        raise ValueError(
            f"{out} holds a tokenizer, which may not be the one that the adapter was trained with; "
            "move it away or give another folder"
        )
    adapter_folder = find_folder(adapter)
    loader = _find_base(
        AdapterConfig.read(adapter_folder),
        model=model,
        revision=revision,
        dtype=dtype,
        overrides=dict(config_overrides or {}),
    )
    if destination.resolve() == loader.source.folder.resolve():
        raise ValueError(f"{out} is the base model, without which the adapter is of no use; give another folder")
    read_adapter(adapter_folder, find_targets(loader.skeleton()))  # a misfit is refused before the weights come
    end_ids = _end_token_ids(adapter_folder, loader)
    trained_on = BaseQuantization.read(adapter_folder)
    loader = replace(loader, quantization=_choose_scheme(quantization, trained_on, loader))

    base, saved_dtype = _build_base(loader, trained_on, keeps_dtype=dtype == "auto")
    load_on_any_base(base, adapter_folder)
    if quantization == "auto":  # Any other value asks for the base that it gets.
        warn_of_other_quantization(adapter_folder, base)
    meter = RoundingMeter()
    as_floats = None
    if quantized_weights(base):
        as_floats = _merge_on_demand(base, saved_dtype, meter)
    else:
        merge_and_measure(base, meter, saved_dtype)
    _round_weights(base, saved_dtype)
    files = base.save_pretrained(destination, eos_token_ids=end_ids, text_only=text_only, as_floats=as_floats)
    dtype_name = str(saved_dtype).removeprefix("torch.")
    base_name = loader.source.name + ("" if loader.quantization is None else f", rounded to {loader.quantization}")
    logger.info("Merged %s into %s, and saved the model in %s as %s", adapter, base_name, out, dtype_name)
    meter.warn_if_lossy(
        "To keep it all, merge with --dtype float32 and run the model in float32, "
        "or serve the adapter unmerged, with --lora."
    )
    return files


def _build_base(
    loader: ModelLoader, trained_on: BaseQuantization | None, keeps_dtype: bool
) -> tuple[CausalLM, torch.dtype]:
    """Read the base, and return it with the dtype to save: its own if `keeps_dtype`, or else the loader's.

    The model has a dtype that holds both, so that each sum is rounded once.
    """
    base_dtype = _stored_dtype(loader)
    if loader.quantization is not None and trained_on is not None:  # Other floats would get other codes.
        base_dtype = dtype_to_round_from(base_dtype, DTYPES[trained_on.dtype])
    saved_dtype = base_dtype if keeps_dtype else loader.dtype
    sum_dtype = torch.promote_types(base_dtype, saved_dtype)
    if loader.quantization is None or sum_dtype == base_dtype:
        return replace(loader, dtype=sum_dtype).build(), saved_dtype
    return replace(loader, dtype=base_dtype).build().to(sum_dtype), saved_dtype


@torch.no_grad()
def _merge_on_demand(model: CausalLM, dtype: torch.dtype, meter: RoundingMeter) -> Callable[[str], Tensor]:
    """Take the adapter off a quantised model, and add it to those weights that hold floats.

    Return a function that makes, from a quantised weight's name, its merged floats in `dtype`. So the float model
    need never be whole in memory.
    """
    targets = find_targets(model)
    adapters = {name: adapter for name, target in targets.items() if (adapter := target.adapter) is not None}
    factors = join_gate_and_up(targets, {name: adapter.factors() for name, adapter in adapters.items()})
    for name in adapters:
        targets[name].module.lora = None
    for name, (a, b, scale, _) in factors.items():
        weight = targets[name].weight
        if isinstance(weight, Tensor):
            meter.measure(weight, factors[name], dtype)
            weight.add_(b @ a, alpha=float(scale))
    quantized = quantized_weights(model)

    @torch.no_grad()
    def merged_floats(weight_name: str) -> Tensor:
        name = weight_name.removesuffix(".weight")
        floats = quantized[weight_name].dequantize()
        if name in factors:
            a, b, scale, _ = factors[name]
            meter.measure(floats, factors[name], dtype)
            floats.add_(b @ a, alpha=float(scale))
        return _rounded(weight_name, floats.mT if is_transposed(model, weight_name) else floats, dtype)

    return merged_floats


def _choose_scheme(quantization: str | None, trained_on: BaseQuantization | None, loader: ModelLoader) -> str | None:
    """Return the scheme to which the base is rounded as it is read, given the argument of `merge_and_save`."""
    if quantization not in ("auto", "none", None, *LOAD_SCHEMES):
        raise ValueError(f"quantization must be auto, none or one of {', '.join(LOAD_SCHEMES)}, not {quantization!r}")
    if loader.is_checkpoint_quantized:
        if quantization != "auto":
            raise ValueError(
                f"{loader.source.name} is quantised already; leave out --quantization, or name a float base with "
                "--model"
            )
        return None
    if quantization == "auto":
        return None if trained_on is None else trained_on.scheme
    return None if quantization == "none" else quantization


def _find_base(
    config: AdapterConfig,
    *,
    model: str | os.PathLike[str] | None,
    revision: str | None,
    dtype: str | torch.dtype,
    overrides: dict[str, Any],
) -> ModelLoader:
    """Read the config of the base model that the user names, or else the adapter."""
    name = config.base_model_name_or_path if model is None else os.fspath(model)
    if not name:
        raise ValueError("the adapter's config does not name its base model; name it with --model")
    is_recorded_hub_id = name == config.base_model_name_or_path and not Path(name).expanduser().exists()
    if revision is None and is_recorded_hub_id:
        revision = config.revision
    try:
        return ModelLoader.read(
            name, dtype=dtype, device="cpu", backend="torch", overrides=overrides, revision=revision
        )
    except FileNotFoundError as error:
        if model is not None:
            raise
        raise FileNotFoundError(f"the adapter's base model: {error}, or name the base with --model") from error


def _end_token_ids(adapter_folder: Path, loader: ModelLoader) -> list[int] | None:
    """Return the ids at which the merged model stops, or None if the adapter has nothing to say about them.

    transformers' Trainer saves a tokenizer with an adapter, and no generation config. Its end token joins the base's.
    """
    tokenizer = load_tokenizer(adapter_folder, loader.config)
    stated = read_optional_json(adapter_folder / GENERATION_CONFIG).get("eos_token_id")
    if stated is not None:
        return stated if isinstance(stated, list) else [stated]
    if tokenizer is None:
        return None
    base_generation_config = read_optional_json(loader.source.folder / GENERATION_CONFIG)
    return stated_eos_token_ids(base_generation_config, loader.config, tokenizer) or None


def _stored_dtype(loader: ModelLoader) -> torch.dtype:
    """Return the dtype of a model's largest stored tensor. A config may state another, or none.

    In a quantised checkpoint the embedding counts, since bitsandbytes may store its codes in a float dtype.
    """
    source = loader.source
    if loader.is_checkpoint_quantized:
        shape = (loader.config.vocab_size, loader.config.hidden_size)
        tables = (tensor for tensor in list_tensors(source.fetch_weights()) if tuple(tensor.shape) == shape)
        return max((table.header().dtype for table in tables), key=lambda dtype: dtype.itemsize, default=loader.dtype)
    if source.is_pth:
        return max(pth.read(source.config_file).values(), key=torch.numel).dtype
    return read_dtype(source.fetch_weights())


def _round_weights(model: CausalLM, dtype: torch.dtype) -> None:
    """Convert the weights in place, but for those that are always stored wide."""
    stay_wide = wide_weight_names(model)
    for name, weight in model.named_parameters():
        if name not in stay_wide:
            weight.data = _rounded(name, weight.data, dtype)


def _rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a merged weight in the dtype in which it is saved. Raise if that cannot hold it."""
    rounded = weight.to(dtype)
    if not rounded.isfinite().all():
        raise ValueError(f"the merged {name} is not finite in {dtype}; try --dtype bfloat16 or float32")
    return rounded
