"""The token shift's kernels against its twin. The models' tests hold the twin to the `rwkv` package."""

import pytest
import torch

from tests.support.rule import check_op, everywhere
from twinpass import ops


@everywhere
@pytest.mark.parametrize("mixes", [1, 6])
def test_token_shift(device, dtype, mixes):
    h = torch.randn(37, 72, device=device, dtype=dtype)
    mix_vectors = [torch.randn(72, device=device, dtype=dtype) for _ in range(mixes)]
    whole_batch = ops.StateBatch.whole([1, 31, 0, 5], heads=1, itemsize=2, device=h.device)

    def without_slots(h, *mixes, backend):
        return ops.token_shift(h, mixes, whole_batch, backend=backend)

    check_op(without_slots, [h, *mix_vectors])

    slot_batch = ops.StateBatch.build(h[:, None], counts=[1, 31, 5], slots=[4, 0, 2], fresh=[False, False, True])
    before = torch.randn_like(h[:5])
    before[2] = torch.nan  # the slot of the fresh sequence, which must not be read

    def with_slots(h, *mixes, backend):
        states = before.to(h, copy=True)
        return *ops.token_shift(h, mixes, slot_batch, states, backend=backend), states

    check_op(with_slots, [h, *mix_vectors], grad=False)

    # With a mix of ones, the result is the previous token.
    previous, after = with_slots(h.double(), torch.ones_like(h[0]), backend="torch")
    expected_previous = torch.stack([before[4], before[0], *h[1:31], torch.zeros_like(h[0]), *h[32:36]])
    expected_after = torch.stack([h[31], before[1], h[36], before[3], h[0]])
    torch.testing.assert_close(torch.cat([previous, after]), torch.cat([expected_previous, expected_after]).double())
