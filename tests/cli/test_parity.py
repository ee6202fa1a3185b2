"""The commands `twinpass align`, `gradcheck` and `check`."""

import codecs
import json
import os
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOLLM
from tests.support.rule import default_backends, each_device
from twinpass import ops
from twinpass.layers import mlp
from twinpass.parity.needle import needle_prompt

CPU = ["--device", "cpu"]


@default_backends
@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--prompt", "你好"],
        ["--needle", "300", "--dtype", "bf16"],
        ["--prompt", "a", "--backward"],
        ["--needle", "400", "--enable-cpu-offload"],
    ],
)
def test_align_passes(twinpass, tiny, device, options):
    code, out, _ = twinpass("align", tiny(), *options, "--device", device, "--all")
    assert (code, out.splitlines()[-1][:4], "| backward" in out) == (0, "PASS", "--backward" in options), out


def test_align_fails_with_exit_code_1_and_saves_its_report(twinpass, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(mlp, "gated_activation", lambda gate, up, *_, **__: ops.swiglu(up, gate))
    files = ["--json", tmp_path / "report.json", "--plot", tmp_path / "plot.svg"]
    code, out, _ = twinpass("align", tiny(), *CPU, *files, "--quiet")
    assert (code, out.count("\n"), "first at model.layers.0.mlp, forward" in out) == (1, 1, True), out
    assert json.loads((tmp_path / "report.json").read_text())["first_failure"] == "model.layers.0.mlp"
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_shards_byte_order_marks_and_no_tokenizer(twinpass, copy):
    folder = copy("llama", shard="100KB", tokenizer=False)
    expected = twinpass("align", folder, *CPU)
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert twinpass("align", folder, *CPU) == expected
    assert expected[0] == 0
    assert "no tokenizer" in twinpass("align", folder, "--needle", 200)[2]


@pytest.mark.parametrize("length", [120, 121, 5000])
def test_a_needle_prompt(tiny, length):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    ids = needle_prompt(tokenizer, length)
    assert (len(ids), tokenizer.decode(ids).count("72941")) == (length, 1)
    assert tokenizer.decode(ids).endswith("The secret number is")


@pytest.mark.hub
@pytest.mark.integration
def test_real_weights(twinpass):
    code, out, _ = twinpass("align", SMOLLM, "--needle", 64, "--decode-steps", 2, "--quiet", *CPU)
    assert (code, out[:4]) == (0, "PASS"), out


def test_gradcheck_on_a_checkpoint_and_on_a_config(twinpass, tiny, monkeypatch):
    folder = tiny(num_hidden_layers=1)
    options = ["--samples", 3, "--tokens", 6, *CPU]
    code, out, _ = twinpass("gradcheck", folder, *options)
    assert (code, "14 checks" in out, "random" in out) == (0, True, False), out
    code, out, _ = twinpass("gradcheck", folder / "config.json", *options)
    assert (code, "weights are random" in out) == (0, True), out
    monkeypatch.setattr(mlp, "gated_activation", lambda gate, up, *_, **__: ops.swiglu(gate.detach(), up))
    code, out, _ = twinpass("gradcheck", folder, *options, "--only", "mlp", "--quiet")
    assert (code, "gate_proj.weight, backward: no gradient arrives" in out) == (1, True), out


@each_device
def test_check_prints_every_row(twinpass, device):
    code, _, error = twinpass("check", "--only", "swiglu")
    assert (code, "there is no op 'swiglu'; the ops are activation, attention" in error) == (2, True)
    code, out, _ = twinpass("check", "--only", "activation")
    assert (code, out.count("| swiglu"), "Triton 3" in out) == (0, 6 if device == "cuda" else 4, True)


def test_check_without_a_gpu_says_so():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run([sys.executable, "-m", "twinpass", "check", *CPU], env=env, capture_output=True, text=True)
    assert (process.returncode, process.stdout, "TRITON_INTERPRET=1" in process.stderr) == (2, "", True)


def test_a_mistake_ends_in_one_line_and_exit_code_2(twinpass, tiny, tmp_path):
    mistakes = [
        (["align", tiny(), "--prompt", "a", "--needle", 200], "only one"),
        (["align", tiny(), "--prompt", ""], "empty"),
        (["align", tiny(), "--needle", 5], "at least 1"),
        (["align", tiny(), "--needle", 10**9], "at most 503"),
        (["align", tiny(), "--prompt", "a" * 600], "context of 512"),
        (["align", tiny(), "--dtype", "int4"], "dtype"),
        (["align", tiny(), "--plot", tmp_path / "plot.gif"], ".png or .svg"),
        (["align", tiny(), "--json", tmp_path / "absent/report.json"], "folder that exists"),
        (["align", tmp_path], "config.json"),
        (["gradcheck", tiny(), "--tokens", 10**9], "at most 512"),
        (["gradcheck", tiny(), "--only", "absent"], "matches no parameter"),
        (["check", "--device", "tpu"], "device"),
    ]
    for arguments, cause in mistakes:
        code, out, err = twinpass(*arguments)
        assert (code, out, err.count("\n"), cause in err) == (2, "", 1, True), err
