"""A near-tie that goes the other way is a flip. A wrong choice is a bug."""

import copy

import pytest
import torch
from torch import nn

from twinpass import parity


class ToyRouter(nn.Module):
    """Routes each token to the two experts that `pick(scores[T, 8])` returns."""

    def __init__(self, pick):
        super().__init__()
        self.gate = nn.Linear(16, 8, bias=False)
        self.pick = pick

    def forward(self, x):
        scores = self.gate(x)
        chosen = self.pick(scores)
        return scores.softmax(1).gather(1, chosen), chosen


class ToyMoE(nn.Module):
    """A mixture of eight linear experts, with a residual."""

    def __init__(self, pick):
        super().__init__()
        self.router = ToyRouter(pick)
        self.weight = nn.Parameter(torch.randn(8, 16, 16) / 4)

    def forward(self, x):
        weights, chosen = self.router(x)
        return x + torch.einsum("tk,tkoi,ti->to", weights, self.weight[chosen], x)


def top_two(scores):
    return scores.topk(2).indices


def in_a_kernel(scores):
    """Pick the top two where torch does not see it, as a kernel would."""
    return torch.from_numpy((-scores.detach().double().numpy()).argsort(1)[:, :2].copy())


def make_models(pick, dtype=torch.float32):
    """Return a candidate whose first router uses `pick`, and its reference."""
    reference = nn.Sequential(ToyMoE(top_two), ToyMoE(top_two), nn.Linear(16, 4)).to(dtype)
    candidate = copy.deepcopy(reference)
    candidate[0].router.pick = pick
    return candidate, reference


def with_a_tie(reference):
    """Return inputs whose fourth row ties for second place but for rounding, and the expert that loses the tie."""
    x = torch.randn(12, 16).double()
    weight = reference[0].router.gate.weight.detach().double()
    second, third = (x[3] @ weight.T).topk(3).indices[1:]
    gap = weight[second] - weight[third]
    x[3] -= (x[3] @ gap) / (gap @ gap) * gap
    x = x.float()
    return x, (x[3].double() @ weight.T).topk(3).indices[2]


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("pick", [top_two, in_a_kernel])
def test_a_near_tie_is_a_flip(pick, backward):
    candidate, reference = make_models(pick)
    x, loser = with_a_tie(reference)
    candidate[0].router.pick = lambda scores: pick(scores + 3e-7 * (torch.arange(8) == loser))
    assert (candidate(x) - copy.deepcopy(reference).double()(x.double())).abs().max() > 1e-3
    report = parity.align(candidate, reference, x, backward=backward)
    report.raise_if_failed()
    assert next(row.name for row in report.rows if row.status == "flip") == "0.router"
    assert "with flips" in report.verdict


@pytest.mark.parametrize("pick", [top_two, in_a_kernel])
def test_a_wrong_choice_is_a_bug_even_beside_a_tie(pick):
    candidate, reference = make_models(lambda scores: pick(scores + 0.3 * (torch.arange(8) == 5)))
    assert parity.align(candidate, reference, with_a_tie(reference)[0]).first_failure == "0.router"


def test_a_bug_after_a_flip_is_found():
    candidate, reference = make_models(top_two)
    x, loser = with_a_tie(reference)
    candidate[0].router.pick = lambda scores: top_two(scores + 3e-7 * (torch.arange(8) == loser))
    candidate[0].weight.data *= 1.01
    assert [row.name for row in parity.align(candidate, reference, x).failures] == ["0"]


@pytest.mark.parametrize("pick", [top_two, in_a_kernel])
def test_bf16_flips_many_rows_and_raises_no_alarm(pick):
    runs_with_flips = 0
    for seed in range(5):
        torch.manual_seed(seed)
        report = parity.align(*make_models(pick, torch.bfloat16), torch.randn(400, 16).bfloat16(), backward=True)
        report.raise_if_failed()
        if any(row.status == "flip" for row in report.rows):
            runs_with_flips += 1
    assert runs_with_flips >= 3
