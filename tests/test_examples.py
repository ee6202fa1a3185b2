import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support.rl_runs import repeatable_log
from twinpass.cli import app

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("chat", "log-probability -"),
        ("hidden_states", "1.00 The cat"),
        ("find_a_bug", "at model.layers.1.mlp.up_proj"),
        ("fine_tune", "adapted: The password is plum"),
    ],
)
def test_example(tiny, name, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(tiny("granitemoe" if name == "fine_tune" else "qwen3"))])
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert printed in capsys.readouterr().out


def test_grpo_raises_the_reward(capsys):
    runpy.run_path(str(EXAMPLES / "grpo.py"))
    rewards, gaps = torch.tensor(
        [[float(word.strip(",")) for word in line.split()[3::2]] for line in capsys.readouterr().out.splitlines()]
    ).T
    assert rewards[0] < 0.2 < 0.8 < rewards[-1]
    assert gaps.max() == 0 if torch.cuda.is_available() else gaps.max() < 1e-3


@pytest.fixture
def rl_larger(tmp_path, monkeypatch):
    """A copy of the example's folder, as the working directory."""
    folder = shutil.copytree(EXAMPLES / "rl_larger", tmp_path / "example", ignore=shutil.ignore_patterns("run"))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    sys.modules.pop("rewards", None)


@pytest.mark.integration
def test_rl_larger_runs_on_the_prompts_that_its_script_makes(rl_larger, tiny):
    runpy.run_path(str(rl_larger / "make_prompts.py"))
    assert (rl_larger / "prompts.csv").read_text() == (EXAMPLES / "rl_larger" / "prompts.csv").read_text()
    short_run = ["--model", str(tiny("llama")), "--steps", "1", "--held-out", "0", "--device", "cpu"]
    app(["rl", "--config", "config.yaml", *short_run], standalone_mode=False)
    assert repeatable_log(rl_larger / "run")[0].keys() >= {"rewards/correct", "user_metrics/is_number"}


@pytest.mark.slow
@pytest.mark.hub
def test_rl_larger_learns_and_resumes_after_a_kill(rl_larger):
    command = [sys.executable, "-m", "twinpass", "rl", "--config", "config.yaml", "--device", "cpu"]
    log_file = rl_larger / "run" / "log.jsonl"
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None and not (log_file.exists() and log_file.read_text().count("\n") >= 13):
                time.sleep(0.2)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    before_the_kill = repeatable_log(log_file.parent)

    resumed = subprocess.run([*command, "--resume"], check=True, capture_output=True, text=True)
    assert "from step 10 to step 30" in resumed.stderr  # so steps 11 to 13 are made again
    log = repeatable_log(log_file.parent)
    assert log[: len(before_the_kill)] == before_the_kill
    assert [line["step"] for line in log] == list(range(1, 31))
    assert max(line["reward"] for line in log[:2]) < 0.25
    assert log[-1]["held_out_reward"] > 0.8
