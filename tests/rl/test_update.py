"""What `PolicyUpdate` does beside computing the loss, which `test_against_trl.py` checks."""

import math
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from tests.support.adapters import randomise
from tests.support.episodes import (
    MAX_TOKENS,
    REWARD_WEIGHTS,
    REWARDS,
    TEMPERATURE,
    fixed_groups,
    flat,
    recording_update,
)
from tests.support.rule import error
from twinpass import load_model, lora
from twinpass.rl.learning.advantages import group_advantages
from twinpass.rl.learning.losses import LossSettings
from twinpass.rl.learning.micro_batches import TrainingEpisode, split_into_micro_batches
from twinpass.rl.learning.update import PolicyUpdate
from twinpass.train.optimiser import Optimiser
from twinpass.train.ranks import Ranks
from twinpass.train.reference import Reference

ADVANTAGES = group_advantages(REWARDS, REWARD_WEIGHTS)
NO_SIGNAL = torch.zeros_like(ADVANTAGES)
LR = 0.02


@pytest.fixture
def model(tiny):
    return load_model(tiny(), "float64", "cpu")


@pytest.fixture(scope="module")
def groups(tiny):
    return fixed_groups(load_model(tiny(), "float64", "cpu"))


def adam_update(model, ranks=None, **settings):
    ranks = ranks or Ranks(model.device)
    options = {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS}
    return PolicyUpdate(model, Optimiser(model, ranks=ranks), ranks, LossSettings(**settings), **options)


def weights_of(model):
    return flat({name: weight.detach() for name, weight in model.named_parameters()})


def record_passes(model):
    """Return a list that gets the number of tokens of each pass of the decoder, and whether it has gradients."""
    passes = []
    model.model.register_forward_pre_hook(lambda _, inputs: passes.append((len(inputs[0]), torch.is_grad_enabled())))
    return passes


def with_logprob(groups, group_number, number, logprob):
    """Return the groups with another logprob of the sampler's for the first token of one episode."""
    episodes = list(groups[group_number].episodes)
    episodes[number] = replace(episodes[number], logprobs=[logprob, *episodes[number].logprobs[1:]])
    return [*groups[:group_number], replace(groups[group_number], episodes=episodes), *groups[group_number + 1 :]]


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "cispo"])
def test_the_split_into_micro_batches_changes_nothing(tiny, groups, loss_type):
    results = []
    for micro_batch_tokens in (25, 1000):
        model = load_model(tiny(), "float64", "cpu")
        passes = record_passes(model)
        update, gradients = recording_update(model, micro_batch_tokens, loss_type=loss_type, num_iterations=2)
        results.append((asdict(update.update(groups, ADVANTAGES, LR)), flat(gradients[1])))
        assert max(num_tokens for num_tokens, _ in passes) <= micro_batch_tokens
    (split_metrics, split_gradient), (metrics, gradient) = results
    assert split_metrics == pytest.approx(metrics)
    assert error(split_gradient, gradient) < 1e-10


def test_one_pass_an_update_and_none_for_episodes_with_no_signal(model, groups):
    passes = record_passes(model)
    metrics = adam_update(model, num_iterations=2).update(groups, ADVANTAGES, 1e-3)
    # These are three prompts, each with the episodes that have an advantage, but for their last tokens.
    num_tokens = (7 + 4 + 11 + 0 + 7) + (11 + 8 + 11 + 5) + (5 + 9 + 2)
    assert passes == [(num_tokens, True)] * 2
    assert metrics.num_trained_episodes == 9
    assert metrics.logprob_gap < 1e-12
    assert metrics.kl is None


def test_the_gap_is_the_largest_before_any_update(model, groups):
    shifted = with_logprob(groups, 4, 3, groups[4].episodes[3].logprobs[0] + 0.25)
    update, _ = recording_update(model, 20, num_iterations=2)
    assert update.update(shifted, ADVANTAGES, LR).logprob_gap == pytest.approx(0.25)


@pytest.mark.parametrize("is_all_masked", [False, True])
def test_a_step_with_no_signal_still_measures_the_gap(model, groups, is_all_masked):
    groups = with_logprob(groups, 0, 1, groups[0].episodes[1].logprobs[0] - 0.5)
    if is_all_masked:
        groups = [replace(group, episodes=[replace(e, is_truncated=True) for e in group.episodes]) for group in groups]
    before = weights_of(model)
    passes = record_passes(model)
    update = adam_update(model, mask_truncated_completions=is_all_masked)
    metrics = update.update(groups, ADVANTAGES if is_all_masked else NO_SIGNAL, 1e-3)
    assert passes == [(7 + 4 + 11 + 0 + 7, False)]
    assert (metrics.loss, metrics.grad_norm, metrics.num_trained_episodes) == (0, 0, 0)
    assert metrics.logprob_gap == pytest.approx(0.5)
    assert 1 < metrics.entropy < math.log(model.config.vocab_size)
    assert torch.equal(weights_of(model), before)


def test_dropout_is_off_during_the_update(tiny):
    model = randomise(lora.add(load_model(tiny(), "float64", "cpu"), rank=2, dropout=0.5))
    groups = fixed_groups(model)
    metrics = adam_update(model.train(), beta=0.1).update(groups, ADVANTAGES, 1e-3)
    assert metrics.logprob_gap < 1e-12
    assert metrics.kl == 0
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("trained", ["all", "new adapter", "trained adapter"])
def test_the_reference_is_the_model_as_it_began(tiny, trained):
    model = load_model(tiny("qwen3_moe"), device="cpu")
    if trained != "all":
        lora.add(model, rank=2)
    if trained == "trained adapter":
        randomise(model)
    sequence = [[5, 6, 7, 8]]
    expected = model.token_logprobs(sequence)[0]
    reference = Reference(model)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    with reference.active() as reference_model:
        assert (reference_model is model) == (trained != "all")
        torch.testing.assert_close(reference_model.token_logprobs(sequence)[0], expected)
    assert error(model.token_logprobs(sequence)[0], expected) > 0.01


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("weight", "the output of model.layers.1.mlp.up_proj for completion 0 of the prompt at line 1"),
        ("gradient", "the gradient of model.layers.0.self_attn.k_proj.weight"),
        ("sampler", "one of the sampler's logprobs for completion 2 of the prompt at line 3"),
        ("advantage", "the advantage of completion 3 of the prompt at line 5"),
    ],
)
def test_a_value_that_is_not_finite_changes_no_weight_and_is_named(model, groups, fault, cause):
    advantages = ADVANTAGES.clone()
    if fault == "weight":
        model.model.layers[1].mlp.up_proj.weight.data[0, 0] = math.inf
    elif fault == "gradient":
        model.model.layers[0].self_attn.k_proj.weight.register_hook(lambda gradient: gradient * math.nan)
    elif fault == "sampler":
        groups = with_logprob(groups, 2, 2, math.nan)
    else:
        advantages[4, 3] = math.nan
    before = weights_of(model)
    with pytest.raises(FloatingPointError, match=f"changed no weight; .* is {cause}"):
        adam_update(model).update(groups, advantages, 1e-3)
    assert torch.equal(weights_of(model), before)


def test_advantages_must_match_the_groups(model, groups):
    with pytest.raises(ValueError, match="a number for each episode of each of the 5 groups"):
        adam_update(model).update(groups, ADVANTAGES.flatten(), 1e-3)


def test_micro_batches_keep_groups_whole_unless_they_are_too_large(groups):
    episodes = [
        TrainingEpisode(**vars(episode), prompt=group.prompt, advantage=1.0, group_number=group_number, number=number)
        for group_number, group in enumerate(groups)
        for number, episode in enumerate(group.episodes)
    ]
    micro_batches = split_into_micro_batches(episodes, token_budget=40, repeat_share=0)
    # The groups have 33, 25, 41, 15 and 27 tokens.
    numbers = ["".join(str(episode.group_number) for episode in batch.episodes) for batch in micro_batches]
    assert numbers == ["0000", "11113333", "222", "2", "4444"]
    assert len(split_into_micro_batches(episodes, token_budget=1, repeat_share=0)) == len(episodes)


def update_on_ranks(folder, ranks, shares):
    """Return the metrics and the gradients of updates in which this rank has its entry of each of the `shares`."""
    model = load_model(folder, "float64", "cpu")
    groups = fixed_groups(model, sampler_noise=0.05)
    update, gradients = recording_update(model, 30, ranks, loss_type="grpo", num_iterations=2)
    metrics = []
    for share in shares:
        numbers = share[ranks.rank]
        metrics.append(asdict(update.update([groups[number] for number in numbers], ADVANTAGES[numbers], LR)))
    return metrics, torch.cat([flat(step) for step in gradients])


# The ranks have unequal shares; one has no signal; one has no group; and neither has a signal.
SHARES = [([0], [1, 2, 3, 4]), ([1, 3], [0, 2, 4]), ([2, 4], []), ([], [1])]


@pytest.mark.integration
def test_two_ranks_with_uneven_shares_do_what_one_does(tiny, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", __file__]
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root), str(root / "src"), *sys.path])}
    subprocess.run([*command, tiny(), tmp_path], check=True, timeout=300, env=environment)
    joined_shares = [(first + second,) for first, second in SHARES]
    expected_metrics, expected_gradients = update_on_ranks(tiny(), Ranks(torch.device("cpu")), joined_shares)
    for rank in range(2):
        metrics, gradients, message = torch.load(tmp_path / f"{rank}.pt")
        assert metrics == [pytest.approx(step) for step in expected_metrics]
        assert error(gradients, expected_gradients) < 1e-10
        assert message.endswith("one of the sampler's logprobs for completion 1 of the prompt at line 3")


@pytest.mark.gpu
def test_an_update_on_the_gpu_repeats_and_never_waits_between_micro_batches(tiny, monkeypatch):
    accumulate_gradients = PolicyUpdate._accumulate_gradients

    def accumulate_without_waiting(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            accumulate_gradients(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    results = []
    for _ in range(2):
        model = randomise(lora.add(load_model(tiny(), "bfloat16", "cuda", exact=True), rank=8))
        update, gradients = recording_update(model, 40, beta=0.1, num_iterations=2)
        results.append((update.update(fixed_groups(model), ADVANTAGES, LR), flat(gradients[1])))
        monkeypatch.setattr(PolicyUpdate, "_accumulate_gradients", accumulate_without_waiting)
    (metrics, gradient), (repeated_metrics, repeated_gradient) = results
    assert metrics == repeated_metrics
    assert torch.equal(gradient, repeated_gradient)
    assert metrics.logprob_gap == 0
    assert metrics.kl > 0


def run_rank(folder, out):
    """Be one of the two processes of the test above. The last update meets a NaN on the second rank alone."""
    with Ranks.join("cpu") as ranks:
        metrics, gradients = update_on_ranks(folder, ranks, SHARES)
        model = load_model(folder, "float64", "cpu")
        groups = with_logprob(fixed_groups(model), 2, 1, math.nan)
        update = adam_update(model, ranks)
        with pytest.raises(FloatingPointError) as raised:
            update.update([groups[2 * ranks.rank]], ADVANTAGES[[2 * ranks.rank]], LR)
        torch.save((metrics, gradients, str(raised.value)), Path(out) / f"{ranks.rank}.pt")


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
