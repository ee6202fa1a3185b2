"""The inputs on which the kernels of quantised weights are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..matmul import linear, linear_parts, norm_linear
from ..runtime.backend import EXACT
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import QuantizedWeight
from .formats import FORMATS, packed_width
from .quantizers import round_to_format

_EPS = 1e-6
_GROUP_SIZES = {"int4": 128, "nf4": 64, "fp4": 32, "int8": 128, "fp8": 128}


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a case for each format in each kernel: one row, a few, and so many that the weight is dequantised."""
    hidden = new.size(1024, 256)
    floats = new(new.size(2048, 16), hidden, std=hidden**-0.5)
    weights = {format: round_to_format(floats, format, group_size) for format, group_size in _GROUP_SIZES.items()}
    int4 = weights["int4"]
    weights["int4 with zero points and an input order"] = int4.replace(
        zeros=(7 + new.integers(3, *int4.scales.shape)).to(torch.uint8),
        input_order=torch.randperm(hidden, dtype=torch.int32, device=new.device),
    )
    for name, weight in weights.items():
        for rows, label in ((1, "one row"), (33, "33 rows")):
            tensors = [new(rows, hidden), new(rows, hidden), new(hidden)]
            yield Case(f"norm_linear, {name}, {label}", partial(_gate_up, weight), tensors, grad=False)
        yield Case(f"linear, {name}", partial(_project, weight), [new(new.size(600, 3), hidden)])
    yield Case("linear, int4, exact", partial(_project_exactly, int4), [new(5, hidden)], grad=False)


def _gate_up(
    weight: QuantizedWeight, x: Tensor, residual: Tensor, norm_weight: Tensor, *, backend: str
) -> tuple[Tensor, Tensor]:
    return norm_linear(x, residual, norm_weight, _EPS, weight, gated=True, backend=backend)


def _project(weight: QuantizedWeight, x: Tensor, *, backend: str) -> Tensor:
    return linear(x, weight, backend=backend)


def _project_exactly(weight: QuantizedWeight, x: Tensor, *, backend: str) -> Tensor:
    """Run a projection, on the exact back end where the check asks for the kernels."""
    return linear(x, weight, backend=EXACT if backend == "triton" else backend)


def launch_at_real_shapes() -> None:
    """Launch each kernel on the MLP of Qwen3-8B in int4, and some on other formats."""
    for rows in (1, 32, 8192):
        _launch_mlp(rows)
    linear(meta_tensor(256, 4096), _meta_weight("int4", 24576, 4096), gated=True, backend="triton")
    linear(meta_tensor(32, 4096), _meta_weight("nf4", 4096, 4096), backend="triton")
    linear(meta_tensor(32, 4096), _meta_weight("int8", 4096, 4096), backend="triton")
    linear(meta_tensor(1, 4096), _meta_weight("fp8", 4096, 4096), backend="triton")


def launch_at_other_lengths() -> None:
    """Launch the kernels on counts of rows that are no powers of two."""
    for rows in (17, 5001):
        _launch_mlp(rows)


def _launch_mlp(rows: int) -> None:
    x = meta_tensor(rows, 4096)
    activations, _ = _gate_up(_meta_weight("int4", 24576, 4096), x, x, meta_tensor(4096), backend="triton")
    linear_parts(activations, _meta_weight("int4", 4096, 12288), backend="triton")


def _meta_weight(format: str, weight_rows: int, in_features: int) -> QuantizedWeight:
    """Return a weight that has a shape and no data, with bf16 scales."""
    bits = FORMATS[format].bits
    group_size = _GROUP_SIZES[format]
    codes = meta_tensor(weight_rows, packed_width(in_features, bits), dtype=torch.uint8 if bits == 8 else torch.int32)
    scales = meta_tensor(weight_rows, in_features // group_size)
    return QuantizedWeight(format, codes, scales, in_features=in_features, group_size=group_size, dtype=torch.bfloat16)
