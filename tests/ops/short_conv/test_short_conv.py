"""The short convolution: the twin against torch's convolution, and the kernels against the twin."""

from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import check_op, error, everywhere
from twinpass import ops
from twinpass.ops.gated_delta import DeltaBatch
from twinpass.ops.short_conv import short_conv_packed


def whole(x, weight, *, lengths, backend):
    return ops.short_conv(x[None], weight, cu_seqlens=[0, *accumulate(lengths)], backend=backend)[0]


@pytest.mark.parametrize("width", [1, 3, 4])
def test_the_twin_is_a_causal_depthwise_convolution(width):
    lengths = [2, 9, 1, 9]
    x = torch.randn(sum(lengths), 5, dtype=torch.float64)
    weight = torch.randn(5, width, dtype=torch.float64)
    expected = [F.conv1d(F.pad(part.T, (width - 1, 0)), weight[:, None], groups=5).T for part in x.split(lengths)]
    assert error(whole(x, weight, lengths=lengths, backend="torch"), F.silu(torch.cat(expected))) < 1e-12


@everywhere
@pytest.mark.parametrize(("width", "channels"), [(4, 320), (3, 21)])
def test_kernels_on_packed_sequences(device, dtype, width, channels):
    lengths = [2, 0, 63, 1, 10]
    x = torch.randn(sum(lengths), channels + 16, device=device, dtype=dtype)[:, :channels]
    check_op(partial(whole, lengths=lengths), [x, torch.randn(channels, width, device=device, dtype=dtype)])


@everywhere
@pytest.mark.parametrize("backend", ["torch", "exact"])
def test_any_steps_give_the_bits_of_whole_sequences(device, dtype, backend):
    steps = [(1, 20), (2, 1), (1, 1), (18, 3), (3, 1), (1, 1), (2, 1)]
    x = torch.randn(2, 28, 320, device=device, dtype=dtype)
    weight = torch.randn(320, 4, device=device, dtype=dtype)
    expected = ops.short_conv(x, weight, backend=backend)
    conv_state = x.new_full((3, 4, 320), torch.nan)
    earlier = [0, 0]
    for counts in steps:
        rows = [slice(start, start + count) for start, count in zip(earlier, counts, strict=True)]
        batch = DeltaBatch.build(counts, earlier, [2, 0], device)
        output = short_conv_packed(
            torch.cat([x[0, rows[0]], x[1, rows[1]]]), weight, batch, conv_state, backend=backend
        )
        assert torch.equal(output, torch.cat([expected[0, rows[0]], expected[1, rows[1]]]))
        earlier = [span.stop for span in rows]


def test_bad_arguments_are_named():
    batch = DeltaBatch.build([3], [0], [1], "cpu")
    x = torch.randn(3, 5)
    with pytest.raises(ValueError, match=r"\[batch, tokens, channels\]"):
        ops.short_conv(x, torch.randn(5, 4))
    with pytest.raises(ValueError, match="width must be from 1 to 8"):
        short_conv_packed(x, torch.randn(5, 9), batch)
    with pytest.raises(ValueError, match="weight"):
        short_conv_packed(x, torch.randn(6, 4), batch)
    with pytest.raises(ValueError, match="conv_state"):
        short_conv_packed(x, torch.randn(5, 4), batch, torch.zeros(1, 4, 5))
    with pytest.raises(ValueError, match="earlier tokens need a conv_state"):
        short_conv_packed(x, torch.randn(5, 4), DeltaBatch.build([3], [2], [0], "cpu"))
    with pytest.raises(ValueError, match="no gradient"):
        short_conv_packed(x.requires_grad_(), torch.randn(5, 4), batch, torch.zeros(2, 4, 5))
