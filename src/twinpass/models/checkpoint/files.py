"""Reading and writing safetensors checkpoints, whole or in shards, as transformers lays out their files."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .slices import Index, WeightSlice
from .source import TOKENIZER_FILES, copy_for_transformers, read_json

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
# A decoder that was saved without its head has names that begin so, with no "model." before them.
_DECODER_PREFIXES = ("embed_tokens.", "embeddings.", "layers.", "norm.")
_MAX_NAMES_SHOWN = 4


class TensorHeader(NamedTuple):
    """Where a tensor is stored, and its shape."""

    file: Path
    key: str
    shape: tuple[int, ...]


class Destination(NamedTuple):
    """Where a stored tensor goes: into the parameter of this name, at this index."""

    parameter: str
    part: Index = ()


def read_headers(folder: Path) -> dict[str, TensorHeader]:
    """Return the header of every tensor in a checkpoint by the tensor's full name, without reading any data."""
    headers: dict[str, TensorHeader] = {}
    for file in _find_shards(folder):
        for key, (shape, dtype) in _read_shapes_and_dtypes(file).items():
            if key.endswith("rotary_emb.inv_freq"):  # old checkpoints store what the config implies
                continue
            name = f"model.{key}" if key.startswith(_DECODER_PREFIXES) else key
            if name in headers:
                raise ValueError(f"tensor {key} is stored twice, in {headers[name].file.name} and {file.name}")
            if dtype not in _FLOAT_DTYPES:
                raise ValueError(f"tensor {key} in {file} is {dtype}; quantised weights are not supported")
            headers[name] = TensorHeader(file, key, shape)
    return headers


def check_shapes(
    stored: Mapping[str, TensorHeader],
    destinations: Mapping[str, Destination],
    parameters: Mapping[str, Tensor],
    folder: Path,
) -> None:
    """Refuse a checkpoint unless it holds exactly one tensor of the right shape for each destination."""
    stored_shapes = {name: header.shape for name, header in stored.items()}
    wanted_shapes = {
        name: tuple(parameters[destination.parameter].detach()[destination.part].shape)
        for name, destination in destinations.items()
    }
    if mismatches := describe_mismatches(stored_shapes, wanted_shapes):
        raise ValueError(f"the weights in {folder} do not match its config; {mismatches}")


def describe_mismatches(stored: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]) -> str:
    """Say how two tables of shapes by name differ. The text is empty if they do not."""
    misshapen = [name for name in wanted if name in stored and stored[name] != wanted[name]]
    mismatches = {
        "missing": [name for name in wanted if name not in stored],
        "unexpected": [name for name in stored if name not in wanted],
        "misshapen": [f"{name} is {list(stored[name])}, not {list(wanted[name])}" for name in misshapen],
    }
    return "; ".join(f"{kind}: {_abbreviate(names)}" for kind, names in mismatches.items() if names)


def read_tensors(
    stored: Mapping[str, TensorHeader],
    destinations: Mapping[str, Destination],
    weights: Mapping[str, Tensor],
    sliced: Mapping[str, tuple[WeightSlice, Sequence[int]]],
) -> None:
    """Fill `weights` one stored tensor at a time, so that the host never holds the model on its way to a GPU.

    `sliced` has the slice and the whole shape of each weight of which this rank holds a part. Only that part is read.
    """
    for file in dict.fromkeys(header.file for header in stored.values()):
        with safe_open(file, "pt") as shard:
            for name, header in stored.items():
                if header.file != file:
                    continue
                parameter, part = destinations[name]
                if parameter not in sliced:
                    weights[parameter][part].copy_(shard.get_tensor(header.key))
                    continue
                weight_slice, whole_shape = sliced[parameter]
                for source_index, target_index in weight_slice.copies(whole_shape, part):
                    weights[parameter][target_index].copy_(shard.get_slice(header.key)[source_index])


def write_checkpoint(
    folder: Path,
    tensors: Mapping[str, Tensor],
    *,
    max_shard_size: int | str,
    write_config: Callable[[Path], None],
    tokenizer_folder: Path | None,
) -> None:
    """Write the tensors and a config, and copy the tokenizer and the generation config from `tokenizer_folder`.

    The files are written aside and then moved, so a failed write spoils no earlier model. `write_config` is given the
    folder to write into. Shards of an earlier model are removed.
    """
    from huggingface_hub import save_torch_state_dict

    if folder.is_file():
        raise ValueError(f"{folder} is a file; give a folder")
    standalone = {name: _with_own_storage(tensor) for name, tensor in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as scratch_name:
        scratch = Path(scratch_name)
        save_torch_state_dict(standalone, scratch, max_shard_size=max_shard_size)
        write_config(scratch)
        if tokenizer_folder is not None:
            copy_for_transformers(tokenizer_folder, ("generation_config.json", *TOKENIZER_FILES), scratch)
        written = {file.replace(folder / file.name) for file in sorted(scratch.iterdir())}
    weight_files = {folder / SINGLE_FILE, folder / INDEX, *folder.glob("model-*-of-*.safetensors")}
    for stale_file in weight_files - written:
        stale_file.unlink(missing_ok=True)


def _with_own_storage(tensor: Tensor) -> Tensor:
    """Copy a view to the host. safetensors refuses views, which the engine's stacked projections are."""
    is_view = tensor.nbytes != tensor.untyped_storage().nbytes()
    return tensor.to("cpu", copy=True) if is_view else tensor


def _find_shards(folder: Path) -> list[Path]:
    """Return the files that hold a checkpoint's tensors. An index may name only files in its own folder."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(
            f"{folder} has no {SINGLE_FILE} or {INDEX}; pickled weights (.bin) are never read, so convert them to "
            "safetensors, name an RWKV .pth file itself, or use load_format='dummy' for random weights"
        )
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{folder / INDEX} has no weight_map from tensor names to file names")
    shard_names = sorted(set(weight_map.values()))
    for name in shard_names:
        if Path(name).name != name or not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / INDEX} names the shard {name}, which is not in that folder")
    return [folder / name for name in shard_names]


def _read_shapes_and_dtypes(file: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Return the shape and safetensors' name of the dtype for each tensor in one file."""
    try:
        with safe_open(file, "pt") as shard:
            unread = {key: shard.get_slice(key) for key in shard.keys()}  # noqa: SIM118 (not a dict)
            return {key: (tuple(tensor.get_shape()), tensor.get_dtype()) for key, tensor in unread.items()}
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file ({error}); download it again") from None


def _abbreviate(names: list[str]) -> str:
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    num_hidden = len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {num_hidden} more" if num_hidden > 0 else shown
