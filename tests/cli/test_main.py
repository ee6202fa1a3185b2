"""What all commands share, and how the package is installed."""

import logging
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.files import FakeHub

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_version(twinpass):
    assert twinpass("--version") == (0, f"twinpass {PROJECT['version']}\n", "")


def test_the_librarys_messages_go_to_stderr_once(twinpass, monkeypatch):
    def merge_and_save(*_, **__):
        for level in (logging.DEBUG, logging.INFO, logging.WARNING):
            logging.getLogger("twinpass.lora").log(level, "level %d", level)

    monkeypatch.setattr("twinpass.lora.merge_and_save", merge_and_save)
    for _ in range(2):
        assert twinpass("merge", "adapter", "--out", "out") == (0, "", "level 20\nWarning: level 30\n")


@pytest.mark.parametrize("command", [["align", "--decode-steps", 1], ["gradcheck", "--only", "model.norm"]])
def test_the_checks_take_a_revision(twinpass, tiny, tmp_path, monkeypatch, command):
    FakeHub(tmp_path, monkeypatch).push("someone/model", tiny(), branch="v2")
    assert twinpass(*command, "someone/model", "--device", "cpu", "--revision", "v2")[0] == 0


@pytest.mark.parametrize("system", ["Linux", "Darwin"])
def test_only_linux_installs_what_needs_triton(system):
    extras = PROJECT["optional-dependencies"].values()
    requirements = [Requirement(line) for lines in (PROJECT["dependencies"], *extras) for line in lines]
    installed = {
        each.name for each in requirements if not each.marker or each.marker.evaluate({"platform_system": system})
    }
    need_triton = {"triton", "liger-kernel", "flash-linear-attention"}
    assert installed & need_triton == (need_triton if system == "Linux" else set())
    assert installed >= {"torch", "peft"}


@pytest.mark.parametrize(
    ("module", "arguments", "packages"),
    [
        ("run", ["train", "--model", "m", "--data", "d", "--out", "o", "--steps", 1], "datasets tensorboard xxhash"),
        ("preview", ["train", "--model", "m", "--data", "d", "--dry-run"], "datasets"),
        ("exporting", ["export", "run", "--out", "o"], "xxhash"),
    ],
)
def test_what_training_lacks_is_installed_by_its_own_name(twinpass, monkeypatch, module, arguments, packages):
    monkeypatch.setattr(import_module(f"twinpass.train.{module}"), "find_spec", lambda name: None)
    assert twinpass(*arguments)[2].endswith(f"run pip install {packages}\n")


def test_a_missing_matplotlib_is_installed_by_its_own_name(twinpass, tmp_path, monkeypatch):
    monkeypatch.setattr("twinpass.parity.report.report.find_spec", lambda name: None)
    assert twinpass("check", "--plot", tmp_path / "plot.png")[2].endswith("run pip install matplotlib\n")
