"""Reading an adapter, and checking it whole against a model."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from ..models.checkpoint.files import describe_mismatches
from ..models.checkpoint.source import download
from ..ops import Factors
from ..ops.runtime.backend import wide, wide_dtype
from .config import CONFIG, Config
from .layouts import ENDINGS, PREFIX, Entry, expected, from_stacked
from .targets import LoRATarget

WEIGHTS = "adapter_model.safetensors"


def find_folder(name: str | os.PathLike[str]) -> Path:
    """A folder, or a hub id, which is downloaded."""
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"an adapter must be a folder or a hub id, not {type(name).__name__}")
    folder = Path(name).expanduser()
    if folder.is_file():
        raise ValueError(f"{name} is a file; give the adapter's folder, which holds {CONFIG}")
    folder = folder if folder.is_dir() else download(str(name), [CONFIG, WEIGHTS])
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{name} has no {CONFIG}; give an adapter saved by PEFT or twinpass.lora.save")
    if not (folder / WEIGHTS).is_file():
        raise FileNotFoundError(f"{name} has no {WEIGHTS}; pickled weights (.bin) are never read, so convert them")
    return folder.resolve()


def read(folder: Path, sites: Mapping[str, LoRATarget]) -> tuple[Config, dict[str, Factors]]:
    """The factors by site, on the CPU."""
    config = Config.read(folder)
    try:
        tensors = {key.removeprefix(PREFIX): value for key, value in load((folder / WEIGHTS).read_bytes()).items()}
    except SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS} is not a whole safetensors file ({error}); save it again") from None
    stems = {key[: -len(ENDINGS[0])] for key in tensors if key.endswith(ENDINGS)}
    entries = [(entry, *config.rank_and_scale(entry.name)) for entry in expected(sites, config, stems)]
    shapes = {
        entry.stem + ending: shape
        for entry, rank, _ in entries
        for ending, shape in zip(ENDINGS, entry.shapes(rank), strict=True)
    }
    if faults := describe_mismatches({key: tuple(tensor.shape) for key, tensor in tensors.items()}, shapes):
        base = f", and was made for {config.base_model_name_or_path}" if config.base_model_name_or_path else ""
        raise ValueError(f"the adapter in {folder} does not fit this model{base}; {faults}")
    if not tensors:
        raise ValueError(f"the adapter in {folder} holds no tensors")
    for key, tensor in tensors.items():
        if not tensor.is_floating_point() or tensor.itemsize < 2 or not tensor.isfinite().all():
            raise ValueError(f"tensor {key} in {folder} must hold finite floats of 16 bits or more")
    found: defaultdict[str, list[tuple[Entry, Factors]]] = defaultdict(list)
    for entry, _, scale in entries:
        a, b = (tensors[entry.stem + ending] for ending in ENDINGS)
        a, b = from_stacked(a, b, len(entry.site.weight)) if entry.layout == "stacked" else (a, b)
        found[entry.site.name].append((entry, Factors(a, b, scale)))
    return config, {name: _joined(own, folder) for name, own in found.items()}


def _joined(parts: list[tuple[Entry, Factors]], folder: Path) -> Factors:
    """Experts that are stored one by one may differ in rank and scale, and some may have no adapter."""
    entry, first = parts[0]
    if len(parts) > 1 and any(own.layout != "per expert" for own, _ in parts):
        raise ValueError(f"the adapter in {folder} stores {entry.site.name} in two layouts")
    if entry.layout != "per expert":
        return first
    (experts, outputs, inputs), rank = entry.site.weight.shape, max(len(own.a) for _, own in parts)
    scale, dtype = max((float(own.scale) for _, own in parts), key=abs), wide_dtype(first.a.dtype)
    a: Tensor = torch.zeros(experts, rank, inputs, dtype=dtype, device="cpu")
    b = a.new_zeros(experts, outputs, rank)
    for entry, own in parts:
        a[entry.expert, : len(own.a)] = own.a
        b[entry.expert, :, : len(own.a)] = wide(own.b) * (own.scale / scale if scale else 0)
    return Factors(a, b, scale)
