import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "printed"),
    [("chat", "log-probability -"), ("hidden_states", "1.00 The cat"), ("find_a_bug", "at model.layers.1.mlp.up_proj")],
)
def test_example(tiny, name, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(tiny())])
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert printed in capsys.readouterr().out
