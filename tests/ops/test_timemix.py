"""Token shift and the other element-wise ops of RWKV. The models' tests hold their twins to the `rwkv` package."""

from functools import partial

import pytest
import torch

from tests.support.rule import check_op, everywhere
from twinpass import ops

SHAPES = pytest.mark.parametrize("shape", [(37, 3, 16), (37, 2, 64), (3, 1, 128)])


def draw(device, dtype, shape, tensors, vectors):
    shapes = [shape] * tensors + [shape[1] * shape[2]] * vectors
    return [torch.randn(own, device=device, dtype=dtype) for own in shapes]


@everywhere
@SHAPES
def test_around_the_recurrence(device, dtype, shape):
    check_op(ops.wkv7_inputs, draw(device, dtype, shape, 3, 4))
    check_op(ops.value_residual, draw(device, dtype, shape, 3, 1))
    check_op(partial(ops.wkv7_output, eps=0.1), draw(device, dtype, shape, 5, 3))


@everywhere
def test_a_zero_key_and_a_constant_head(device, dtype):
    inputs, outputs = draw(device, dtype, (37, 3, 16), 3, 4), draw(device, dtype, (37, 3, 16), 5, 3)
    inputs[0][1], outputs[0][1] = 0, 0
    check_op(ops.wkv7_inputs, inputs, dtype != torch.float16)  # the gradient there is 1e12
    check_op(partial(ops.wkv7_output, eps=64e-5), outputs)


@everywhere
@pytest.mark.parametrize("mixes", [1, 6])
def test_token_shift(device, dtype, mixes):
    h, *vectors = (torch.randn(shape, device=device, dtype=dtype) for shape in [(37, 72)] + [72] * mixes)
    batch = ops.StateBatch.whole([1, 31, 0, 5], 1, 2, h.device)
    check_op(lambda h, *mixes, backend: ops.token_shift(h, mixes, batch, backend=backend), [h, *vectors])
    before, batch = (
        torch.randn_like(h[:5]),
        ops.StateBatch.build(h[:, None], [1, 31, 5], [4, 0, 2], [False, False, True]),
    )
    before[2] = torch.nan

    def with_slots(h, *mixes, backend):
        states = before.to(h, copy=True)
        return *ops.token_shift(h, mixes, batch, states, backend=backend), states

    check_op(with_slots, [h, *vectors], False)
    previous, states = with_slots(h.double(), torch.ones_like(h[0]), backend="torch")
    expected = torch.cat(
        [before[[4, 0]], h[1:31], 0 * h[:1], h[32:36], h[31:32], before[1:2], h[36:], before[3:4], h[:1]]
    )
    torch.testing.assert_close(torch.cat([previous, states]), expected.double())
