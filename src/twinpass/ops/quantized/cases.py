"""The inputs on which the kernels of quantised weights are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ..matmul import linear
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import QuantizedWeight, quantize
from .quantizers import SCHEMES


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a projection for each scheme."""
    for scheme in SCHEMES:
        weight = quantize(new(40, 200, std=0.05), scheme)
        yield Case(f"linear, {scheme}", partial(_project, weight), [new(5, 200)])


def launch_at_real_shapes() -> None:
    """Launch a projection of many rows."""
    _project(quantize(meta_tensor(4096, 4096), "int4"), meta_tensor(4096, 4096), backend="triton")


def _project(weight: QuantizedWeight, x: Tensor, *, backend: str) -> Tensor:
    return linear(x, weight, backend=backend)
