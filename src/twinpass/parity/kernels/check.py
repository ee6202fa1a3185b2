"""`check`."""

import dataclasses
import platform
from collections.abc import Iterator
from importlib.metadata import version

import torch
from rich.console import Console
from rich.progress import track

from ... import __version__
from ...models.load import find_device
from ...ops.runtime.backend import KERNEL_DTYPES, resolve_backend
from ..common.model_state import seeded
from ..op_cases import FAMILIES, Case, Maker
from ..report.report import Report, Row, dtype_name
from .error_rule import check_op


def check(device: str | torch.device = "auto", *, use_tqdm: bool = False) -> Report:
    """Hold every kernel to its twin, in each dtype. Without a GPU this needs TRITON_INTERPRET=1."""

    place = find_device(device)
    resolve_backend("triton", place, torch.float32)
    from ...ops.runtime.launch import INTERPRETED

    dtypes = [dtype for dtype in KERNEL_DTYPES if not (INTERPRETED and dtype == torch.bfloat16)]
    work = [(family, dtype) for family in FAMILIES for dtype in dtypes]
    if place.type == "cuda":
        torch.cuda.init()  # or its generators would not be seeded
    rows = []
    with seeded(0):
        for family, dtype in track(work, "check", console=Console(stderr=True), transient=True, disable=not use_tqdm):
            rows += [row for case in family(Maker(place, dtype)) for row in _rows(case, dtype)]
    chip = "Triton's interpreter"
    if not INTERPRETED:
        chip = "{}, compute capability {}.{}".format(
            torch.cuda.get_device_name(place), *torch.cuda.get_device_capability(place)
        )
    software = f"twinpass {__version__}, torch {torch.__version__}, Triton {version('triton')}"
    return Report(
        "check, kernels against their twins", rows, [f"{chip}; {software}, Python {platform.python_version()}."]
    )


def _rows(case: Case, dtype: torch.dtype) -> Iterator[Row]:
    """The worst tensor of each direction."""
    name = f"{case.name}, {dtype_name(dtype)}"
    try:
        rows = check_op(case.op, case.tensors, case.grad).rows
    except Exception as error:  # a kernel that does not compile on this card belongs in the table
        yield Row.failure(name, "forward", f"{type(error).__name__}: {str(error).strip()[-300:]}")
        return
    for phase in dict.fromkeys(row.phase for row in rows):
        worst = max((row for row in rows if row.phase == phase), key=lambda row: (row.status == "fail", row.ratio))
        yield dataclasses.replace(worst, name=name, reason=worst.reason and f"{worst.name}: {worst.reason}")
