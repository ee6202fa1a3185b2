"""The inputs on which the LoRA kernels are checked and compiled. `runtime/cases.py` describes these functions."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..matmul import linear, linear_parts, norm_linear
from ..moe.arguments import Factors
from ..runtime.backend import EXACT, wide_dtype
from ..runtime.cases import Case, TensorMaker, meta_tensor
from .arguments import NO_ADAPTER, RANK_MULTIPLE, DenseLora
from .frozen import FrozenProjection, fused_gate_up_mlp, gated_mlp, project

_NUM_SLOTS = 4


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield q, k and v and a gated projection, with an adapter for each row, and one adapter with its gradients."""
    hidden = new.size(1024, 200)
    qkv_widths = new.size(2048, 40), new.size(1024, 24), new.size(1024, 24)
    gate_up_widths = (new.size(3072, 72),) * 2
    for label, widths, gated in (("q, k and v", qkv_widths, False), ("gated", gate_up_widths, True)):
        weight = new(sum(widths), hidden, std=hidden**-0.5)
        a = new(_NUM_SLOTS, len(widths) * RANK_MULTIPLE, hidden, std=hidden**-0.5)
        b = new(_NUM_SLOTS, sum(widths), RANK_MULTIPLE, std=0.25)
        adapted = partial(_adapted_linear, widths=widths, gated=gated)
        slots = new.integers(_NUM_SLOTS + 1, 33) + NO_ADAPTER
        yield Case(f"linear with adapters, {label}", adapted, [new(33, hidden), weight, a, b, slots], grad=False)
        yield Case(f"linear with one adapter, {label}", adapted, [new(20, hidden), weight, a[:1], b[:1], None])
    yield from _frozen_cases(new, hidden, qkv_widths, intermediate=gate_up_widths[0])


def _frozen_cases(new: TensorMaker, hidden: int, qkv_widths: tuple[int, ...], intermediate: int) -> Iterator[Case]:
    """Yield frozen q, k and v projections and a frozen MLP, whose adapters train."""
    x = new(new.size(1000, 20), hidden)
    qkv_shapes = [(width, hidden) for width in qkv_widths]
    mlp_shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    for label, is_mlp, shapes in (("q, k and v", False, qkv_shapes), ("MLP", True, mlp_shapes)):
        weights = [new(*shape, std=shape[1] ** -0.5) for shape in shapes]
        factors: list[Tensor] = []
        for out_features, in_features in shapes:
            factors += new(RANK_MULTIPLE, in_features, std=in_features**-0.5), new(out_features, RANK_MULTIPLE, std=0.2)
        yield Case(f"frozen {label} with adapters", partial(_run_frozen, weights=weights, is_mlp=is_mlp), [x, *factors])


def _run_frozen(x: Tensor, *factors: Tensor, weights: list[Tensor], is_mlp: bool, backend: str) -> Tensor:
    """Run three frozen weights, with an a and a b for each, as an MLP or side by side."""
    projections = [
        FrozenProjection(weight.to(x), factors=Factors(a, b, scale))
        for weight, a, b, scale in zip(weights, factors[::2], factors[1::2], (0.5, 1.0, 2.0), strict=True)
    ]
    if is_mlp:
        gate, up, down = projections
        return gated_mlp(x, gate, up, down, backend=backend)
    return project(x, projections, backend=backend)


def _adapted_linear(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, slots: Tensor | None, *,
    widths: tuple[int, ...], gated: bool, backend: str,
) -> Tensor:  # fmt: skip
    """Project with adapters whose every part has another scale."""
    scales = torch.linspace(0.5, 2, len(a) * len(widths), device=x.device).to(wide_dtype(x.dtype))
    lora = DenseLora(a, b, scales.view(len(a), -1), widths, slots)
    return linear(x, weight, gated=gated, lora=lora, backend=backend)


def launch_at_real_shapes() -> None:
    """Launch the kernels for Qwen3-4B, at the counts of rows that have their own launch sizes."""
    for rows in (1, 32, 256, 8192):
        _launch_layer(rows, "triton")
    _launch_layer(8192, EXACT)
    _launch_training(8192)
    _launch_other_layouts(8192)


def launch_at_other_lengths() -> None:
    """Launch the kernels on counts of rows that are no powers of two."""
    for rows in (17, 130, 5001):
        _launch_layer(rows, "triton")
    _launch_training(5001)


def _launch_training(rows: int) -> None:
    """Launch both passes of Qwen3-8B's frozen q, k and v projections and of its MLP, with adapters of rank 16."""
    x = meta_tensor(rows, 4096).requires_grad_()
    qkv_shapes = [(4096, 4096), (1024, 4096), (1024, 4096)]
    mlp_shapes = [(12_288, 4096), (12_288, 4096), (4096, 12_288)]
    for is_mlp, shapes in ((False, qkv_shapes), (True, mlp_shapes)):
        factors = [
            meta_tensor(*factor_shape, dtype=torch.float32).requires_grad_()
            for out_features, in_features in shapes
            for factor_shape in ((16, in_features), (out_features, 16))
        ]
        weights = [meta_tensor(*shape) for shape in shapes]
        _run_frozen(x, *factors, weights=weights, is_mlp=is_mlp, backend="triton").sum().backward()


def _launch_other_layouts(rows: int) -> None:
    """Launch both passes of Gated DeltaNet's four projections, and of a GELU MLP whose gate and up share an adapter."""

    def adapted(out_features: int, in_features: int) -> FrozenProjection:
        a = meta_tensor(16, in_features, dtype=torch.float32).requires_grad_()
        b = meta_tensor(out_features, 16, dtype=torch.float32).requires_grad_()
        return FrozenProjection(meta_tensor(out_features, in_features), factors=Factors(a, b))

    x = meta_tensor(rows, 4096).requires_grad_()
    project(x, [adapted(width, 4096) for width in (8192, 4096, 32, 32)], backend="triton").sum().backward()
    gate_up = adapted(2 * 12_288, 4096)
    down = adapted(4096, 12_288)
    fused_gate_up_mlp(x, gate_up, down, activation="gelu_tanh", backend="triton").sum().backward()


def _launch_layer(rows: int, backend: str) -> None:
    """Launch the gated projection of an MLP and then its down projection, with adapters in slots."""
    hidden = 2560
    intermediate = 9728

    def adapters(in_features: int, *widths: int) -> DenseLora:
        return DenseLora(
            a=meta_tensor(_NUM_SLOTS, len(widths) * RANK_MULTIPLE, in_features),
            b=meta_tensor(_NUM_SLOTS, sum(widths), RANK_MULTIPLE),
            scales=meta_tensor(_NUM_SLOTS, len(widths), dtype=torch.float32),
            widths=widths,
            slots=meta_tensor(rows, dtype=torch.int32),
        )

    x = meta_tensor(rows, hidden)
    gate_up = meta_tensor(2 * intermediate, hidden)
    lora = adapters(hidden, intermediate, intermediate)
    activations, _ = norm_linear(x, x, meta_tensor(hidden), 1e-6, gate_up, gated=True, lora=lora, backend=backend)
    linear_parts(activations, meta_tensor(hidden, intermediate), lora=adapters(intermediate, hidden), backend=backend)
