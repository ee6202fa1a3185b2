"""The inputs on which the FP8 kernels are checked and compiled. `runtime/cases.py` describes these functions."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..matmul import linear, linear_parts, norm_linear
from ..norm.reference import sum_parts
from ..quantized import QuantizedWeight
from ..quantized.quantizers import round_to_format
from ..runtime.backend import ceil_div
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import has_fp8_tensor_cores
from .reference import round_rows

_EPS = 1e-6
_BLOCK = 128  # the group size of block FP8
_HIDDEN = 4096  # of Qwen3-8B
_INTERMEDIATE = 12288


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield projections with a scale for each row and for each block, unless the GPU has no FP8 tensor cores."""
    if new.device.type == "cuda" and not has_fp8_tensor_cores(new.device):
        return
    hidden = new.size(1024, 272)
    weight_rows = new.size(3072, 72)
    for group_size, label in ((hidden, "FP8"), (_BLOCK, "block FP8")):
        weight = round_to_format(new(weight_rows, hidden, std=hidden**-0.5), "fp8", group_size)
        weight.rounds_input = True
        rows = new.size(600, 18)
        yield Case(f"linear, {label}", partial(_project, weight), [new(rows, hidden), new(weight_rows)])
        yield Case(f"linear_parts, {label}", partial(_project_in_parts, weight), [new(5, hidden)], grad=False)
        # A norm's last bit could move an input to the next code, so these inputs lie in the middle of their codes.
        total = round_rows(new(5, hidden), group_size).codes.to(new.dtype) / 128
        tensors = [2 * total, -total, 1.5 * new(hidden).sign()]
        yield Case(f"norm_linear, {label}", partial(_norm_and_project, weight), tensors, grad=False)


def _project(weight: QuantizedWeight, x: Tensor, bias: Tensor, *, backend: str) -> Tensor:
    return linear(x, weight, bias, backend=backend)


def _project_in_parts(weight: QuantizedWeight, x: Tensor, *, backend: str) -> Tensor:
    return sum_parts(linear_parts(x, weight, backend=backend), x)


def _norm_and_project(
    weight: QuantizedWeight, x: Tensor, residual: Tensor, norm_weight: Tensor, *, backend: str
) -> tuple[Tensor, Tensor]:
    return norm_linear(x, residual, norm_weight, _EPS, weight, gated=True, backend=backend)


def launch_at_real_shapes() -> None:
    """Launch an MLP of Qwen3-8B for a decode step and for a prompt, and the plain kernel, which fp32 takes."""
    _launch_mlp(rows=128, group_size=None)
    _launch_mlp(rows=2048, group_size=_BLOCK)
    x = meta_tensor(32, _HIDDEN, dtype=torch.float32)
    linear(x, _meta_weight(_HIDDEN, _HIDDEN, _BLOCK), backend="triton")


def launch_at_other_lengths() -> None:
    """Launch the kernels on counts of rows that are no powers of two."""
    _launch_mlp(rows=101, group_size=None)
    _launch_mlp(rows=9001, group_size=_BLOCK)


def _launch_mlp(rows: int, group_size: int | None) -> None:
    x = meta_tensor(rows, _HIDDEN)
    gate_up = _meta_weight(2 * _INTERMEDIATE, _HIDDEN, group_size)
    activations, _ = _norm_and_project(gate_up, x, x, meta_tensor(_HIDDEN), backend="triton")
    linear_parts(activations, _meta_weight(_HIDDEN, _INTERMEDIATE, group_size), backend="triton")


def _meta_weight(weight_rows: int, in_features: int, group_size: int | None) -> QuantizedWeight:
    """Return an FP8 weight with no data. Without a `group_size`, a row is one group."""
    group_size = group_size or in_features
    codes = meta_tensor(weight_rows, in_features, dtype=torch.uint8)
    scales = meta_tensor(weight_rows, ceil_div(in_features, group_size), dtype=torch.float32)
    return QuantizedWeight.from_codes(
        "fp8", codes, scales, group_size=group_size, dtype=torch.bfloat16, rounds_input=True
    )
