"""Reading and writing a `.pth` file, a pickled dict of tensors, without running any code from it."""

import pickle
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from .saving import explaining_write_errors, flush_to_disk
from .small_files import refuse_lfs_pointer


def read(file: Path) -> dict[str, Tensor]:
    """Return the file's tensors by name. torch's restricted reader maps the file, and does not load it."""
    refuse_lfs_pointer(file)
    try:
        stored = torch.load(file, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        refused_class = re.search(r"GLOBAL (\S+)", str(error))
        content = refused_class[1] if refused_class else "objects"
        raise ValueError(f"{file} holds {content}, and only tensors are read") from None
    except RuntimeError:
        raise ValueError(f"{file} is not a whole .pth file as torch 1.6 or later saves it; download it again") from None
    if not isinstance(stored, Mapping):
        raise ValueError(f"{file} holds a {type(stored).__name__}, not a dict of tensors")
    for name, value in stored.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise ValueError(f"{name!r} in {file} is a {type(value).__name__}; save the model's tensors alone")
        if not value.is_floating_point() or value.itemsize < 2 or value.layout != torch.strided:
            raise ValueError(f"tensor {name} in {file} is {value.dtype}; quantised weights are not supported")
    return dict(stored)


def write(tensors: Mapping[str, Tensor], file: Path) -> None:
    """Write copies of the tensors. The file is written aside and then moved, so a failure spoils no earlier one."""
    if file.suffix != ".pth" or file.is_dir():
        raise ValueError(f"{file} must be the name of a file that ends in .pth")
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with explaining_write_errors(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".saving-") as scratch:
            unfinished = Path(scratch, file.name)
            with unfinished.open("wb") as stream:  # given a path, torch would not say why a write failed
                torch.save(copies, stream)
            flush_to_disk(unfinished)
            unfinished.replace(file)
