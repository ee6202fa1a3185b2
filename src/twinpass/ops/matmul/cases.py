"""The inputs on which the projection kernels are checked and compiled. `runtime/cases.py` describes these functions."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from ..norm import add_rms_norm
from ..norm.arguments import ResidualTransform, RowNorm
from ..runtime.backend import EXACT
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import linear, linear_parts, norm_linear

_EPS = 1e-6
_VOCABULARY = 151_936


class _LayerWidths(NamedTuple):
    """The sizes of a decoder layer's projections."""

    hidden: int
    qkv: int
    attention_output: int
    intermediate: int


_QWEN3_0_6B = _LayerWidths(hidden=1024, qkv=4096, attention_output=2048, intermediate=3072)
_QWEN3_8B = _LayerWidths(hidden=4096, qkv=6144, attention_output=4096, intermediate=12288)


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a case for each kernel: one row and a few, alone and in an MLP, and many rows on the exact back end."""
    hidden = new.size(1024, 72)
    intermediate = new.size(3072, 136)
    gate_up = new(2 * intermediate, hidden, std=hidden**-0.5)
    down = new(hidden, intermediate, std=intermediate**-0.5)
    for rows, label in ((1, "one row"), (33, "33 rows")):
        x = new(rows, hidden)
        bias = new(2 * intermediate)
        yield Case(f"linear, {label}", linear, [x, gate_up, bias], grad=False)
        residual = new(rows, hidden)
        norm_weight = new(hidden)
        tensors = [x, residual, norm_weight, gate_up, down]
        yield Case(f"norm_linear and linear_parts, {label}", _mlp, tensors, grad=False)
        tensors = [x, residual, norm_weight, gate_up]
        yield Case(f"norm_linear with Gemma's norms and GELU, {label}", _gemma_gate_up, tensors, grad=False)
    yield Case("linear, exact", _exact_gated_linear, [new(300, hidden), gate_up], grad=False)
    # This weight is large enough for the few-rows kernel for Hopper.
    large = new(new.size(16384, 16), hidden, std=hidden**-0.5)
    yield Case("linear, exact, 150 rows", _exact_gated_linear, [new(150, hidden), large], grad=False)


def _at_rest(weight: Tensor) -> nn.Parameter:
    """Return a weight as a frozen parameter, which the kernels may read early."""
    return nn.Parameter(weight, requires_grad=False)


def _mlp(
    x: Tensor, residual: Tensor, norm_weight: Tensor, gate_up: Tensor, down: Tensor, backend: str
) -> tuple[Tensor, ...]:
    """Run an MLP and the norm after it as a decoder does, and return its activations and both results of that norm."""
    activations, total = norm_linear(x, residual, norm_weight, _EPS, _at_rest(gate_up), gated=True, backend=backend)
    update = linear_parts(activations, _at_rest(down), backend=backend)
    return activations, *add_rms_norm(total, update, norm_weight, _EPS, backend=backend)


def _gemma_gate_up(
    x: Tensor, residual: Tensor, norm_weight: Tensor, gate_up: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Run the first half of Gemma's MLP, with one weight for the norm after attention and the norm before the MLP."""
    transform = ResidualTransform(RowNorm(norm_weight, _EPS, zero_centered=True))
    return norm_linear(
        x, residual, norm_weight, _EPS, _at_rest(gate_up),
        gated=True, activation="gelu_tanh", zero_centered=True, residual_transform=transform, backend=backend,
    )  # fmt: skip


def _exact_gated_linear(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """Run a gated projection, on the exact back end where the check asks for the kernels."""
    return linear(x, weight, gated=True, backend=EXACT if backend == "triton" else backend)


def launch_at_real_shapes() -> None:
    """Launch the kernels for two sizes of model, at every count of rows that has its own launch sizes."""
    for rows in (1, 16, 32, 64, 128, 256, 1024, 8192):
        _launch_layer(_QWEN3_0_6B, rows)
        _launch_layer(_QWEN3_8B, rows)
    for rows, gated in ((80, False), (224, False), (1024, True), (8192, False), (8192, True)):
        linear(meta_tensor(rows, 4096), meta_tensor(4096, 4096), gated=gated, backend=EXACT)
    # The router of Qwen3-30B-A3B is too narrow for the kernel with tensor descriptors.
    linear(meta_tensor(8192, 2048), meta_tensor(128, 2048), backend=EXACT)
    for rows in (1, 32, 256, 8192):  # Each takes another kernel for Gemma 2 2B.
        x = meta_tensor(rows, 2304)
        _gemma_gate_up(x, x, meta_tensor(2304), meta_tensor(2 * 9216, 2304), backend="triton")


def launch_at_other_lengths() -> None:
    """Launch the kernels on counts of rows that are no powers of two."""
    for rows in (3, 17, 63, 101, 255, 1001):
        _launch_layer(_QWEN3_0_6B, rows)
    for rows in (65, 193):
        linear(meta_tensor(rows, 4096), meta_tensor(4096, 4096), backend=EXACT)


def _launch_layer(widths: _LayerWidths, rows: int) -> None:
    """Launch the projections and norms of one decoder layer, and then the head."""
    x = meta_tensor(rows, widths.hidden)
    norm_weight = _at_rest(meta_tensor(widths.hidden))
    qkv = _at_rest(meta_tensor(widths.qkv, widths.hidden))
    output = _at_rest(meta_tensor(widths.hidden, widths.attention_output))
    gate_up = _at_rest(meta_tensor(2 * widths.intermediate, widths.hidden))
    down = _at_rest(meta_tensor(widths.hidden, widths.intermediate))
    head = _at_rest(meta_tensor(_VOCABULARY, widths.hidden))

    norm_linear(x, x, norm_weight, _EPS, qkv, backend="triton")
    update = linear_parts(meta_tensor(rows, widths.attention_output), output, backend="triton")
    _mlp(x, update, norm_weight, gate_up, down, backend="triton")
    linear(x, head, backend="triton")
