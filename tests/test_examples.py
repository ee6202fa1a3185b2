import runpy
import sys
from pathlib import Path

import pytest
import torch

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
