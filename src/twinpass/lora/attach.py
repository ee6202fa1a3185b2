"""Adding, loading, saving and merging the adapter of a model in memory."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..layers.linear import lay_end_to_end
from ..layers.lora import LoRAWeights
from ..layers.quantized import quantized_weights
from ..layers.residual import Sublayer
from ..models import CausalLM
from ..models.checkpoint.saving import ADAPTER, save_folder
from ..models.families.common.wrappers import WRAPPED_PREFIX
from ..models.pretrained.class_change import whole_model_class
from ..models.tokenizer.writer import SaveHistory, TextFiles
from ..ops import Factors
from ..ops.runtime.backend import EXACT, wide_dtype
from .base_quantization import BaseQuantization, warn_of_other_quantization
from .config import AdapterConfig, NameSelector, matches
from .reader import find_folder, read_adapter
from .rounding import RoundingMeter
from .targets import GATE_AND_UP, LoRATarget, find_targets
from .wrapped import rename_targets
from .writer import write

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


def add(
    model: Model,
    rank: int = 16,
    alpha: float = 32,
    targets: str | Sequence[str] | None = None,
    rank_pattern: Mapping[str, int] | None = None,
    use_rslora: bool = False,
    *,
    alpha_pattern: Mapping[str, float] | None = None,
    dropout: float = 0.0,
    expert_rank: int | None = None,
) -> Model:
    """Give the model new adapters, which change nothing until they train, and freeze its other parameters.

    `targets` is a list of endings of names, or a regular expression for whole names. By default every projection but
    the routers, a shared expert's gate and the LM head is adapted, and the experts' gate and up together, as
    `gate_up_proj`. `expert_rank` is the rank of the routed experts' adapters, whose scale stays that of `rank`. The
    other arguments have the meanings that PEFT's `LoraConfig` gives them.
    """
    candidates = _find_unadapted_targets(model)
    if isinstance(targets, set | frozenset):
        targets = sorted(targets)
    config = AdapterConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        use_rslora=use_rslora,
        rank_pattern=rank_pattern or {},
        alpha_pattern=alpha_pattern or {},
        target_modules=targets,
    )
    selected = _select(list(candidates.values()), targets)
    for pattern in (*config.rank_pattern, *config.alpha_pattern):
        if not any(config.pattern_matches(pattern, target.aliases) for target in selected):
            raise ValueError(f"the pattern {pattern!r} matches no adapted weight")
    experts_config = config
    if expert_rank is not None:
        experts_config = replace(config, r=expert_rank)
        if not any(target.part for target in selected):
            raise ValueError("the experts are given a rank, and no adapted weight is an expert's; leave that rank out")
    factors = {}
    for target in selected:
        _, scale = config.rank_and_scale(target.aliases)
        target_rank, _ = (experts_config if target.part else config).rank_and_scale(target.aliases)
        factors[target.name] = _initial_factors(target, target_rank, scale)
    _attach(model, candidates, factors, config)
    return model


def load(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Attach a saved adapter, from a folder or a hub id, ready to train, and freeze the model's other parameters.

    The file may hold the experts' factors stacked as PEFT does, one expert at a time, or as qwen3_moe_fused does.
    """
    adapter_folder = load_on_any_base(model, folder)
    warn_of_other_quantization(adapter_folder, model)
    return model


def load_on_any_base(model: nn.Module, folder: str | os.PathLike[str]) -> Path:
    """Do what `load` does, with no warning if the model is quantised otherwise. Return the adapter's folder."""
    targets = _find_unadapted_targets(model)
    adapter_folder = find_folder(folder)
    config, factors = read_adapter(adapter_folder, targets)
    _attach(model, targets, factors, config)
    if isinstance(model, CausalLM):
        model.adapter_folder = adapter_folder
        _warn_of_another_commit(config, model)
    return adapter_folder


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    eos_token_ids: Iterable[int] | None = None,
    text_only: bool = False,
) -> list[Path]:
    """Write the model's adapter as PEFT does, in place of any adapter in the folder. Return the files' paths.

    The adapter carries `tokenizer`, with its chat template, and `eos_token_ids`, at which generation stops. An adapter
    from `lora.load` keeps those that it came with, unless others are given. The adapter of a multimodal checkpoint
    is for transformers' multimodal class, or with `text_only`, for the class of its text model.
    """
    return save_as_trained_on(
        BaseQuantization.of(model), model, folder, tokenizer=tokenizer, eos_token_ids=eos_token_ids, text_only=text_only
    )


def save_as_trained_on(
    base_quantization: BaseQuantization | None,
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    eos_token_ids: Iterable[int] | None = None,
    text_only: bool = False,
) -> list[Path]:
    """Do what `save` does, for a model that may lack the base's weights, and so cannot tell how they were quantised."""
    destination = Path(folder).expanduser()
    targets = find_targets(model)
    remainder = None if text_only else getattr(model, "remainder", None)
    if remainder is not None and remainder.wrapper_entries is not None:
        targets = rename_targets(targets, WRAPPED_PREFIX)
    adapters = _attached_adapters(targets)
    history = getattr(model, "saves", None) or SaveHistory()
    text_files = _choose_text_files(model, tokenizer, eos_token_ids)
    text_files = history.keep_users_tokenizer(text_files, destination)

    def write_files(scratch: Path) -> None:
        write(
            scratch,
            targets,
            adapters,
            base_model=getattr(model, "name_or_path", None),
            revision=getattr(model, "commit", None),
            base_quantization=base_quantization,
        )
        text_files.write(scratch)

    files = save_folder(destination, ADAPTER, write_files)
    history.record(destination)
    return files


def merge(model: Model) -> Model:
    """Add the adapter to the model's weights, and remove it. The weights stay frozen.

    Quantised weights all become floats first, one at a time, since rounding the sums again would undo the training.
    It warns if weights of 16 bits lose much of the update.
    """
    meter = RoundingMeter()
    merge_and_measure(model, meter)
    meter.warn_if_lossy(
        "To keep it all, merge into a model loaded with dtype='float32', or serve the adapter unmerged."
    )
    return model


@torch.no_grad()
def merge_and_measure(model: nn.Module, meter: RoundingMeter, saved_dtype: torch.dtype | None = None) -> None:
    """Do what `merge` does, and have `meter` count what is lost in `saved_dtype`, or else in each weight's own."""
    targets = find_targets(model)
    adapters = _attached_adapters(targets)
    for name, adapter in adapters.items():
        if not (adapter.A.isfinite().all() and adapter.B.isfinite().all()):
            raise ValueError(f"the adapter of {name} is not finite, and would spoil the weights")
    if quantized_weights(model):
        _dequantize(model)
    for name, adapter in adapters.items():
        weight = targets[name].weight
        assert isinstance(weight, Tensor)
        meter.measure(weight, adapter.factors(), saved_dtype or weight.dtype)
        with torch.autocast(weight.device.type, enabled=False):
            weight.add_(adapter.B @ adapter.A, alpha=adapter.scale)
    for name in adapters:
        targets[name].module.lora = None
    if isinstance(model, CausalLM):
        model.set_trainer_class(whole_model_class)


def _dequantize(model: nn.Module) -> None:
    """Make a model's quantised weights floats. Raise before changing any if its GPU has no room for them all."""
    if not isinstance(model, CausalLM):
        raise ValueError(f"a {type(model).__name__} with quantised weights cannot be merged; merge its whole model")
    if model.device.type == "cuda":
        weights = quantized_weights(model).values()
        growth = sum(weight.numel() * weight.dtype.itemsize - weight.nbytes for weight in weights)
        unreserved, _ = torch.cuda.mem_get_info(model.device)
        free = unreserved + torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
        if growth > free:
            raise ValueError(
                f"the merged model holds floats, which take {growth / 2**30:.1f} GiB more, and {model.device} has "
                f"{free / 2**30:.1f} GiB free; save the adapter and call lora.merge_and_save, which runs on the CPU"
            )
    model.dequantize()


def _warn_of_another_commit(config: AdapterConfig, model: CausalLM) -> None:
    """Warn if the adapter was trained on another commit of the model's hub repository."""
    is_same_repository = model.commit is not None and config.base_model_name_or_path == model.name_or_path
    names_a_commit = re.fullmatch("[0-9a-f]{40}", str(config.revision))  # PEFT may have recorded a branch
    if is_same_repository and names_a_commit and config.revision != model.commit:
        logger.warning(
            "The adapter was trained on %s at revision %s, and the model is at %s",
            model.name_or_path,
            config.revision,
            model.commit,
        )


def _choose_text_files(model: nn.Module, tokenizer: Any, eos_token_ids: Iterable[int] | None) -> TextFiles:
    """Return what an adapter carries besides its weights. It repeats no tokenizer of the base model's unasked."""
    adapter_folder = getattr(model, "adapter_folder", None)
    adapter_folders = [] if adapter_folder is None else [adapter_folder]
    # A generation config stands alone, so a new one starts from the base model's settings for sampling.
    base_folder = getattr(model, "folder", None)
    is_given = tokenizer is not None or eos_token_ids is not None
    origins = [base_folder, *adapter_folders] if is_given and base_folder is not None else adapter_folders
    config = getattr(model, "config", None)
    if is_given and config is None:
        raise ValueError(f"a {type(model).__name__} has no vocabulary, so it takes no tokenizer or eos_token_ids")
    text_files = TextFiles.choose(config, origins, tokenizer=tokenizer, eos_token_ids=eos_token_ids)
    return replace(text_files, tokenizer_folders=adapter_folders)


def _select(candidates: Sequence[LoRATarget], selector: NameSelector) -> list[LoRATarget]:
    """Return the weights that the `targets` argument of `add` names. Raise if any part of it names none."""
    if selector is None or selector == "all-linear":
        return [target for target in candidates if not target.weighs_experts and target.part not in GATE_AND_UP]

    def matching(selector: NameSelector) -> list[LoRATarget]:
        return [target for target in candidates if any(matches(selector, alias) for alias in target.aliases)]

    # Each entry of a list is checked alone, so that a typo in one does not go unnoticed.
    is_list_of_endings = selector and not isinstance(selector, str)
    required = [[ending] for ending in selector] if is_list_of_endings else [selector]
    for part in required:
        if not matching(part):
            endings = ", ".join(dict.fromkeys(target.name.rpartition(".")[2] for target in candidates))
            raise ValueError(
                f"targets={part!r} matches no weight that can be adapted; give a list, with names such as {endings}, "
                "or one --lora-target for each (the LM head and the embedding take no adapter)"
            )
    return matching(selector)


def _attached_adapters(targets: Mapping[str, LoRATarget]) -> dict[str, LoRAWeights]:
    """Return the model's adapters by the names of their targets. Raise if it has none."""
    adapters = {name: target.adapter for name, target in targets.items() if target.adapter is not None}
    if not adapters:
        raise ValueError("the model has no adapter; call lora.add or lora.load first")
    return adapters


def _find_unadapted_targets(model: nn.Module) -> dict[str, LoRATarget]:
    """Return the model's targets by name. Raise if any of them has an adapter already."""
    targets = find_targets(model)
    if any(target.adapter is not None for target in targets.values()):
        raise ValueError("the model already has an adapter; call lora.merge first, or load the model again")
    return targets


def _initial_factors(target: LoRATarget, rank: int, scale: float) -> Factors:
    """Return new factors as PEFT makes them: A is random like the weight of a new `nn.Linear`, and B is zero."""
    *experts, out_features, in_features = target.shape
    bound = in_features**-0.5
    a = torch.empty(*experts, rank, in_features, dtype=_adapter_dtype(target), device=target.device)
    a.uniform_(-bound, bound)
    b = a.new_zeros(*experts, out_features, rank)
    return Factors(a, b, scale)


def _adapter_dtype(target: LoRATarget) -> torch.dtype:
    """Return the dtype in which an adapter trains. It is at least fp32, since 16 bits would lose small updates."""
    return wide_dtype(target.dtype)


def _attach(
    model: nn.Module, targets: Mapping[str, LoRATarget], factors: Mapping[str, Factors], config: AdapterConfig
) -> None:
    """Freeze the model, and give each target that `factors` names a trainable adapter with those values."""
    # All adapters are made before the model is touched, so that running out of memory leaves it as it was.
    adapters = {}
    for name, target_factors in factors.items():
        device = targets[name].device
        dtype = _adapter_dtype(targets[name])
        adapters[name] = LoRAWeights(
            a=target_factors.a.to(device, dtype).contiguous(),
            b=target_factors.b.to(device, dtype).contiguous(),
            scale=float(target_factors.scale),
            dropout=config.lora_dropout,
            rslora=config.use_rslora,
        )
    for module in model.modules():
        if isinstance(module, Sublayer) and module.backend in ("triton", EXACT):  # The twins would gain nothing.
            lay_end_to_end(module.input_projections())
    model.requires_grad_(False)
    for name, adapter in adapters.items():
        targets[name].attach(adapter)
    if isinstance(model, CausalLM):
        model.set_trainer_class(_adapted_model_class)


def _adapted_model_class() -> type:
    """Import and return the class that a model with an adapter takes on in a trainer."""
    from .as_peft import PeftCausalLM

    return PeftCausalLM
