"""A run of `grpo` that is killed, or whose reward fails, goes on to the same rewards, on one process or on two."""

import itertools
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor

from tests.support.rl_runs import PROMPTS, SMALL, even_share, first_token, flags, repeatable_log, write_prompts
from tests.support.rule import error
from tests.support.runs import Killed, kill_at, torchrun, weights
from twinpass.rl import RewardError, grpo
from twinpass.rl.sampling.policy import Policy
from twinpass.train import train
from twinpass.train.optimiser import Optimiser
from twinpass.train.reference import Reference

ROOT = Path(__file__).parents[2]
# With two updates on a batch and a KL term, a resumed run also needs Adam's count of steps and the first weights.
RUN = SMALL | {"save_every": 2, "num_iterations": 2, "beta": 0.5, "eval_every": 3, "held_out": 0.2}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(num_hidden_layers=1)


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    """The folder of a run of four steps that nothing has interrupted."""
    out = tmp_path_factory.mktemp("finished")
    grpo(model, PROMPTS, out, 4, reward=first_token, **RUN)
    return out


def assert_same_run(out, finished):
    assert repeatable_log(out) == repeatable_log(finished)
    assert torch.equal(weights(out), weights(finished))


@pytest.mark.parametrize(
    "stride", [pytest.param(25, marks=pytest.mark.integration), pytest.param(1, marks=pytest.mark.slow)]
)
def test_a_kill_at_any_operation_on_files(model, finished, tmp_path, monkeypatch, stride):
    for moment in range(0, 200, stride):
        out = tmp_path / str(moment)
        with monkeypatch.context() as patch:
            kill_at(patch, moment)
            try:
                grpo(model, PROMPTS, out, 4, reward=first_token, **RUN)
                break
            except Killed:
                pass
        grpo(model, PROMPTS, out, 4, reward=first_token, resume=True, **RUN)
        assert_same_run(out, finished)
    assert 25 < moment < 175


KILLING_REWARD = """
import os, signal

def first_token(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return [token_ids[0] / 256 for token_ids in completion_ids]
"""


@pytest.mark.integration
def test_a_real_kill_of_the_command(model, finished, tmp_path):
    (tmp_path / "killing.py").write_text(KILLING_REWARD)
    options = RUN | {"model": model, "data": write_prompts(tmp_path / "prompts.jsonl"), "out": tmp_path / "run"}
    command = [sys.executable, "-m", "twinpass", "rl", *flags(steps=4, reward="killing:first_token", **options)]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    assert subprocess.run(command, cwd=tmp_path, env=environment).returncode == -signal.SIGKILL
    assert [record.step for record in grpo(steps=4, reward=first_token, resume=True, **options)] == [3, 4]
    assert_same_run(tmp_path / "run", finished)


@pytest.mark.parametrize(
    ("fault", "failing_call", "saved_step"),
    [(lambda count: 1 / 0, 2, 1), (lambda count: [math.nan] * count, 5, 3), (lambda count: [1.0], 4, 3)],
    ids=["raises", "nan", "in an evaluation"],
)
def test_a_reward_that_fails_loses_no_step(model, finished, tmp_path, caplog, fault, failing_call, saved_step):
    calls = []

    def faulty(completion_ids, **_):
        calls.append(None)
        return fault(len(completion_ids)) if len(calls) == failing_call else first_token(completion_ids)

    faulty.__name__ = "first_token"
    with pytest.raises(RewardError, match="first_token"):
        grpo(model, PROMPTS, tmp_path, 4, reward=faulty, **RUN)
    assert f"Step {saved_step} is saved" in caplog.text
    assert grpo(model, PROMPTS, tmp_path, 4, reward=first_token, resume=True, **RUN)[0].step == saved_step + 1
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize("best_step", [2, pytest.param(3, marks=pytest.mark.integration)])
def test_a_failed_evaluation_is_made_on_resuming_and_may_be_the_best(model, tmp_path, best_step):
    failing_steps = []

    def judge(completion_ids, number, trainer_state, **_):
        if number[0] >= 0:
            return first_token(completion_ids)
        if trainer_state.global_step in failing_steps:
            raise ConnectionError("the judge is down")
        return [random.random() / 2 - abs(trainer_state.global_step - best_step) for _ in number]

    options = SMALL | {"reward": judge, "batch_size": 1, "keep_best": True, "keep_checkpoints": 1, "eval_every": 1}
    options |= {"model": model, "data": PROMPTS, "steps": 3, "eval_data": [{"prompt": "Other", "number": -1}]}
    grpo(out=tmp_path / "whole", **options)
    failing_steps.append(best_step)
    for _ in range(2):
        with pytest.raises(RewardError, match="the judge is down"):
            grpo(out=tmp_path / "run", resume=True, **options)
    failing_steps.clear()
    grpo(out=tmp_path / "run", resume=True, **options)

    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert {path.name for path in tmp_path.glob("run/checkpoints/*")} == {f"step-{best_step}", "step-3"}
    curve = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("held_out_reward")
    assert [point.step for point in curve] == [1, 2, 3]
    failing_steps.append(3)
    assert grpo(out=tmp_path / "run", resume=True, **options) == []  # A step that has its result is left alone.


@pytest.mark.parametrize(
    ("owner", "method", "failing_call", "saved_step"),
    [
        pytest.param(Policy, "generate", 2, 1, id="in sampling"),
        pytest.param(Policy, "generate", 4, 3, id="in an evaluation", marks=pytest.mark.integration),
        pytest.param(Reference, "active", 2, 1, id="in the reference", marks=pytest.mark.integration),
        pytest.param(Tensor, "backward", 3, 1, id="in a step's first update"),
        pytest.param(Tensor, "backward", 4, None, id="in its second"),
        pytest.param(Optimiser, "_copy_masters_to_weights", 3, None, id="in Adam", marks=pytest.mark.integration),
    ],
)
def test_running_out_of_memory_saves_the_last_step_unless_a_weight_has_changed(
    model, finished, tmp_path, monkeypatch, owner, method, failing_call, saved_step
):
    original = getattr(owner, method)
    calls = itertools.count(1)

    def failing(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    monkeypatch.setattr(owner, method, failing)
    with pytest.raises(torch.OutOfMemoryError, match="ran out of memory"):
        grpo(model, PROMPTS, tmp_path, 4, reward=first_token, **RUN)
    assert max((int(path.name[-1]) for path in tmp_path.glob("checkpoints/*")), default=None) == saved_step
    if saved_step:
        grpo(model, PROMPTS, tmp_path, 4, reward=first_token, resume=True, **RUN)
        assert_same_run(tmp_path, finished)


def test_weights_that_cannot_be_sampled_from_are_not_saved(model, tmp_path):
    with pytest.raises(FloatingPointError, match="in step 2, the logits are not finite"):
        grpo(model, PROMPTS, tmp_path, 3, first_token, **SMALL | {"lr": 1e30})
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_random_reward_resumes_to_the_same_values_and_the_caller_keeps_its_generators(model, tmp_path):
    def dice(prompts, **_):
        return [random.random() + np.random.rand() + torch.rand(()).item() for _ in prompts]

    caller_state = random.getstate()
    whole = grpo(model, PROMPTS, tmp_path, 2, dice, save_every=1, **SMALL)
    assert random.getstate() == caller_state
    shutil.rmtree(tmp_path / "checkpoints/step-2")
    (resumed,) = grpo(model, PROMPTS, tmp_path, 2, dice, resume=True, **SMALL)
    assert whole[0].reward != whole[1].reward == resumed.reward


@pytest.mark.integration
def test_a_run_resumes_at_the_end_of_an_epoch_and_each_epoch_has_every_prompt_once(model, tmp_path):
    numbers = []

    def noting(completion_ids, number, **_):
        numbers.extend(number[:: SMALL["num_generations"]])
        return first_token(completion_ids)

    assert len(grpo(model, PROMPTS, tmp_path, reward=noting, epochs=1, **SMALL)) == 3
    assert len(grpo(model, PROMPTS, tmp_path, reward=noting, epochs=2, resume=True, **SMALL)) == 3
    assert numbers[:7] != numbers[7:]
    assert sorted(numbers[:7]) == sorted(numbers[7:]) == list(range(7))


def test_a_run_resumes_only_as_it_began(model, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    arguments = RUN | {"model": model, "data": PROMPTS, "out": out, "steps": 5, "reward": first_token}
    for changes, message in [
        ({"resume": False}, "pass --resume"),
        ({"reward": even_share}, r"reward=\['first_token'\], not \['even_share'\]"),
        ({"reward_weights": [2]}, "reward_weights="),
        ({"temperature": 0.5}, "temperature=1.0, not 0.5"),
        ({"num_generations": 2}, "num_generations=4, not 2"),
        ({"loss_type": "cispo"}, "loss_type=dapo, not cispo"),
        ({"eval_data": [{"prompt": "Other"}]}, "held out 1 record .* without eval_data or eval_split"),
        ({"data": [prompt | {"number": 0} for prompt in PROMPTS]}, "data has changed"),
    ]:
        with pytest.raises(ValueError, match=message):
            grpo(**arguments | {"resume": True} | changes)
    with pytest.raises(ValueError, match="objective=grpo, not sft"):
        train(model, [{"text": "Text"}], out, 5, resume=True, device="cpu")
    assert {file: file.read_bytes() for file in out.rglob("*") if file.is_file()} == before

    train(model, [{"text": "Text"}], out, 1, overwrite=True, lora_rank=2, seq_len=8, batch_size=1, device="cpu")
    assert (out / "notes.txt").read_text() == "mine"
    assert [path.name for path in out.glob("checkpoints/*")] == ["step-1"]
    with pytest.raises(ValueError, match="objective=sft, not grpo"):
        grpo(**arguments, resume=True)


@pytest.mark.integration
def test_the_adapter_that_a_kl_term_refers_to_must_not_change(model, tmp_path):
    for seed in (0, 1):
        grpo(model, PROMPTS, tmp_path / str(seed), 1, reward=first_token, lora_rank=2, seed=seed, **SMALL)
    options = SMALL | {"reward": first_token, "beta": 0.1}
    grpo(model, PROMPTS, tmp_path / "run", 1, adapter=tmp_path / "0", **options)
    with pytest.raises(ValueError, match="reference adapter has changed"):
        grpo(model, PROMPTS, tmp_path / "run", 2, adapter=tmp_path / "1", resume=True, **options)


def some_without_signal(completion_ids, number, trainer_state, **_):
    """Give no signal to most prompts, and fail on the second of two processes if the environment asks for it."""
    if os.environ.get("FAILS") and os.environ["RANK"] == "1" and trainer_state.global_step == 1:
        raise KeyError("only here")
    return [score * (value % 3 == 0) for score, value in zip(first_token(completion_ids), number, strict=True)]


TWO_PROCESSES = """
import json, os, sys, pytest, torch.distributed
from pathlib import Path
from unittest import mock
from tests.support.rl_runs import repeatable_log
from twinpass.rl import RewardError, grpo
from twinpass.rl.sampling.policy import Policy
from twinpass.rl.learning.update import PolicyUpdate
torch.distributed.init_process_group("gloo")
options = json.loads(sys.argv[1])
os.environ["FAILS"] = "1"
with pytest.raises(RewardError, match="only here"):
    grpo(**options)
del os.environ["FAILS"]

# The second process runs out of memory: in the update of step 3, and then as it samples for step 5.
def fail_on_second(owner, method, step):
    original = getattr(owner, method)
    def failing(*args, **kwargs):
        if os.environ["RANK"] == "1" and len(repeatable_log(Path(options["out"]))) == step - 1:
            raise torch.OutOfMemoryError("only here")
        return original(*args, **kwargs)
    with mock.patch.object(owner, method, failing), pytest.raises(torch.OutOfMemoryError, match="only here"):
        grpo(**options, resume=True)
    assert Path(options["out"], f"checkpoints/step-{step - 1}").is_dir()

options["save_every"] = 100
fail_on_second(PolicyUpdate, "_score_with_reference", step=3)
fail_on_second(Policy, "generate", step=5)
assert grpo(**options, resume=True)[0].step == 5
torch.distributed.destroy_process_group()
"""


@pytest.mark.integration
def test_two_processes_make_the_steps_of_one_and_fail_together(model, tmp_path, monkeypatch):
    """The batches of 3, 3 and 1 prompts divide unevenly, and leave one process with no signal, or with no prompt."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # for the script's imports of tests.support
    options = RUN | {"model": str(model), "data": PROMPTS, "epochs": 2, "held_out": 0, "scale_rewards": "batch"}
    options |= {"eval_data": [{"prompt": "Other", "number": 0}], "reward": "tests.rl.test_resume:some_without_signal"}
    grpo(out=tmp_path / "one", **options)
    (tmp_path / "script.py").write_text(TWO_PROCESSES)
    torchrun(tmp_path / "script.py", json.dumps(options | {"out": str(tmp_path / "two")}))
    for two, one in zip(repeatable_log(tmp_path / "two"), repeatable_log(tmp_path / "one"), strict=True):
        assert two == pytest.approx(one, rel=1e-3, abs=1e-5)
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-3
