"""The sampling kernels against their twins, and the twins against transformers and the softmax."""

from functools import partial

import pytest
import torch
from transformers import generation

from tests.support.rule import check_op, each_device, everywhere, on_gpu
from twinpass import ops

# The temperature, top-k, top-p and min-p of each row. The last row is greedy.
SETTINGS = [
    (1, 0, 1, 0),
    (0.6, 20, 0.95, 0),
    (2, 1, 1, 0),
    (1, 0, 0.5, 0),
    (0.7, 0, 1, 0.1),
    (1.5, 50, 0.8, 0.02),
    (1, 10**6, 1e-9, 0),
    (1, 0, 1, 1),
    (0, 5, 0.5, 0.5),
]


def setting_tensors(device="cpu"):
    temperature, top_k, top_p, min_p = torch.tensor(SETTINGS, device=device).T
    return temperature, top_k.int(), top_p, min_p


def random_keys(rows, device="cpu"):
    return torch.randint(-(2**31), 2**31, (rows, 2), device=device).int()


def vocab_size(device):
    return 151_936 if device == "cuda" else 2500


@everywhere
def test_cutoff_keeps_what_its_twin_keeps(device, dtype):
    logits = (3 * torch.randn(len(SETTINGS), vocab_size(device), device=device)).to(dtype)
    logits[:, 5] = -torch.inf
    logits[3] -= 30  # all negative
    threshold = ops.cutoff(logits, *setting_tensors(device), backend="triton")
    twin_threshold = ops.cutoff(logits.double(), *setting_tensors(device), backend="torch")
    assert torch.equal(logits.float() >= threshold[:, None], logits.double() >= twin_threshold[:, None])


def test_cutoff_twin_against_transformers():
    logits = 3 * torch.randn(len(SETTINGS), 500, dtype=torch.float64)
    kept = logits >= ops.cutoff(logits, *setting_tensors())[:, None]
    for row, (temperature, top_k, top_p, min_p) in enumerate(SETTINGS[:-1]):
        scores = logits[row][None] / temperature
        scores = generation.TopKLogitsWarper(top_k or 500)(None, scores)
        scores = generation.TopPLogitsWarper(top_p)(None, scores)
        scores = generation.MinPLogitsWarper(min_p)(None, scores)
        assert torch.equal(kept[row], scores[0].isfinite())
    assert kept[-1].all()


@everywhere
@pytest.mark.parametrize("filtered", [False, True])
def test_sample_draws_what_its_twin_draws(device, dtype, filtered):
    logits = (2 * torch.randn(4 * len(SETTINGS), vocab_size(device), device=device)).to(dtype)
    temperature, top_k, top_p, min_p = (setting.repeat(4) for setting in setting_tensors(device))
    keys = random_keys(len(logits), device)
    threshold = ops.cutoff(logits, temperature, top_k, top_p, min_p, backend="torch") if filtered else None
    tokens = ops.sample(logits, temperature, keys, threshold, backend="triton")
    assert torch.equal(tokens, ops.sample(logits.double(), temperature, keys, threshold, backend="torch"))
    assert not torch.equal(tokens, logits.argmax(1).int())


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_ties_infinities_and_nan(device, backend):
    logits = torch.zeros(8, 5000, device=device)
    logits[0, [4500, 2100, 2101]] = 1  # a tie within a chunk, and across chunks
    logits[1:3] = -torch.inf
    logits[1:3, 4999] = -5  # the only finite logit of these rows
    logits[3:5, 3000] = torch.nan
    logits[5, 7] = torch.inf
    logits[6:] = -torch.inf
    temperature = torch.tensor([0.0, 0, 1, 0, 1, 1, 0, 1], device=device)
    tokens = ops.sample(logits, temperature, random_keys(8, device), backend=backend)
    assert tokens.tolist() == [2100, 4999, 4999, -1, -1, -1, -1, -1]


def assert_follows(tokens, probabilities):
    """Assert that the chi-squared statistic of the counts is within four standard deviations of its mean."""
    bins = len(probabilities)
    expected_counts = probabilities.double() * len(tokens)
    chi_square = ((tokens.bincount(minlength=bins) - expected_counts).square() / expected_counts).sum()
    assert abs(chi_square - bins) < 4 * (2 * bins) ** 0.5


def test_draws_follow_softmax_even_for_consecutive_keys():
    rows = 100_000
    logits = torch.randn(40)
    keys = torch.arange(rows).view(torch.int32).view(rows, 2)
    tokens = ops.sample(logits.expand(rows, -1), torch.full((rows,), 0.7), keys)
    assert_follows(tokens, (logits / 0.7).softmax(0))


@on_gpu
def test_draws_follow_softmax_over_a_large_vocabulary(device, dtype):
    logits = torch.randn(151_936, device=device).to(dtype)
    batch = logits.repeat(2048, 1)
    temperature = torch.full((2048,), 0.8, device=device)
    tokens = torch.cat([ops.sample(batch, temperature, random_keys(2048, device)) for _ in range(100)])
    probabilities = (logits.double() / 0.8).softmax(0)
    # The vocabulary is 128 * 1187. Tokens go into 128 bins by likelihood, and then into 1187 bins by id.
    by_likelihood = logits.argsort()
    ranks = by_likelihood.argsort()
    assert_follows(ranks[tokens] // 1187, probabilities[by_likelihood].view(128, -1).sum(1))
    assert_follows(tokens // 128, probabilities.view(-1, 128).sum(1))


@everywhere
def test_penalize(device, dtype):
    seen = torch.randint(0, 6, (4, 2500), device=device).int()
    slots = torch.tensor([2, -1, 0], device=device).int()
    penalties = torch.tensor([[1.3, 0.5, 0.25], [2, 1, 1], [0.8, -1, 0]], device=device)
    logits = torch.randn(3, 2500, device=device, dtype=dtype)
    check_op(partial(ops.penalize, seen=seen, slots=slots, penalties=penalties), [logits], grad=False)


def test_penalize_twin_by_hand():
    # One token is unseen, two are in the prompt, one was generated once, and one is in the prompt and came three times.
    seen = torch.tensor([[0, 1, 1, 2, 7]]).int()
    logits = torch.tensor([[4.0, 4, -4, 4, 4]] * 2)
    slots = torch.tensor([0, -1]).int()
    penalised = ops.penalize(logits, seen, slots, torch.tensor([[2, 0.5, 0.25]] * 2))
    assert penalised.tolist() == [[4, 2, -8, 1.25, 0.75], [4, 4, -4, 4, 4]]
