"""What an op's `cases.py` is made of, and how those files are found.

Each folder `ops/<op>/` has a `cases.py` with these functions, so no list of ops is kept anywhere else:

- `check_cases(new: TensorMaker) -> Iterator[Case]` gives the inputs on which `twinpass check` tests its kernels.
- `launch_at_real_shapes() -> None` calls it on `meta_tensor`s, so that a machine without a GPU compiles every kernel.
- `launch_at_other_lengths() -> None`, if it is there, does so with other token counts, which must compile nothing new.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Case(NamedTuple):
    """One call of an op, to be made on each back end."""

    name: str
    op: Callable[..., Any]  # takes the tensors by position and `backend` by keyword; bind the rest with `partial`
    tensors: Sequence[Tensor | None]
    grad: bool = True  # whether the gradients of the floating tensors are checked too


@dataclass(frozen=True)
class TensorMaker:
    """Makes random inputs on the device and in the dtype that are being checked."""

    device: torch.device
    dtype: torch.dtype

    def __call__(self, *shape: int, std: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        """Return normally distributed values."""
        return (std * torch.randn(shape, device=self.device)).to(dtype or self.dtype)

    def size(self, real: int, small: int) -> int:
        """Return a real model's size on a GPU, and a small one for Triton's interpreter."""
        return real if self.device.type == "cuda" else small

    def integers(self, high: int, *shape: int) -> Tensor:
        """Return int32 values from 0 to `high - 1`."""
        return torch.randint(high, shape, device=self.device, dtype=torch.int32)


def meta_tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Return a tensor that has a shape and no data, on which any wait for the device raises."""
    return torch.empty(shape, dtype=dtype, device="meta")


def case_modules(only: Sequence[str] = ()) -> list[ModuleType]:
    """Import and return the `cases.py` of every op, or of those whose folders are named in `only`."""
    here = Path(__file__).parent
    op_names = sorted(file.parent.name for file in here.parent.glob("*/cases.py") if file.parent != here)
    for name in only:
        if name not in op_names:
            raise ValueError(f"there is no op {name!r}; the ops are {', '.join(op_names)}")
    ops_package = __name__.rsplit(".", 2)[0]
    return [import_module(f"{ops_package}.{name}.cases") for name in only or op_names]
