"""Reading and writing safetensors checkpoints, whole or in shards, as transformers lays out their files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .names import AUTOGPTQ_FILES
from .slices import Index, WeightSlice
from .small_files import read_json, refuse_lfs_pointer

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_FLOAT_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_OTHER_DTYPES = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
# A decoder that was saved without its head has names that begin so, with no "model." before them.
_DECODER_PREFIXES = ("embed_tokens.", "embeddings.", "layers.", "norm.")
_MAX_NAMES_SHOWN = 4
_HEADER_START_BYTES = 16  # eight for the length of the header, and the first eight of its JSON


class TensorHeader(NamedTuple):
    """Where a tensor is stored, its shape and its dtype."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> Tensor:
        """Return the tensor, on the host."""
        with safe_open(self.file, "pt") as shard:
            return shard.get_tensor(self.key)


class StoredTensor(NamedTuple):
    """A tensor of any dtype in a checkpoint."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype_name: str  # as safetensors spells it

    def is_float(self) -> bool:
        """Return whether the tensor holds floats of 16 bits or more."""
        return self.dtype_name in _FLOAT_DTYPES

    def without_values(self) -> Tensor:
        """Return a tensor of this shape and dtype on the meta device."""
        dtype = _FLOAT_DTYPES.get(self.dtype_name) or _OTHER_DTYPES.get(self.dtype_name)
        if dtype is None:
            raise ValueError(f"tensor {self.key} is {self.dtype_name}, which is not supported")
        return torch.empty(self.shape, dtype=dtype, device="meta")

    def header(self) -> TensorHeader:
        """Describe the tensor as a weight. Raise unless it holds floats."""
        if not self.is_float():
            raise ValueError(
                f"tensor {self.key} in {self.file} is {self.dtype_name}, like a quantised weight, but the config has "
                "no quantization_config that describes it; if it has one, its quant_method is not that of these tensors"
            )
        return TensorHeader(self.file, self.key, self.shape, _FLOAT_DTYPES[self.dtype_name])


class Destination(NamedTuple):
    """Where a stored tensor goes: into the parameter of this name, at this index."""

    parameter: str
    part: Index = ()
    transposed: bool = False  # whether it is stored with its last two dimensions swapped

    def stored_shape(self, parameters: Mapping[str, Tensor]) -> tuple[int, ...]:
        """Return the shape that the stored tensor must have."""
        part = parameters[self.parameter].detach()[self.part]
        return tuple((part.mT if self.transposed else part).shape)


class StoredNames(NamedTuple):
    """How the names in a family's checkpoints relate to those of its model."""

    prefixes: tuple[tuple[str, str], ...] = ()  # how a stored name may begin, and how the model's then does
    unused: tuple[str, ...] = ()  # how the names begin of tensors that the model does not run

    def in_model(self, key: str) -> str:
        """Return the model's name for a stored tensor."""
        return f"model.{key}" if key.startswith(_DECODER_PREFIXES) else self.without_wrapper(key)

    def without_wrapper(self, key: str) -> str:
        """Return a name in a multimodal model as its text model alone has it."""
        for stored_prefix, prefix in self.prefixes:
            if key.startswith(stored_prefix):
                return prefix + key.removeprefix(stored_prefix)
        return key

    def spellings(self, module: str, like: str | None = None) -> list[str]:
        """Return the names that a config may use for one of the model's modules, with and without a wrapper.

        `like` is the stored name of one of its tensors. The module's name as it is spelt there comes first.
        """
        stored = [] if like is None else [like.removesuffix(self.in_model(like).removeprefix(module))]
        wrapped = [outer + module.removeprefix(inner) for outer, inner in self.prefixes if module.startswith(inner)]
        return list(dict.fromkeys([*stored, module, *wrapped]))

    def is_unused(self, key: str) -> bool:
        """Return whether the model does not run a stored tensor."""
        return self.in_model(key).startswith(self.unused)


PLAIN_NAMES = StoredNames()


def list_tensors(folder: Path) -> list[StoredTensor]:
    """Return every tensor in a checkpoint, without reading any data. Old checkpoints' RoPE frequencies do not count."""
    return [
        StoredTensor(file, key, shape, dtype)
        for file in _find_shards(folder)
        for key, (shape, dtype) in _read_shapes_and_dtypes(file).items()
        if not key.endswith("rotary_emb.inv_freq")  # the config implies them
    ]


def find_used_tensors(folder: Path, names: StoredNames = PLAIN_NAMES) -> dict[str, StoredTensor]:
    """Return every tensor that the model runs, by the model's name for it, without reading any data."""
    used: dict[str, StoredTensor] = {}
    for tensor in list_tensors(folder):
        if names.is_unused(tensor.key):
            continue
        name = names.in_model(tensor.key)
        if name in used:
            raise ValueError(f"tensor {tensor.key} is stored twice, in {used[name].file.name} and {tensor.file.name}")
        used[name] = tensor
    return used


def read_headers(folder: Path, names: StoredNames = PLAIN_NAMES) -> dict[str, TensorHeader]:
    """Return the headers of `find_used_tensors`, which must all be floats."""
    return {name: tensor.header() for name, tensor in find_used_tensors(folder, names).items()}


def read_dtype(folder: Path) -> torch.dtype:
    """Return the dtype of a checkpoint's largest float tensor."""
    tensors = list_tensors(folder)
    if not tensors:
        raise ValueError(f"the weights in {folder} hold no tensors; download or save them again")
    return max(tensors, key=lambda tensor: (tensor.is_float(), math.prod(tensor.shape))).header().dtype


def expect_shapes(stored: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]], folder: Path) -> None:
    """Refuse a checkpoint unless it holds exactly the wanted tensors, in the wanted shapes."""
    if mismatches := describe_mismatches(stored, wanted):
        raise ValueError(f"the weights in {folder} do not match its config; {mismatches}")


def describe_mismatches(stored: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]) -> str:
    """Say how two tables of shapes by name differ. The text is empty if they do not."""
    misshapen = [name for name in wanted if name in stored and stored[name] != wanted[name]]
    mismatches = {
        "missing": [name for name in wanted if name not in stored],
        "unexpected": [name for name in stored if name not in wanted],
        "misshapen": [f"{name} is {list(stored[name])}, not {list(wanted[name])}" for name in misshapen],
    }
    return "; ".join(f"{kind}: {abbreviate(names)}" for kind, names in mismatches.items() if names)


def abbreviate(names: list[str]) -> str:
    """Join the first few names, and count the rest."""
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    num_hidden = len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {num_hidden} more" if num_hidden > 0 else shown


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
                parameter, part, transposed = destinations[name]
                if parameter not in sliced:
                    tensor = shard.get_tensor(header.key)
                    weights[parameter][part].copy_(tensor.mT if transposed else tensor)
                    continue
                source = shard.get_tensor(header.key).mT if transposed else shard.get_slice(header.key)
                weight_slice, whole_shape = sliced[parameter]
                for source_index, target_index in weight_slice.copies(whole_shape, part):
                    weights[parameter][target_index].copy_(source[source_index])


def write_tensors(folder: Path, tensors: Mapping[str, Tensor], max_shard_size: int | str) -> None:
    """Write the tensors into one file, or into shards with an index."""
    from huggingface_hub import save_torch_state_dict

    standalone = {name: _with_own_storage(tensor) for name, tensor in tensors.items()}
    save_torch_state_dict(standalone, folder, max_shard_size=max_shard_size)


@contextmanager
def explaining_damage(file: Path) -> Iterator[None]:
    """Turn safetensors' refusal to read a file into a `ValueError` that names the cause and the remedy."""
    try:
        yield
    except SafetensorError as error:
        refuse_lfs_pointer(file)
        with file.open("rb") as stream:
            start = stream.read(_HEADER_START_BYTES)
        is_zeroed = len(start) == _HEADER_START_BYTES and not (any(start[:8]) and any(start[8:]))
        cause = "its header is zeroed, as after a crash or an unfinished copy" if is_zeroed else error
        raise ValueError(f"{file} is not a whole safetensors file ({cause}); download or save it again") from None


def _with_own_storage(tensor: Tensor) -> Tensor:
    """Copy a view to the host. safetensors refuses views, which the engine's stacked projections are."""
    is_view = tensor.nbytes != tensor.untyped_storage().nbytes()
    return tensor.to("cpu", copy=True) if is_view else tensor


def _find_shards(folder: Path) -> list[Path]:
    """Return the files that hold a checkpoint's tensors. An index may name only files in its own folder."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).is_file():
        if len(autogptq_files := list(folder.glob(AUTOGPTQ_FILES))) == 1:
            return autogptq_files
        if shards := sorted(folder.glob("model*-of-*.safetensors")):
            raise FileNotFoundError(f"{folder} has {shards[0].name} but no {INDEX}; copy or download the folder again")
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
    with explaining_damage(file), safe_open(file, "pt") as shard:
        unread = {key: shard.get_slice(key) for key in shard.keys()}  # noqa: SIM118 (not a dict)
        return {key: (tuple(tensor.get_shape()), tensor.get_dtype()) for key, tensor in unread.items()}
