"""Writing tensors as they are made, so that the host holds one shard of them at most."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...checkpoint.files import INDEX, SINGLE_FILE
from ...checkpoint.small_files import write_json


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], max_shard_size: int | str) -> None:
    """Write named tensors into one file, or into shards with an index, as transformers does."""
    max_bytes = shard_bytes(max_shard_size)
    names_by_file: dict[Path, list[str]] = {}
    shard: dict[str, Tensor] = {}
    held_bytes = 0
    total_bytes = 0

    def flush() -> None:
        file = folder / f"shard-{len(names_by_file)}"  # its name must wait for the number of shards
        save_file(shard, file, metadata={"format": "pt"})
        names_by_file[file] = list(shard)
        shard.clear()

    for name, tensor in tensors:
        if shard and held_bytes + tensor.nbytes > max_bytes:
            flush()
            held_bytes = 0
        shard[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        held_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    count = len(names_by_file)
    weight_map: dict[str, str] = {}
    for number, (file, names) in enumerate(names_by_file.items(), 1):
        file_name = SINGLE_FILE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
        file.rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    if count > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def shard_bytes(max_shard_size: int | str) -> int:
    """Return the bytes in a size such as "5GB"."""
    from transformers.utils.hub import convert_file_size_to_int

    try:
        return convert_file_size_to_int(max_shard_size)
    except ValueError:
        raise ValueError(f"max_shard_size must be a size such as '5GB' or '500MB', not {max_shard_size!r}") from None
