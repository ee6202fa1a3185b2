import pytest
import torch
from transformers import generation

from tests.support.rule import check_op, each_device, everywhere, on_gpu
from twinpass import ops

# temperature, top_k, top_p, min_p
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


def columns(device="cpu"):
    temperature, top_k, top_p, min_p = torch.tensor(SETTINGS, device=device).T
    return temperature, top_k.int(), top_p, min_p


def random_keys(rows, device="cpu"):
    return torch.randint(-(2**31), 2**31, (rows, 2), device=device).int()


def vocabulary(device):
    return 151_936 if device == "cuda" else 2500


@everywhere
def test_cutoff_keeps_what_its_twin_keeps(device, dtype):
    logits = (3 * torch.randn(len(SETTINGS), vocabulary(device), device=device)).to(dtype)
    logits[:, 5] = -torch.inf
    logits[3] -= 30  # all negative
    kept = logits.float() >= ops.cutoff(logits, *columns(device), backend="triton")[:, None]
    assert torch.equal(kept, logits.double() >= ops.cutoff(logits.double(), *columns(device), backend="torch")[:, None])


def test_cutoff_twin_against_transformers():
    logits = 3 * torch.randn(len(SETTINGS), 500, dtype=torch.float64)
    kept = logits >= ops.cutoff(logits, *columns())[:, None]
    for row, own, (temperature, top_k, top_p, min_p) in zip(logits[:-1], kept, SETTINGS, strict=False):
        scores = generation.TopKLogitsWarper(top_k or 500)(None, row[None] / temperature)
        scores = generation.MinPLogitsWarper(min_p)(None, generation.TopPLogitsWarper(top_p)(None, scores))
        assert torch.equal(own, scores[0].isfinite())
    assert kept[-1].all()


@everywhere
@pytest.mark.parametrize("filtered", [False, True])
def test_sample_draws_what_its_twin_draws(device, dtype, filtered):
    logits = (2 * torch.randn(4 * len(SETTINGS), vocabulary(device), device=device)).to(dtype)
    settings, keys = [c.repeat(4) for c in columns(device)], random_keys(len(logits), device)
    lowest = ops.cutoff(logits, *settings, backend="torch") if filtered else None
    tokens = ops.sample(logits, settings[0], keys, lowest, backend="triton")
    assert torch.equal(tokens, ops.sample(logits.double(), settings[0], keys, lowest, backend="torch"))
    assert not torch.equal(tokens, logits.argmax(1).int())


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_ties_infinities_and_nan(device, backend):
    logits = torch.zeros(8, 5000, device=device)
    logits[0, [4500, 2100, 2101]] = 1
    logits[1:3] = -torch.inf
    logits[1:3, 4999] = -5
    logits[3:5, 3000] = torch.nan
    logits[5, 7] = torch.inf
    logits[6:] = -torch.inf
    temperature = torch.tensor([0.0, 0, 1, 0, 1, 1, 0, 1], device=device)
    tokens = ops.sample(logits, temperature, random_keys(8, device), backend=backend)
    assert tokens.tolist() == [2100, 4999, 4999, -1, -1, -1, -1, -1]


def assert_follows(tokens, probabilities):
    expected = probabilities.double() * len(tokens)
    chi_square = ((tokens.bincount(minlength=len(expected)) - expected).square() / expected).sum()
    assert abs(chi_square - len(expected)) < 4 * (2 * len(expected)) ** 0.5


def test_draws_follow_softmax_even_for_consecutive_keys():
    logits, rows = torch.randn(40), 100_000
    keys = torch.arange(rows).view(torch.int32).view(rows, 2)
    tokens = ops.sample(logits.expand(rows, -1), torch.full((rows,), 0.7), keys)
    assert_follows(tokens, (logits / 0.7).softmax(0))


@on_gpu
def test_draws_follow_softmax_over_a_large_vocabulary(device, dtype):
    logits = torch.randn(151_936, device=device).to(dtype)
    many, temperature = logits.repeat(2048, 1), torch.full((2048,), 0.8, device=device)
    tokens = torch.cat([ops.sample(many, temperature, random_keys(2048, device)) for _ in range(100)])
    order = logits.argsort()  # bins of tokens by likelihood, and by id
    assert_follows(order.argsort()[tokens] // 1187, (logits.double() / 0.8).softmax(0)[order].view(128, -1).sum(1))
    assert_follows(tokens // 128, (logits.double() / 0.8).softmax(0).view(-1, 128).sum(1))


@everywhere
def test_penalize(device, dtype):
    seen = torch.randint(0, 6, (4, 2500), device=device).int()
    slots = torch.tensor([2, -1, 0], device=device).int()
    penalties = torch.tensor([[1.3, 0.5, 0.25], [2, 1, 1], [0.8, -1, 0]], device=device)
    logits = torch.randn(3, 2500, device=device, dtype=dtype)
    check_op(lambda x, backend: ops.penalize(x, seen, slots, penalties, backend=backend), [logits], grad=False)


def test_penalize_twin_by_hand():
    seen = torch.tensor([[0, 1, 1, 2, 7]]).int()  # unseen; in the prompt (twice); generated once; both, three times
    logits, slots = torch.tensor([[4.0, 4, -4, 4, 4]] * 2), torch.tensor([0, -1]).int()
    result = ops.penalize(logits, seen, slots, torch.tensor([[2, 0.5, 0.25]] * 2))
    assert result.tolist() == [[4, 2, -8, 1.25, 0.75], [4, 4, -4, 4, 4]]
