"""Advantages and losses on numbers that can be worked out by hand. `test_against_trl.py` has the general case."""

import math

import pytest
import torch

from twinpass.rl.learning.advantages import group_advantages, total_rewards
from twinpass.rl.learning.losses import BatchCounts, LossSettings, TokenLogprobs, episode_losses

NAN = math.nan


def test_a_missing_reward_is_left_out():
    rewards = [[[1, 2], [3, NAN], [NAN, NAN]]]
    assert total_rewards(rewards, [1, 2])[0].tolist() == pytest.approx([5, 3, NAN], nan_ok=True)
    assert group_advantages(rewards, [1, 2], scale_rewards="none").tolist() == [[1, -1, 0]]
    assert group_advantages(rewards, [1, 2], scale_rewards=False).tolist() == [[1, -1, 0]]
    assert LossSettings(scale_rewards=True) == LossSettings(scale_rewards="group")
    scaled = 1 / (math.sqrt(2) + 1e-4)
    assert group_advantages(rewards, [1, 2])[0].tolist() == pytest.approx([scaled, -scaled, 0])


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_have_no_advantage_at_all(scale, aggregation):
    rewards = torch.tensor([[0.1] * 7, [1e9 / 3] * 7, [NAN] * 6 + [2], [NAN] * 7, [0.3, 0.1, 0, 1, 0, 0, 7]]).double()
    options = {"scale_rewards": scale, "multi_objective_aggregation": aggregation}
    advantages = group_advantages(rewards[:, :, None], **options)
    assert advantages.count_nonzero(1).tolist() == [0, 0, 0, 0, 7]
    assert group_advantages([[[1.0]]], **options).tolist() == [[0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rewards": [[1.0, 2.0]]}, r"must be \[prompts, generations, functions\]"),
        ({"rewards": [[[0], [-math.inf]]]}, "infinite for completion 1 of prompt 0"),
        ({"rewards": [[[0], [1]]], "weights": [1, 2]}, "2 reward weights for 1 reward functions"),
        ({"rewards": [[[0], [1]]], "scale_rewards": "std"}, "scale_rewards must be one of group, batch, none"),
    ],
)
def test_bad_rewards(arguments, message):
    with pytest.raises(ValueError, match=message):
        group_advantages(**arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_type": "ppo"}, "loss_type must be one of dapo, grpo, dr_grpo, cispo, not 'ppo'"),
        ({"epsilon": -0.1}, "epsilon must be a number from 0 to 1"),
        ({"beta": NAN}, "beta must be a number"),
        ({"num_iterations": 0}, "num_iterations must be at least 1"),
        ({"mask_truncated_completions": "false"}, "must be True or False"),
        ({"delta": 1.1}, "delta must be a number from 1.2"),
        ({"loss_type": "cispo", "delta": 9}, "delta has no effect"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "would clip every token"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        LossSettings(**settings)


def one_token_losses(ratios, advantages, **settings):
    """Return the losses of episodes of one token with these ratios, and the losses' slopes in the logprobs."""
    current = torch.tensor(ratios, dtype=torch.float64).log().float()[:, None].requires_grad_()
    zeros = torch.zeros_like(current)
    logprobs = TokenLogprobs(current, old=zeros, sampler=zeros, reference=None, mask=zeros == 0)
    counts = BatchCounts(episodes=len(ratios), tokens=1, max_tokens=1)
    losses = episode_losses(logprobs, torch.tensor(advantages), counts, LossSettings(**settings))
    return losses, torch.autograd.grad(losses.loss.sum(), current)[0][:, 0].tolist()


def test_a_ratio_is_clipped_only_where_it_has_moved_the_way_of_the_advantage():
    losses, slopes = one_token_losses([0.5, 2, 0.5, 2], [1.0, 1.0, -1.0, -1.0], epsilon_high=0.5)
    assert losses.loss.tolist() == pytest.approx([-0.5, -1.5, 0.8, 2])
    assert slopes == pytest.approx([-0.5, 0, 0, 2])
    assert losses.num_clipped.tolist() == [0, 1, 1, 0]


def test_a_clipped_ratio_may_overflow():
    losses, slopes = one_token_losses([1e60, 1e60], [1.0, -1.0], delta=4)
    assert losses.loss.tolist() == pytest.approx([-1.2, 4])
    assert slopes == [0, 0]


def test_by_default_a_small_gap_on_every_token_of_a_long_episode_keeps_its_gradient():
    zeros = torch.zeros(1, 4000)
    logprobs = TokenLogprobs(zeros, old=zeros, sampler=zeros + 0.005, reference=None, mask=zeros == 0)
    counts = BatchCounts(episodes=1, tokens=4000, max_tokens=4000)
    assert episode_losses(logprobs, torch.ones(1), counts, LossSettings()).loss.item() == pytest.approx(-1, abs=0.01)
