"""Resuming after a kill, protecting a run's folder, and training on two processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from operator import attrgetter

import pytest
import torch
from filelock import FileLock

from tests.support.checkpoints import edit_json
from tests.support.family_rows import ROWS
from tests.support.rule import default_backends, error
from tests.support.runs import Killed, kill_at, logged, torchrun, weights
from tests.support.rwkv_models import SPARSE, write_config
from twinpass.models.decoder import Decoder
from twinpass.train import checkpoint, export, train

SMALL = {"batch_size": 4, "seq_len": 24, "lr": 3e-3, "save_every": 2, "eval_every": 3, "device": "cpu"}


def command(model, data, out, steps, **options):
    """Return the arguments with which Python or torchrun starts a small run."""
    flags = {"model": model, "data": data, "out": out, "steps": steps} | SMALL | options
    return ["-m", "twinpass", "train", *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items())]


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_operation_on_files(tiny, tmp_path, prose, monkeypatch, stride):
    folder = tiny(num_hidden_layers=1)
    options = SMALL | {"lora_rank": 2, "lora_dropout": 0.3, "save_every": 1, "quiet": True}
    train(folder, prose, tmp_path / "whole", 3, **options)
    for moment in range(0, 200, stride):
        out = tmp_path / str(moment)
        with monkeypatch.context() as patch:
            kill_at(patch, moment)
            try:
                train(folder, prose, out, 3, **options)
                break
            except Killed:
                pass
        train(folder, prose, out, 3, resume=True, **options)
        assert logged(out) == logged(tmp_path / "whole"), moment
        assert torch.equal(weights(out), weights(tmp_path / "whole"))
    else:
        pytest.fail("the run has more operations than were tried")
    assert 20 < moment < 199


@pytest.mark.integration
def test_a_real_kill_of_the_command(tmp_path, prose):
    config = write_config(tmp_path / "config", **SPARSE) / "config.json"
    arguments = [sys.executable, *command(config, prose, tmp_path / "run", 30)]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(arguments, env=env, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list((tmp_path / "run/checkpoints").glob("step-*")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = train(config, prose, tmp_path / "run", 30, resume=True, **SMALL)
    assert 0 < len(resumed) < 30
    whole = train(config, prose, tmp_path / "whole", 30, **SMALL)
    assert logged(tmp_path / "run") == pytest.approx([record.loss for record in whole], abs=1e-4)


@default_backends
@pytest.mark.parametrize("name", ["small-moe", "small-mhc", "small-rwkv-x"])
def test_a_run_in_bf16_resumes_to_the_bit(tmp_path, prose, name, device):
    sizes = {"hidden_size": 64, "intermediate_size": 64} if device == "cpu" else {}
    options = SMALL | {"dtype": "bfloat16", "device": device, "config_overrides": sizes}
    options |= {"seq_len": 24 if device == "cpu" else 512}
    whole = train(name, prose, tmp_path, 4, **options)
    before = weights(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-4")
    resumed = train(name, prose, tmp_path, 4, resume=True, **options)
    repeatable = attrgetter("step", "loss", "grad_norm")
    assert list(map(repeatable, resumed)) == list(map(repeatable, whole[2:]))
    assert torch.equal(weights(tmp_path), before)


def test_a_run_is_never_overwritten_unasked(tiny, copy, tmp_path, prose):
    out = tmp_path / "run"
    model = copy()
    train(model, prose, out, 2, **SMALL)
    (out / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file() and file.name != ".lock"}
    for arguments, options, message in [
        ((model, prose, out, 2), {}, "--resume"),
        ((model, prose, model, 2), {"overwrite": True}, "not a run's folder"),
        ((out, prose, out, 2), {"overwrite": True}, "the model is in"),
        ((model, prose, out, 4), {"resume": True, "seed": 1}, "has seed=0, not 1"),
        ((tiny(num_hidden_layers=1), prose, out, 4), {"resume": True}, "num_hidden_layers=2, not 1"),
        ((model, prose, out, 1), {"resume": True}, "at step 2"),
        ((model, out / "notes.txt", out, 4), {"resume": True}, "data has changed"),
        ((model, "absent.txt", out, 2), {"overwrite": True}, "does not exist"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            train(*arguments, **SMALL | options)
    with FileLock(out / ".lock"), pytest.raises(ValueError, match="another process"):
        train(model, prose, out, 2, overwrite=True, **SMALL)
    assert all(file.read_bytes() == content for file, content in before.items())
    train(model, prose, out, 1, overwrite=True, lora_rank=2, **SMALL)
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-1"]
    assert (out / "notes.txt").exists()
    assert not (out / "config.json").exists()
    assert len(logged(out)) == 1


def test_a_damaged_or_newer_checkpoint_is_named(tiny, tmp_path, prose):
    train(tiny(), prose, tmp_path, 2, **SMALL)
    (file,) = tmp_path.glob("checkpoints/*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        train(tiny(), prose, tmp_path, 4, resume=True, **SMALL)
    edit_json(file.with_name("state.json"), format=3)
    with pytest.raises(ValueError, match="has format 3"):
        train(tiny(), prose, tmp_path, 4, resume=True, **SMALL)


TWO_PROCESSES = """
import json, sys, torch.distributed
from twinpass.train import train
torch.distributed.init_process_group("gloo")
for options in json.loads(sys.argv[1]):
    train(**options)
torch.distributed.destroy_process_group()
"""


def assert_same(two, one):
    """Compare the folder of a run on two processes with that of a run on one."""
    for key in ("loss", "grad_norm", "held_out_loss"):
        assert logged(two, key) == pytest.approx(logged(one, key), rel=2e-4), (two.name, key)
    assert error(weights(two), weights(one)) < 1e-3


@pytest.mark.integration
def test_the_command_under_torchrun_and_then_alone(tiny, tmp_path, prose):
    folder = tiny(tie_word_embeddings=True)
    train(folder, prose, tmp_path / "one", 4, **SMALL)
    torchrun(*command(folder, prose, tmp_path / "two", 4, accumulate=2))
    assert_same(tmp_path / "two", tmp_path / "one")
    assert len(list(tmp_path.glob("two/checkpoints/step-2/*.safetensors"))) == 2
    shutil.rmtree(tmp_path / "two/checkpoints/step-4")
    assert len(train(folder, prose, tmp_path / "two", 4, resume=True, **SMALL)) == 2
    assert_same(tmp_path / "two", tmp_path / "one")


@pytest.mark.integration
def test_two_processes_continue_every_architecture(tiny, tmp_path, prose):
    runs = {
        "moe": {"model": tiny("qwen3_moe")},
        "lora": {"model": tiny("qwen3_moe"), "lora_rank": 3},
        "qlora": {"model": tiny("qwen3_moe"), "lora_rank": 3, "quantization": "nf4"},
        "mhc": {"model": tiny(), "config_overrides": {"hc_streams": 2}, "checkpoint_activations": True},
        "rwkv": {"model": write_config(tmp_path / "config", **SPARSE, rwkv_init="random") / "config.json"},
        "hybrid": {"model": tiny("qwen3_next", **ROWS["qwen3_next"].tiny)},
        "buffers": {"model": tiny("glm4_moe", **ROWS["glm4_moe"].tiny)},
    }
    runs = {name: options | SMALL | {"data": prose, "steps": 4} for name, options in runs.items()}
    for name, options in runs.items():
        train(out=tmp_path / name, **options)
        shutil.copytree(tmp_path / name, tmp_path / f"{name}-two", ignore=shutil.ignore_patterns("step-4"))
    script = tmp_path / "script.py"
    script.write_text(TWO_PROCESSES)
    jobs = [options | {"out": tmp_path / f"{name}-two", "resume": True} for name, options in runs.items()]
    # Each epoch of these five rows ends in a batch of one, which leaves a process with none.
    chats = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": w}]} for w in "abcde"]
    runs["best"] = SMALL | {"model": tiny(), "data": chats, "eval_data": chats[:3], "epochs": 2, "keep_best": True}
    train(out=tmp_path / "best", **runs["best"])
    jobs.append(runs["best"] | {"out": tmp_path / "best-two"})
    torchrun(script, json.dumps(jobs, default=str))
    for name in runs:
        assert_same(tmp_path / f"{name}-two", tmp_path / name)
        exported = export(tmp_path / f"{name}-two", tmp_path / f"{name}-exported")
        assert torch.equal(weights(exported), weights(tmp_path / f"{name}-two"))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_exact_mode_is_used_and_must_be_repeated(tiny, tmp_path, prose, monkeypatch, device):
    pytest.importorskip("datasets")
    backends = set()
    real_forward = Decoder.forward

    def forward(self, tokens, seqs):
        backends.add(seqs.backend)
        return real_forward(self, tokens, seqs)

    monkeypatch.setattr(Decoder, "forward", forward)
    folder = tiny(num_hidden_layers=1)
    run = partial(train, folder, prose, tmp_path, batch_size=1, seq_len=8, held_out=0, device=device)
    run(1, exact=True, backend="triton")
    assert backends == {"exact"}
    with pytest.raises(ValueError, match="has exact=True, not False"):
        run(2, resume=True)

    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    del settings["exact"]  # as in a run from before the setting existed
    edit_json(tmp_path / "run.json", settings=settings)
    with pytest.raises(ValueError, match="has exact=False, not True"):
        run(2, resume=True, exact=True, backend="triton")
    assert [record.step for record in run(2, resume=True)] == [2]


@pytest.mark.parametrize("objective", ["sft", pytest.param("dpo", marks=pytest.mark.integration)])
def test_evaluation_data_may_come_or_go_only_if_the_same_records_are_trained_on(tiny, tmp_path, objective):
    records = [{"text": f"Text {number}"} for number in range(10)]
    if objective == "dpo":
        records = [{"prompt": record["text"], "chosen": " yes", "rejected": " no"} for record in records]
    options = SMALL | {"objective": objective, "batch_size": 1, "lora_rank": 2, "resume": True}
    run = partial(train, tiny(num_hidden_layers=1), records, **options)

    run(tmp_path / "share", 1, held_out=0.2)
    with pytest.raises(ValueError, match=r"held out 2 records .* without eval_data or eval_split"):
        run(tmp_path / "share", 2, held_out=0.2, eval_data=records[:1])
    run(tmp_path / "other", 1, held_out=0.2, eval_data=records[:1])
    with pytest.raises(ValueError, match=r"would hold out 2 records.* with its eval_data or eval_split"):
        run(tmp_path / "other", 2, held_out=0.2)
    run(tmp_path / "none", 1, held_out=0)
    (record,) = run(tmp_path / "none", 2, held_out=0, eval_data=records[:1])
    assert record.held_out_loss > 0


def test_a_checkpoint_that_does_not_say_how_many_records_were_held_out_resumes(tiny, tmp_path, prose):
    run = partial(train, tiny(num_hidden_layers=1), prose, tmp_path, **SMALL, held_out=0.2, lora_rank=2)
    run(1)
    file = tmp_path / "checkpoints/step-1/state.json"
    state = json.loads(file.read_text())
    del state["checksum"]
    assert state["provenance"].pop("num_held_out") > 0
    file.write_text(json.dumps(state | {"checksum": checkpoint._state_checksum(state)}))
    assert [record.step for record in run(2, resume=True)] == [2]
