"""Reading an adapter's files. All of it is checked against the model before any of it is used."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor

from ..models.checkpoint.files import describe_mismatches, explaining_damage
from ..models.checkpoint.names import GENERATION_CONFIG, TOKENIZER_PATTERNS
from ..models.checkpoint.saving import finish_interrupted_save
from ..models.checkpoint.source import download
from ..ops import Factors
from ..ops.runtime.backend import wide, wide_dtype
from .config import CONFIG_NAME, AdapterConfig
from .layouts import A_SUFFIX, B_SUFFIX, KEY_PREFIX, StoredPair, expected_pairs, from_stacked
from .targets import LoRATarget
from .wrapped import find_decoder_prefix, rename_targets, without_other_modules

WEIGHTS_NAME = "adapter_model.safetensors"


def find_folder(name: str | os.PathLike[str]) -> Path:
    """Return the folder that has an adapter's files, given that folder or a hub id, which is downloaded."""
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"an adapter must be a folder or a hub id, not {type(name).__name__}")
    folder = Path(name).expanduser()
    if folder.is_file():
        raise ValueError(f"{name} is a file; give the adapter's folder, which holds {CONFIG_NAME}")
    if folder.is_dir():
        finish_interrupted_save(folder)
    else:
        folder = download(str(name), [CONFIG_NAME, WEIGHTS_NAME, GENERATION_CONFIG, *TOKENIZER_PATTERNS])
    if not (folder / CONFIG_NAME).is_file():
        raise FileNotFoundError(
            f"{name} has no {CONFIG_NAME}; give an adapter saved by PEFT or twinpass.lora.save, or make one from a "
            "run's checkpoint with `twinpass export`"
        )
    if not (folder / WEIGHTS_NAME).is_file():
        raise FileNotFoundError(f"{name} has no {WEIGHTS_NAME}; pickled weights (.bin) are never read, so convert them")
    return folder.resolve()


def read_adapter(folder: Path, targets: Mapping[str, LoRATarget]) -> tuple[AdapterConfig, dict[str, Factors]]:
    """Return an adapter's config, and its factors on the CPU by the names of the targets that they adapt.

    Whatever their layout in the file, the experts' factors come as `[E, r, in]` and `[E, out, r]`. The adapter
    may have been trained on a multimodal model of which ours is the text model.
    """
    config = AdapterConfig.read(folder)
    tensors = without_other_modules(_read_tensors(folder / WEIGHTS_NAME), folder)
    stored_targets = rename_targets(targets, find_decoder_prefix(tensors))
    our_names = dict(zip(stored_targets, targets, strict=True))
    factors = _find_factors(tensors, stored_targets, config, folder)
    return config, {our_names[name]: target_factors for name, target_factors in factors.items()}


def _find_factors(
    tensors: Mapping[str, Tensor], targets: Mapping[str, LoRATarget], config: AdapterConfig, folder: Path
) -> dict[str, Factors]:
    """Check a file's tensors against the targets, which are named as in the file, and return each one's factors."""
    stems = {key.removesuffix(suffix) for key in tensors for suffix in (A_SUFFIX, B_SUFFIX) if key.endswith(suffix)}
    pairs = list(expected_pairs(targets, config, stems))
    _check_tensors(tensors, pairs, config, folder)

    stored_by_target: defaultdict[str, list[tuple[StoredPair, Factors]]] = defaultdict(list)
    for pair in pairs:
        a = tensors[pair.stem + A_SUFFIX]
        b = tensors[pair.stem + B_SUFFIX]
        if pair.layout == "stacked":
            a, b = from_stacked(a, b, experts=pair.target.shape[0])
        _, scale = config.rank_and_scale([pair.config_name])
        stored_by_target[pair.target.name].append((pair, Factors(a, b, scale)))

    factors = {}
    for name, stored in stored_by_target.items():
        if all(pair.layout == "per expert" for pair, _ in stored):
            factors[name] = _stack_experts(targets[name], {pair.expert: values for pair, values in stored})
        elif len(stored) == 1:
            _, factors[name] = stored[0]
        else:
            raise ValueError(f"the adapter in {folder} stores {name} in two layouts")
    return factors


def _read_tensors(file: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, by their keys without PEFT's prefix."""
    with explaining_damage(file):
        tensors = load(file.read_bytes())
    return {key.removeprefix(KEY_PREFIX): tensor for key, tensor in tensors.items()}


def _check_tensors(
    tensors: Mapping[str, Tensor], pairs: Sequence[StoredPair], config: AdapterConfig, folder: Path
) -> None:
    """Raise unless the file's tensors are exactly the expected pairs, with the right shapes and finite values."""
    expected_shapes = {}
    for pair in pairs:
        rank, _ = config.rank_and_scale([pair.config_name])
        a_shape, b_shape = pair.shapes(rank)
        expected_shapes[pair.stem + A_SUFFIX] = a_shape
        expected_shapes[pair.stem + B_SUFFIX] = b_shape
    stored_shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    mismatches = describe_mismatches(stored_shapes, expected_shapes)
    if mismatches:
        base_model = config.base_model_name_or_path
        made_for = f", and was made for {base_model}" if base_model else ""
        raise ValueError(f"the adapter in {folder} does not fit this model{made_for}; {mismatches}")
    if not tensors:
        raise ValueError(f"the adapter in {folder} holds no tensors")
    for key, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.itemsize < 2 or not tensor.isfinite().all():
            raise ValueError(f"tensor {key} in {folder} must hold finite floats of 16 bits or more")


def _stack_experts(target: LoRATarget, factors_by_expert: Mapping[int, Factors]) -> Factors:
    """Join the factors `[r, in]` and `[out, r]` of single experts into `[E, r, in]` and `[E, out, r]`.

    The experts may differ in rank and scale, and some may have no adapter. The result has the largest rank, with zeros
    as padding, and the largest scale. The B of an expert with a smaller scale is shrunk to make up for that.
    """
    experts, out_features, in_features = target.shape
    all_factors = list(factors_by_expert.values())
    max_rank = max(len(factors.a) for factors in all_factors)
    max_scale = max((float(factors.scale) for factors in all_factors), key=abs)
    a = torch.zeros(experts, max_rank, in_features, dtype=wide_dtype(all_factors[0].a.dtype), device="cpu")
    b = a.new_zeros(experts, out_features, max_rank)
    for expert, factors in factors_by_expert.items():
        rank = len(factors.a)
        relative_scale = factors.scale / max_scale if max_scale else 0
        a[expert, :rank] = factors.a
        b[expert, :, :rank] = wide(factors.b) * relative_scale
    return Factors(a, b, max_scale)
