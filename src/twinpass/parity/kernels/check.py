"""`check`: every kernel against its twin, in every dtype, on this machine's GPU."""

import dataclasses
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version

import torch
from rich.console import Console
from rich.progress import track

from ... import __version__
from ...models.load import find_device
from ...ops.runtime.backend import KERNEL_DTYPES, resolve_backend
from ...ops.runtime.cases import Case, TensorMaker, case_modules
from ..common.model_state import seeded
from ..common.precision import dtype_name
from ..report import Report, Row
from .error_rule import check_op

_MAX_MESSAGE_LENGTH = 300  # of an exception in a row; a compiler's message has its cause at the end


def check(device: str | torch.device = "auto", *, use_tqdm: bool = False, only: Sequence[str] = ()) -> Report:
    """Compare every kernel with its twin, in each dtype. Without a GPU this needs TRITON_INTERPRET=1.

    `only` names the ops to check, by their folders under `ops/`, such as "attention".
    """
    device = find_device(device)
    resolve_backend("triton", device, torch.float32)  # raises with the reason if kernels cannot run here
    from ...ops.runtime.launch import INTERPRETED  # imports Triton, which is now known to be installed

    # Triton's interpreter computes bfloat16 wrongly.
    dtypes = [dtype for dtype in KERNEL_DTYPES if not (INTERPRETED and dtype == torch.bfloat16)]
    jobs = [(cases, dtype) for cases in case_modules(only) for dtype in dtypes]
    if device.type == "cuda":
        torch.cuda.init()  # or its generators would not be seeded
    rows: list[Row] = []
    with seeded(0):
        progress = track(jobs, "check", console=Console(stderr=True), transient=True, disable=not use_tqdm)
        for cases, dtype in progress:
            for case in cases.check_cases(TensorMaker(device, dtype)):
                rows.extend(_check_case(case, dtype))
    hardware = "Triton's interpreter" if INTERPRETED else _describe_gpu(device)
    return Report("check, kernels against their twins", rows, notes=[f"{hardware}; {_describe_software()}."])


def _check_case(case: Case, dtype: torch.dtype) -> Iterator[Row]:
    """Yield a row for the case's worst output, and one for its worst gradient if it has any."""
    name = f"{case.name}, {dtype_name(dtype)}"
    try:
        rows = check_op(case.op, case.tensors, case.grad).rows
    except Exception as error:  # a kernel that does not compile on this card belongs in the table
        message = str(error).strip()[-_MAX_MESSAGE_LENGTH:]
        yield Row.failure(name, "forward", f"{type(error).__name__}: {message}")
        return
    for phase in dict.fromkeys(row.phase for row in rows):
        phase_rows = [row for row in rows if row.phase == phase]
        worst = max(phase_rows, key=lambda row: (row.status == "fail", row.ratio))
        reason = f"{worst.name}: {worst.reason}" if worst.reason else ""
        yield dataclasses.replace(worst, name=name, reason=reason)


def _describe_gpu(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"


def _describe_software() -> str:
    libraries = f"twinpass {__version__}, torch {torch.__version__}, Triton {version('triton')}"
    return f"{libraries}, Python {platform.python_version()}"
