"""A run removes only what it wrote, resumes only from what is whole and its own, and says so when it cannot."""

import errno
import json
import os
import re
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.checkpoints import TEMPLATE, edit_json, save_tiny
from tests.support.runs import Killed, kill_at, logged, weights
from twinpass.train import train
from twinpass.train.trainer import Trainer

OPTIONS = {"batch_size": 2, "seq_len": 16, "lr": 3e-3, "save_every": 1, "device": "cpu", "quiet": True}
RELEASE = Path(__file__).parents[1] / "release/215acac"
USERS_FILES = (
    *("model.safetensors.bak", "model-old.safetensors", ".saving-notes", "checkpoints/keep/state.json"),
    *("checkpoints/step-2/notes.txt", "checkpoints/step-2/mine.safetensors", "checkpoints/step-77/notes.txt"),
    *("tensorboard/plot.png", "tensorboard/events.out.tfevents.1.another.tool"),
)


@pytest.fixture(scope="module")
def base(tiny):
    return tiny(num_hidden_layers=1)


@pytest.fixture(scope="module")
def text():
    return RELEASE / "prose.txt"


@pytest.fixture(scope="module")
def finished(base, text, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(base, text, out, 3, **OPTIONS)
    return out


@pytest.fixture
def run(finished, tmp_path):
    """A finished run of three steps, with checkpoints of the last two, that the test may change."""
    return shutil.copytree(finished, tmp_path / "my run")


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != ".lock"]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def add_users_files(folder):
    for name in USERS_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")


def users_files(folder):
    return {name for name, content in contents(folder).items() if content == b"mine"}


def saved_steps(folder):
    return sorted(int(file.parent.name[5:]) for file in folder.glob("checkpoints/step-*/state.json"))


def zero_second_half(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def release_run(name, tmp_path):
    """Return the arguments of `train` for a copy of a run of format 1, and the losses that its last steps had."""
    stored = json.loads((RELEASE / "expected.json").read_text())["runs"][name]
    out = shutil.copytree(RELEASE / "runs" / name, tmp_path / "old")
    arguments = {"model": RELEASE / stored["model"], "data": RELEASE / "prose.txt", "out": out, "steps": 4}
    return arguments | stored["options"], stored["losses"]


@pytest.mark.parametrize("mode", ["resume", "overwrite"])
def test_a_users_files_outlive_the_run(base, text, run, mode):
    add_users_files(run)
    train(base, text, run, 5, **OPTIONS, **{mode: True})
    assert users_files(run) == set(USERS_FILES)
    assert saved_steps(run) == [4, 5]
    assert sorted(file.name for file in (run / "checkpoints/step-2").iterdir()) == ["mine.safetensors", "notes.txt"]
    assert len(list(run.glob("tensorboard/events*"))) == 1 + (2 if mode == "resume" else 1)


def test_a_users_tensors_in_a_checkpoint_are_not_read(base, text, run):
    save_file({"weight/model.norm.weight": torch.zeros(3)}, run / "checkpoints/step-3/mine.safetensors")
    assert len(train(base, text, run, 4, resume=True, **OPTIONS)) == 1


def test_overwriting_format_1_takes_exact_names(tmp_path):
    arguments, _ = release_run("lora", tmp_path)
    add_users_files(arguments["out"])
    train(**arguments | {"steps": 1}, overwrite=True)
    assert users_files(arguments["out"]) == set(USERS_FILES)
    assert saved_steps(arguments["out"]) == [1]


@pytest.mark.parametrize("mode", ["resume", "overwrite"])
@pytest.mark.parametrize("content", ['{"name": "sweep"}', '{"format": 1}', '{"format": 2, "files": []}', "[]", ""])
def test_another_tools_folder_is_refused(base, text, tmp_path, content, mode):
    (tmp_path / "run.json").write_text(content)
    (tmp_path / "config.json").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="another tool's"):
        train(base, text, tmp_path, 1, **OPTIONS, **{mode: True})
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "vocab.json", "chat_template.json", "checkpoints/step-9/state.json"]
)
def test_a_users_file_with_one_of_our_names_stops_the_run_at_once(base, text, run, name):
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_text("mine")
    before = contents(run)
    with pytest.raises(ValueError, match=f"{name} is in the way"):
        train(base, text, run, 9, overwrite=True, **OPTIONS)
    assert contents(run) == before


def test_a_run_never_removes_its_inputs(base, text, run, tmp_path):
    links = tmp_path / "links"
    links.mkdir()
    for file in run.glob("*.*"):
        (links / file.name).symlink_to(file)
    before = contents(run)
    for name, location in [
        ("model", links),
        ("model", run / "config.json"),
        ("tokenizer", run / "checkpoints/step-3/setup"),
        ("chat_template", run / "chat_template.jinja"),
        ("data", [text, run / "log.jsonl"]),
        ("data", run / "checkpoints"),
        ("eval_data", run / "*.jsonl"),
    ]:
        with pytest.raises(ValueError, match=f"the {name.replace('_', ' ')} is in"):
            train(**{"model": base, "data": text, "out": run, "steps": 1, name: location}, overwrite=True, **OPTIONS)
    assert contents(run) == before


def test_a_run_resumes_though_its_datas_pattern_matches_its_log(base, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "The quick brown fox"}\n' * 5)
    pattern = tmp_path / "**/*.jsonl"
    train(base, pattern, tmp_path / "run", 1, **OPTIONS)
    assert [record.step for record in train(base, pattern, tmp_path / "run", 2, resume=True, **OPTIONS)] == [2]


@pytest.mark.parametrize("last_line", [b'{"step": 4, "loss": 1.0}\n', b'{"step": 4, "lo', b"\0\0\n"])
def test_a_log_without_its_first_lines_gets_no_step_twice(base, text, run, last_line):
    lines = (run / "log.jsonl").read_bytes().splitlines(keepends=True)
    (run / "log.jsonl").write_bytes(lines[-1] + last_line)
    train(base, text, run, 4, resume=True, **OPTIONS)
    assert logged(run, "step") == [3, 4]


def test_a_model_that_the_user_keeps_among_the_checkpoints_can_be_the_base(base, text, run):
    best = shutil.copytree(base, run / "checkpoints/best")
    train(best, text, run, 1, overwrite=True, **OPTIONS)
    assert contents(best) == contents(base)


def test_a_checkpoint_that_was_put_away_or_put_back_is_not_removed(base, text, run, tmp_path):
    archived = (run / "checkpoints/step-2").rename(tmp_path / "archived")
    (run / "checkpoints/step-2").symlink_to(archived)
    backup = shutil.copytree(run / "checkpoints/step-3", tmp_path / "backup")
    before = contents(archived)
    train(base, text, run, 5, resume=True, **OPTIONS)
    assert contents(archived) == before
    shutil.copytree(backup, run / "checkpoints/step-3")
    train(base, text, run, 6, resume=True, **OPTIONS)
    assert saved_steps(run) == [2, 3, 5, 6]


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_while_overwriting_harms_nothing(base, text, finished, tmp_path, monkeypatch, stride):
    options = OPTIONS | {"lora_rank": 2, "keep_checkpoints": 1}
    train(base, text, tmp_path / "whole", 2, **options)
    for moment in range(0, 400, stride):
        out = shutil.copytree(finished, tmp_path / str(moment))
        add_users_files(out)
        with monkeypatch.context() as patch:
            kill_at(patch, moment)
            try:
                train(base, text, out, 2, overwrite=True, **options)
                break
            except Killed:
                pass
        assert not (out / "config.json").exists() or (out / "model.safetensors").exists()
        assert not (out / "adapter_config.json").exists() or (out / "tokenizer.json").exists()
        has_begun = (out / "run.json").read_bytes() != (finished / "run.json").read_bytes()
        assert has_begun or contents(out).items() >= contents(finished).items()
        train(base, text, out, 2, resume=has_begun, overwrite=not has_begun, **options)
        assert logged(out) == logged(tmp_path / "whole"), moment
        assert users_files(out) == set(USERS_FILES)
        names = {name for name in contents(out).keys() - set(USERS_FILES) if not name.startswith("tensorboard")}
        extra_checkpoint = {name for name in names if name.startswith("checkpoints/step-1/")}
        assert names - extra_checkpoint == {name for name in contents(tmp_path / "whole") if "tensorboard" not in name}
    assert 50 < moment < 390


@pytest.mark.parametrize("also_removed", [(), ("model.safetensors", "config.json", "log.jsonl")])
def test_resuming_without_checkpoints_is_refused(base, text, run, also_removed):
    shutil.rmtree(run / "checkpoints")
    for name in also_removed:
        (run / name).unlink()
    before = contents(run)
    with pytest.raises(ValueError, match="no checkpoint left to resume from"):
        train(base, text, run, 3, resume=True, **OPTIONS)
    assert contents(run) == before


def test_format_1_starts_again_only_if_it_had_saved_nothing(tmp_path):
    arguments, losses = release_run("qwen3", tmp_path)
    shutil.rmtree(arguments["out"] / "checkpoints")
    with pytest.raises(ValueError, match="no checkpoint left to resume from"):
        train(**arguments, resume=True)
    log = arguments["out"] / "log.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0])
    assert [record.loss for record in train(**arguments, resume=True)[2:]] == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3", "lora"])
def test_format_1_stays_resumable_after_further_checkpoints(tmp_path, name):
    arguments, losses = release_run(name, tmp_path)
    train(**arguments | {"save_every": 1}, resume=True)
    assert saved_steps(arguments["out"]) == [3, 4]
    shutil.rmtree(arguments["out"] / "checkpoints/step-4")
    (record,) = train(**arguments, resume=True)
    assert record.loss == pytest.approx(losses[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.safetensors", zero_second_half),
        ("*.safetensors", lambda file: file.write_bytes(bytes(64) + file.read_bytes()[64:])),
        ("setup/tokenizer.json", zero_second_half),
        ("state.json", zero_second_half),
        ("state.json", lambda file: edit_json(file, step=2)),
        ("state.json", Path.unlink),
    ],
)
def test_damage_is_found_and_the_offered_remedy_loses_nothing(base, text, run, finished, pattern, damage):
    (file,) = (run / "checkpoints/step-3").glob(pattern)
    damage(file)
    damaged = contents(run / "checkpoints/step-3")
    with pytest.raises(ValueError, match=rf"{file.name} is .*damaged.* step-2 is whole") as raised:
        train(base, text, run, 3, resume=True, **OPTIONS)
    subprocess.run(re.search("`(mv .*?)`", str(raised.value))[1], shell=True, check=True)
    assert len(train(base, text, run, 3, resume=True, **OPTIONS)) == 1
    assert torch.equal(weights(run), weights(finished))
    assert contents(run / "checkpoints/damaged-1-step-3") == damaged


def test_a_damaged_checkpoint_is_never_the_one_offered(base, text, run):
    for file in run.glob("checkpoints/*/*.safetensors"):
        zero_second_half(file)
    with pytest.raises(ValueError, match="No other checkpoint beside it is whole"):
        train(base, text, run, 3, resume=True, **OPTIONS)


def test_a_zeroed_header_of_format_1_is_named(tmp_path):
    arguments, _ = release_run("lora", tmp_path)
    (file,) = arguments["out"].glob("checkpoints/*/*.safetensors")
    file.write_bytes(bytes(64) + file.read_bytes()[64:])
    with pytest.raises(ValueError, match="safetensors is damaged"):
        train(**arguments, resume=True)


def test_a_checkpoint_knows_its_inputs_by_content(base, text, run, tmp_path):
    other_weights = shutil.copytree(base, tmp_path / "other weights")
    tensors = load_file(base / "model.safetensors")
    tensors["model.norm.weight"][-1] += 1e-3
    save_file(tensors, other_weights / "model.safetensors")
    other_splitting = shutil.copytree(base, tmp_path / "other splitting")
    edit_json(other_splitting / "tokenizer.json", normalizer={"type": "Lowercase"})
    (tmp_path / "other.jinja").write_text(TEMPLATE.replace(":{{", "={{"))
    (tmp_path / "other.txt").write_text(text.read_text() + "\nOne more line.")
    arguments = {"model": base, "data": text, "out": run, "steps": 4, "resume": True} | OPTIONS
    before = contents(run)
    for changes, message in [
        ({"model": other_weights}, "belongs to another base model"),
        ({"tokenizer": other_splitting}, "tokenizer has changed"),
        ({"chat_template": tmp_path / "other.jinja"}, "chat template has changed"),
        ({"data": tmp_path / "other.txt"}, "data has changed"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(**arguments | changes)
    assert contents(run) == before

    moved_and_sharded = save_tiny(tmp_path / "moved", "qwen3", shard="50KB", num_hidden_layers=1)
    assert len(train(**arguments | {"model": moved_and_sharded, "data": shutil.copy(text, tmp_path)})) == 1


def test_a_checkpoint_given_as_the_model_is_pointed_to_export(text, finished, tmp_path):
    with pytest.raises(ValueError, match=r"is a checkpoint; .* `twinpass export`"):
        train(finished / "checkpoints/step-3", text, tmp_path, 1, **OPTIONS)


def test_another_runs_checkpoint_is_refused(base, text, run, tmp_path):
    train(base, text, tmp_path / "other", 4, **OPTIONS)
    shutil.copytree(tmp_path / "other/checkpoints/step-4", run / "checkpoints/step-4")
    with pytest.raises(ValueError, match="step-4 is not a checkpoint of the run"):
        train(base, text, run, 5, resume=True, **OPTIONS)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("max_bytes", "save_every", "what"), [(100_000, 1, "step 4"), (4000, 99, "the log")])
def test_a_disk_that_takes_no_more_is_named_and_the_run_goes_on_later(
    base, text, run, monkeypatch, max_bytes, save_every, what
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    train_step = Trainer.train_step

    def step_on_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
        return train_step(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", step_on_a_full_disk)
        try:
            with pytest.raises(OSError, match=rf"{what} could not be written .* --resume") as raised:
                train(base, text, run, 60, resume=True, **OPTIONS | {"save_every": save_every})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-2", "step-3"]
    (record,) = train(base, text, run, 4, resume=True, **OPTIONS)
    assert logged(run)[3:] == [record.loss]
    curves = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [point.value for point in curves.Scalars("loss")] == pytest.approx(logged(run))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_every_file_has_the_mode_that_the_umask_asks_for(base, text, tmp_path, lora_rank):
    umask = os.umask(0o027)
    try:
        train(base, text, tmp_path, 1, lora_rank=lora_rank, **OPTIONS)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*") if path.name != ".lock"}
    assert modes == {(False, 0o640), (True, 0o750)}
