"""The inputs on which the norms' kernels are checked and compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import rms_norm_add
from .arguments import ResidualTransform, RowNorm


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield the calls in which `twinpass check` compares the kernels with their twins."""
    rows = new.size(real=1000, small=5)
    width = new.size(real=4096, small=100)
    x = new(rows, width)
    weight = new(width)
    yield Case("rms_norm", partial(ops.rms_norm, eps=1e-6), [x, weight])
    yield Case("add_rms_norm", partial(ops.add_rms_norm, eps=1e-6), [x, new(rows, width), weight])
    centered_norm_add = partial(rms_norm_add, eps=1e-6, zero_centered=True)
    yield Case("rms_norm_add, zero-centred", centered_norm_add, [new(rows, width), x, weight])
    yield Case("add_rms_norm with a transform", _add_transformed, [x, new(rows, width), weight, new(width)], grad=False)
    off_centre = x + 1  # so that a kernel which did not subtract the mean would fail
    yield Case(
        "add_layer_norm", partial(ops.add_layer_norm, eps=1e-5), [off_centre, new(rows, width), weight, new(width)]
    )


def _add_transformed(
    x: Tensor, residual: Tensor, weight: Tensor, residual_weight: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Run `add_rms_norm` on a residual that goes through a norm and a factor."""
    transform = ResidualTransform(RowNorm(residual_weight, 1e-6, zero_centered=True), scale=0.3)
    return ops.add_rms_norm(x, residual, weight, 1e-6, residual_transform=transform, backend=backend)


def launch_at_real_shapes() -> None:
    """Launch every kernel at the shapes of real models, so that a machine without a GPU can compile it."""
    _launch_norms(tokens=8192)


def launch_at_other_lengths() -> None:
    """Launch every kernel with other numbers of tokens, which must compile nothing new."""
    for tokens in (3, 17, 37, 63, 101, 255, 1001):
        _launch_norms(tokens)


def _launch_norms(tokens: int) -> None:
    # Qwen3-0.6B and Qwen3-8B in the engine, where the residual is whole or in split-K parts.
    for width, part_counts in ((1024, (2, 4)), (4096, (2,))):
        x = meta_tensor(tokens, width)
        weight = meta_tensor(width)
        ops.add_rms_norm(x, x, weight, 1e-6, backend="triton")
        for parts in part_counts:
            residual = meta_tensor(parts, tokens, width, dtype=torch.float32)
            ops.add_rms_norm(x, residual, weight, 1e-6, backend="triton")

    # Qwen3-8B in training: the norm of the residual stream, and that of each query head.
    x = meta_tensor(tokens, 4096).requires_grad_()
    for weight in (meta_tensor(4096), meta_tensor(4096).requires_grad_()):
        output, total = ops.add_rms_norm(x, x, weight, 1e-6, backend="triton")
        (output + total).sum().backward()
    q = meta_tensor(tokens, 32, 128).requires_grad_()
    ops.rms_norm(q, meta_tensor(128).requires_grad_(), 1e-6, backend="triton").sum().backward()

    # Gemma 3 4B, whose norms after the sublayers are zero-centred: in the engine, and in training.
    x = meta_tensor(tokens, 2560)
    weight = meta_tensor(2560)
    update = meta_tensor(2, tokens, 2560, dtype=torch.float32)
    _add_transformed(x, update, weight, weight, backend="triton")
    rms_norm_add(update, x, weight, 1e-6, zero_centered=True, backend="triton")
    rms_norm_add(x, x, weight.requires_grad_(), 1e-6, zero_centered=True, backend="triton").sum().backward()

    # An RWKV-7 in training.
    x = meta_tensor(tokens, 768).requires_grad_()
    output, _ = ops.add_layer_norm(x, x, meta_tensor(768).requires_grad_(), meta_tensor(768), 1e-5, backend="triton")
    output.sum().backward()
