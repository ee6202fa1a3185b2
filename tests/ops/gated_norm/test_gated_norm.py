"""The gated RMS norm: the twin against transformers, and the kernels against the twin."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.rule import check_op, error, everywhere
from twinpass.ops.gated_norm import gated_rms_norm


def test_the_twin_agrees_with_transformers():
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

    reference = Qwen3_5RMSNormGated(24, eps=0.1)
    torch.nn.init.normal_(reference.weight)
    x, gate = torch.randn(2, 7, 3, 24)
    assert error(gated_rms_norm(x, gate, reference.weight, 0.1), reference(x, gate)) < 1e-6


@everywhere
@pytest.mark.parametrize("dim", [24, 128])
def test_kernels(device, dtype, dim):
    x = torch.randn(45, 3, dim, device=device, dtype=dtype)
    gate = torch.randn(45, 5, dim, device=device, dtype=dtype)[:, 1:4]  # a view, as a stacked projection gives
    check_op(partial(gated_rms_norm, eps=1e-6), [x, gate, torch.randn(dim, device=device, dtype=dtype)])


@everywhere
def test_a_token_has_the_same_bits_in_any_batch(device, dtype):
    x, gate = torch.randn(2, 45, 3, 128, device=device, dtype=dtype)
    weight = torch.randn(128, device=device, dtype=dtype)
    together = gated_rms_norm(x, gate, weight, 1e-6, backend="exact")
    assert torch.equal(gated_rms_norm(x[7:8], gate[7:8], weight, 1e-6, backend="exact"), together[7:8])
    unaligned_gate = F.pad(gate.flatten(1), (1, 2))[:, 1:-2].view(gate.shape)
    assert torch.equal(gated_rms_norm(x, unaligned_gate, weight, 1e-6, backend="exact"), together)


def test_bad_arguments_are_named():
    x = torch.randn(7, 3, 24)
    with pytest.raises(ValueError, match="x must be floats"):
        gated_rms_norm(x[0], x[0], x[0, 0], 1e-6)
    with pytest.raises(ValueError, match="gate"):
        gated_rms_norm(x, x[1:], x[0, 0], 1e-6)
    with pytest.raises(ValueError, match="weight"):
        gated_rms_norm(x, x, x[0], 1e-6)
