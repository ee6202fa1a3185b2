"""Reading and writing safetensors checkpoints in transformers' layout."""

import copy
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..config import MHC_SUFFIX
from ..families import Config
from .expert_layouts import Piece
from .slices import WeightSlice
from .source import TOKENIZER_FILES, copy_for_transformers, read_json

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")


class Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]


def read_headers(folder: Path) -> dict[str, Stored]:
    """Every tensor of a checkpoint by its name in our model, without reading any data."""
    found: dict[str, Stored] = {}
    for file in _shards(folder):
        try:
            with safe_open(file, "pt") as shard:
                slices = {key: shard.get_slice(key) for key in shard.keys()}  # noqa: SIM118 (not a dict)
                headers = {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()}
        except SafetensorError as error:
            raise ValueError(f"{file} is not a whole safetensors file ({error}); download it again") from None
        for key, (shape, dtype) in headers.items():
            if key.endswith("rotary_emb.inv_freq"):  # old Llama files store what the config implies
                continue
            # A decoder saved without its head has no "model." prefix.
            name = f"model.{key}" if key.startswith(("embed_tokens.", "embeddings.", "layers.", "norm.")) else key
            if name in found:
                raise ValueError(f"tensor {key} is stored twice, in {found[name].file.name} and {file.name}")
            if dtype not in _FLOATS:
                raise ValueError(f"tensor {key} in {file} is {dtype}; quantised weights are not supported")
            found[name] = Stored(file, key, shape)
    return found


def check(
    stored: Mapping[str, Stored], places: Mapping[str, Piece], wanted: Mapping[str, Tensor], folder: Path
) -> None:
    shapes = {key: tuple(wanted[name].detach()[part].shape) for key, (name, part) in places.items()}
    if faults := describe_mismatches({key: entry.shape for key, entry in stored.items()}, shapes):
        raise ValueError(f"the weights in {folder} do not match its config; {faults}")


def describe_mismatches(stored: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]) -> str:
    """How two tables of shapes differ. Empty if they do not."""
    misshapen = [name for name in wanted if stored.get(name, wanted[name]) != wanted[name]]
    faults = {
        "missing": [name for name in wanted if name not in stored],
        "unexpected": [name for name in stored if name not in wanted],
        "misshapen": [f"{name} is {list(stored[name])}, not {list(wanted[name])}" for name in misshapen],
    }
    return "; ".join(f"{kind}: {_some(names)}" for kind, names in faults.items() if names)


def read_tensors(
    stored: Mapping[str, Stored], places: Mapping[str, Piece], tensors: Mapping[str, Tensor],
    cuts: Mapping[str, tuple[WeightSlice, Sequence[int]]],
) -> None:  # fmt: skip
    """Fill `tensors` one stored tensor at a time, so that the host never holds the model on its way to a GPU.

    Of a weight in `cuts`, which has its whole shape, only the slice is read.
    """
    for file in dict.fromkeys(entry.file for entry in stored.values()):
        with safe_open(file, "pt") as shard:
            for key, entry in stored.items():
                name, part = places[key]
                if entry.file == file and name in cuts:
                    for source, target in cuts[name][0].routes(cuts[name][1], part):
                        tensors[name][target].copy_(shard.get_slice(entry.key)[source])
                elif entry.file == file:
                    tensors[name][part].copy_(shard.get_tensor(entry.key))


def save(
    state: dict[str, Tensor], config: Config, origin: Path | None, folder: Path, max_shard_size: int | str,
    layout: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> None:  # fmt: skip
    """Files are written beside their places and then moved, so a failed write spoils no earlier model."""
    from huggingface_hub import save_torch_state_dict

    if folder.is_file():
        raise ValueError(f"{folder} is a file; give a folder")
    config = copy.deepcopy(config)
    config.dtype, config.tie_word_embeddings = state[EMBEDDING].dtype, state[HEAD] is state[EMBEDDING]
    if getattr(config, "hc_streams", None):
        config.model_type, config.architectures = config.model_type + MHC_SUFFIX, None
    tensors = layout({name: t.detach() for name, t in state.items() if name != HEAD or not config.tie_word_embeddings})
    # safetensors refuses views, which the engine's stacked projections are.
    tensors = {
        name: t if t.nbytes == t.untyped_storage().nbytes() else t.to("cpu", copy=True) for name, t in tensors.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch:
        save_torch_state_dict(tensors, scratch, max_shard_size=max_shard_size)
        config.save_pretrained(scratch)
        if origin is not None:
            copy_for_transformers(origin, ("generation_config.json", *TOKENIZER_FILES), Path(scratch))
        written = {file.replace(folder / file.name) for file in sorted(Path(scratch).iterdir())}
    for earlier in {folder / SINGLE, folder / INDEX, *folder.glob("model-*-of-*.safetensors")} - written:
        earlier.unlink(missing_ok=True)


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(
            f"{folder} has no {SINGLE} or {INDEX}; pickled weights (.bin) are never read, so convert them to "
            "safetensors, name an RWKV .pth file itself, or use load_format='dummy' for random weights"
        )
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{folder / INDEX} has no weight_map from tensor names to file names")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / INDEX} names the shard {name}, which is not in that folder")
    return [folder / name for name in names]


def _some(names: Collection[str], most: int = 4) -> str:
    return ", ".join(list(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
