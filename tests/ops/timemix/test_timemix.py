"""The time mix's kernels against their twins. The models' tests hold the twins to the `rwkv` package."""

from functools import partial

import pytest
import torch

from tests.support.rule import check_op, everywhere
from twinpass import ops


def random_inputs(device, dtype, shape, activations, vectors):
    """Return that many activations of `shape`, which is `[T, H, N]`, and then that many vectors `[H * N]`."""
    _, heads, dim = shape
    sizes = [shape] * activations + [heads * dim] * vectors
    return [torch.randn(size, device=device, dtype=dtype) for size in sizes]


@everywhere
@pytest.mark.parametrize("shape", [(37, 3, 16), (37, 2, 64), (3, 1, 128)])
def test_around_the_recurrence(device, dtype, shape):
    check_op(ops.wkv7_inputs, random_inputs(device, dtype, shape, activations=3, vectors=4))
    check_op(ops.value_residual, random_inputs(device, dtype, shape, activations=3, vectors=1))
    check_op(partial(ops.wkv7_output, eps=0.1), random_inputs(device, dtype, shape, activations=5, vectors=3))


@everywhere
def test_a_zero_key_and_a_constant_head(device, dtype):
    k, *with_k = random_inputs(device, dtype, (37, 3, 16), activations=3, vectors=4)
    y, *with_y = random_inputs(device, dtype, (37, 3, 16), activations=5, vectors=3)
    k[1] = 0
    y[1] = 0
    check_op(ops.wkv7_inputs, [k, *with_k], grad=dtype != torch.float16)  # the gradient at a zero key is 1e12
    check_op(partial(ops.wkv7_output, eps=64e-5), [y, *with_y])
