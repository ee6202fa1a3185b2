"""The `.pth` files of RWKV's authors, which hold tensors and no config."""

import pickle
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..rwkv_config import RANKS, interleave

GROUP_NORM_EPS, NORM_EPS = 64e-5, 1e-5
_OTHER_MODELS = {
    "ffn.s_emb": "RWKV-7 with DeepEmbed",
    "att.time_maa_x": "RWKV-6",
    "att.time_faaaa": "RWKV-5",
    "att.time_first": "RWKV-4",
}
_UNUSED = re.compile(r"(rwkv\.)?blocks\.0\.att\.v[012]")


def read(file: Path) -> dict[str, Tensor]:
    """The file is mapped, not loaded, and torch's restricted reader runs no code from it."""
    try:
        stored = torch.load(file, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(f"{file} holds {found[1] if found else 'objects'}, and only tensors are read") from None
    except RuntimeError:
        raise ValueError(f"{file} is not a whole .pth file as torch 1.6 or later saves it; download it again") from None
    if not isinstance(stored, Mapping):
        raise ValueError(f"{file} holds a {type(stored).__name__}, not a dict of tensors")
    for key, value in stored.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise ValueError(f"{key!r} in {file} is a {type(value).__name__}; save the model's tensors alone")
        if not value.is_floating_point() or value.itemsize < 2 or value.layout != torch.strided:
            raise ValueError(f"tensor {key} in {file} is {value.dtype}; quantised weights are not supported")
    # The trainer's wrappers leave this prefix.
    stored = {key.removeprefix("_forward_module."): value for key, value in stored.items()}
    for mark, model in _OTHER_MODELS.items():
        if key := next((key for key in stored if mark in key), None):
            raise ValueError(f"{file} is {model} (it has {key}); twinpass runs RWKV-7 and RWKV-X")
    return {key: value for key, value in stored.items() if not _UNUSED.fullmatch(key)}


def infer_config(file: Path) -> dict[str, Any]:
    stored = {key.removeprefix("rwkv."): value for key, value in read(file).items()}

    def shape(key: str) -> torch.Size:
        if key not in stored or stored[key].ndim != 2:
            raise ValueError(f"{file} has no matrix {key}, so it is not an RWKV-7 or RWKV-X checkpoint")
        return stored[key].shape

    def count(kind: str) -> int:
        return len({key.split(".")[1] for key in stored if key.startswith(f"{kind}.")})

    (vocabulary, hidden), blocks, attention = shape("emb.weight"), count("blocks"), count("moba")
    ranks = [shape(f"blocks.{int(own == 'v')}.att.{own}1")[1] if own != "v" or blocks > 1 else 16 for own in "wavg"]
    return {
        **{"model_type": "rwkv7", "vocab_size": vocabulary, "hidden_size": hidden, "dtype": stored["emb.weight"].dtype},
        **{"num_hidden_layers": blocks + attention, "head_dim": shape("blocks.0.att.r_k")[1]},
        **{"intermediate_size": shape("blocks.0.ffn.key.weight")[0], **dict(zip(RANKS, ranks, strict=True))},
        **{"norm_first": "blocks.0.ln0.weight" in stored, "norm_eps": NORM_EPS, "group_norm_eps": GROUP_NORM_EPS},
        "moba_layers": interleave(blocks, attention),
        "moba_intermediate_size": shape("moba.0.ffn.key.weight")[0] if attention else None,
    }


def write(views: Mapping[str, Tensor], file: Path) -> None:
    """The file is written beside its place and then moved, so a failed write spoils no earlier one."""
    if file.suffix != ".pth" or file.is_dir():
        raise ValueError(f"{file} must be the name of a file that ends in .pth")
    stored = {key: view.to("cpu", copy=True).contiguous() for key, view in views.items()}
    for key in list(stored):
        if re.fullmatch(r"(rwkv\.)?blocks\.0\.att\.a[012]", key):  # the authors' trainer expects block 0's unused gate
            like = stored.get(key.replace(".0.att.a", ".1.att.v"), stored[key])
            stored[key.replace("att.a", "att.v")] = torch.zeros_like(like)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".saving-") as scratch:
        torch.save(stored, Path(scratch, file.name))
        Path(scratch, file.name).replace(file)
