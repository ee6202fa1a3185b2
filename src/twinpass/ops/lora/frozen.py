"""Projections whose base weights are frozen and whose adapters train: q, k and v together, or a whole gated MLP.

Projections of one input run as one product if their weights lie end to end in memory. The backward pass keeps little:
it computes a normalised input and the activation again. The forward kernels are the engine's, so their bits agree.
A quantised weight is dequantised when a product needs it, and no float copy is kept between the passes.
T is the number of tokens, and K the input features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation import check_activation
from ..activation.reference import gated_activation
from ..matmul import linear
from ..moe.arguments import Factors
from ..quantized import Weight
from ..runtime.backend import autocast_dtype, expect, expect_floats, needs_grad, use_triton
from .arguments import MAX_PARTS


class FrozenProjection(NamedTuple):
    """A projection that computes `x @ weight.T + bias + ((x * keep) @ a.T * scale) @ b.T`."""

    weight: Weight  # [N, K], in the input's dtype, or quantised
    bias: Tensor | None = None  # [N], in the input's dtype
    factors: Factors | None = None  # a[r, K] and b[N, r] in any float dtype, a number as the scale, and keep[T, K]


class NormInput(NamedTuple):
    """The arguments of the `rms_norm` that gave a projection its input. They are kept for the norm's sake anyway."""

    x: Tensor  # [T, K]
    weight: Tensor  # [K]
    eps: float
    zero_centered: bool = False


def project(
    x: Tensor, projections: Sequence[FrozenProjection], *, norm_input: NormInput | None = None, backend: str = "auto"
) -> Tensor:
    """Return one to four projections of `x[T, K]`, side by side. It is differentiable in x and the factors.

    With a `norm_input`, the backward pass computes x from it, so x itself is not kept.
    """
    if not 1 <= len(projections) <= MAX_PARTS:
        raise ValueError(f"give 1 to {MAX_PARTS} projections, not {len(projections)}")
    _check_input(x, norm_input)
    for projection in projections:
        _check_projection(projection, x, in_features=x.shape[1])
    if not use_triton(backend, x):
        return torch.cat([_plain_projection(x, projection) for projection in projections], 1)
    from . import frozen_functions

    return frozen_functions.project(x.contiguous(), projections, norm_input, backend)


def gated_mlp(
    x: Tensor,
    gate: FrozenProjection,
    up: FrozenProjection,
    down: FrozenProjection,
    *,
    activation: str = "silu",
    norm_input: NormInput | None = None,
    backend: str = "auto",
) -> Tensor:
    """Return `down(activation(gate(x)) * up(x))` for `x[T, K]`. It is differentiable in x and the factors.

    Many rows go through it in pieces. Under activation checkpointing the backward pass computes the gate and up
    projections again, a piece at a time, and never the down projection. `norm_input` is as for `project`.
    """
    expect("up's weight", up.weight, gate.weight.shape, x, None)
    return _gated_mlp(x, [gate, up], down, activation, norm_input, backend)


def fused_gate_up_mlp(
    x: Tensor,
    gate_up: FrozenProjection,
    down: FrozenProjection,
    *,
    activation: str = "silu",
    norm_input: NormInput | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute `gated_mlp` where the gate and up projections are the halves of one, and so share one adapter."""
    if len(gate_up.weight) % 2:
        raise ValueError(f"a gated weight needs an even number of rows, not {len(gate_up.weight)}")
    return _gated_mlp(x, [gate_up], down, activation, norm_input, backend)


def _gated_mlp(
    x: Tensor,
    gate_up: Sequence[FrozenProjection],
    down: FrozenProjection,
    activation: str,
    norm_input: NormInput | None,
    backend: str,
) -> Tensor:
    """Compute `gated_mlp`, given projections whose outputs side by side are the gate's and then up's."""
    check_activation(activation)
    _check_input(x, norm_input)
    for projection in gate_up:
        _check_projection(projection, x, in_features=x.shape[1])
    _check_projection(down, x, in_features=sum(len(projection.weight) for projection in gate_up) // 2)
    if not use_triton(backend, x):
        gate, up = torch.cat([_plain_projection(x, projection) for projection in gate_up], 1).chunk(2, 1)
        return _plain_projection(gated_activation(gate, up, activation), down)
    from . import frozen_functions

    return frozen_functions.gated_mlp(x.contiguous(), gate_up, down, activation, norm_input, backend)


def _plain_projection(x: Tensor, projection: FrozenProjection) -> Tensor:
    """The twin of one projection."""
    y = linear(x, projection.weight, projection.bias, backend="torch")
    if projection.factors is None:
        return y
    a, b, scale, keep = projection.factors
    low_rank = F.linear(x if keep is None else x * keep, a.to(x.dtype)) * scale
    return y + F.linear(low_rank, b.to(x.dtype))


def _check_input(x: Tensor, norm_input: NormInput | None) -> None:
    """Raise unless x is `[T, K]` in the dtype of the products, and could have come from the `norm_input`."""
    if x.ndim != 2:
        raise ValueError(f"x must be [tokens, features], not {list(x.shape)}")
    if autocast_dtype(x) not in (None, x.dtype):
        raise ValueError(f"frozen projections cast nothing, so under autocast x must be {autocast_dtype(x)}")
    if norm_input is not None:
        expect("the norm's input", norm_input.x, x.shape, x, x.dtype)
        expect("the norm's weight", norm_input.weight, x.shape[1:], x, None)


def _check_projection(projection: FrozenProjection, x: Tensor, in_features: int) -> None:
    """Raise unless the projection is frozen, and takes as many rows of `in_features` as x has, in x's dtype."""
    weight, bias, factors = projection
    out_features = len(weight)
    expect("weight", weight, (out_features, in_features), x, x.dtype)
    expect("bias", bias, (out_features,), x, x.dtype)
    if needs_grad(weight, bias):
        raise ValueError("a frozen projection's weight and bias get no gradient; use ops.linear to train them")
    if factors is not None:
        rank = max(len(factors.a), 1)
        expect_floats("a", factors.a, (rank, in_features), x)
        expect_floats("b", factors.b, (out_features, rank), x)
        expect("keep", factors.keep, (len(x), in_features), x, torch.bool)
