"""The command `twinpass quantize`, and the option `--quantization` of the others."""

import json
import math
import re
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support import quantized_files as files
from tests.support.family_rows import ROWS
from tests.support.oracle import reference_model
from tests.support.server import serving
from twinpass import LLM, SamplingParams, load_model
from twinpass.layers.quantized import quantized_weights

CPU = ["--device", "cpu"]
TEXT = "The quick brown fox jumps over the lazy dog."


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_size_and_the_perplexity(twinpass, tiny, tmp_path):
    data = tmp_path / "data.csv"
    data.write_text(f"Body\n{TEXT}\n")
    out = tmp_path / "out"
    options = ["--quantization", "int4", "--data", data, "--column", "text=Body"]
    code, printed, errors = twinpass("quantize", tiny(), "--out", out, *options, *CPU)
    assert code == 0, errors
    sizes = [(folder / "model.safetensors").stat().st_size / 1024 for folder in (tiny(), out)]
    assert f"Size: {sizes[0]:.1f} KiB before, {sizes[1]:.1f} KiB after" in printed

    tokenizer = AutoTokenizer.from_pretrained(out)
    ids = torch.tensor([[*tokenizer.encode(TEXT), tokenizer.eos_token_id]])
    models = (reference_model(tiny()), load_model(tiny(), device="cpu", quantization="int4"))
    expected = [math.exp(model(ids, labels=ids).loss.item()) for model in models]
    found = re.search(rf"on {len(TEXT)} tokens: ([\d.]+) before, ([\d.]+) after", printed)
    assert [float(number) for number in found.groups()] == pytest.approx(expected, rel=1e-4)
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)

    _, printed, errors = twinpass("quantize", tiny(), "--out", out, *options, "--max-tokens", 7, "--overwrite", *CPU)
    before = math.exp(models[0](ids[:, :8], labels=ids[:, :8]).loss.item())
    assert float(re.search(r"on 7 tokens: ([\d.]+) before", printed)[1]) == pytest.approx(before, rel=1e-4)
    assert "Only the first 7 tokens" in errors


def test_the_floats_keep_their_dtype_and_chosen_weights_stay_floats(twinpass, tiny, tmp_path):
    load_model(tiny("qwen3_moe"), "bfloat16", "cpu").save_pretrained(tmp_path / "source")
    out = tmp_path / "out"
    code, printed, _ = twinpass("quantize", tmp_path / "source", "--out", out, "--keep-float", r"\.0\.", *CPU)
    assert (code, printed.splitlines()[0][:56]) == (0, "Quantised 4 matrices and 2 stacks of experts to fp8, and")
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert load_file(out / "model.safetensors")["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert all(".1." in name for name in quantized_weights(load_model(out, device="cpu")))


def test_no_file_is_lost(twinpass, copy, tiny, tmp_path):
    source = copy()
    original = files_in(source)
    link = tmp_path / "link"
    link.symlink_to(source)
    linked_files = tmp_path / "linked"
    linked_files.mkdir()
    for file in source.iterdir():
        (linked_files / file.name).symlink_to(file)
    for model, out in [(source, source), (source, link), (linked_files, source)]:
        code, _, errors = twinpass("quantize", model, "--out", out, "--overwrite", *CPU)
        assert (code, "holds the float model" in errors) == (2, True)
    code, _, errors = twinpass("quantize", tiny(), "--out", source, *CPU)
    assert (code, "--overwrite" in errors, files_in(source)) == (2, True, original)

    (tmp_path / "config.json").write_text('{"mine": 1}')
    code, _, errors = twinpass("quantize", source, "--out", tmp_path, "--overwrite", *CPU)
    assert (code, "config.json would be taken" in errors, "Quantising" in errors) == (2, True, False)

    (source / "notes.txt").write_text("mine")
    assert twinpass("quantize", tiny(), "--out", source, "--overwrite", *CPU)[0] == 0
    assert (source / "notes.txt").read_text() == "mine"
    code, _, errors = twinpass("quantize", source, "--out", tmp_path / "again", *CPU)
    assert (code, "already quantised" in errors) == (2, True)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("qwen3", ["--quantization", "int3"], "must be one of fp8, int4, nf4"),
        ("qwen3", ["--data", "missing.jsonl"], "missing.jsonl"),
        ("qwen3", ["--seq-len", "8"], "describe --data"),
        ("qwen3", ["--split", "test"], "describe --data"),
        ("qwen3", ["--keep-float", "proj"], "no weight is left"),
        ("qwen3", ["--max-shard-size", "big"], "a size such as"),
        ("gpt_oss", [], "only in floats or in MXFP4"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(twinpass, tiny, tmp_path, row, options, message):
    folder = tiny(ROWS[row].model_type, **ROWS[row].tiny)
    code, printed, errors = twinpass("quantize", folder, "--out", tmp_path / "out", *options, *CPU)
    assert (code, printed, message in errors, (tmp_path / "out").exists()) == (2, "", True, False), errors


def test_generate(twinpass, tiny):
    params = SamplingParams(temperature=0, max_tokens=24)
    texts = [
        LLM(tiny(), device="cpu", quantization=scheme).generate(TEXT, params, use_tqdm=False)[0].outputs[0].text
        for scheme in (None, "nf4")
    ]
    options = ["--temperature", 0, "--max-tokens", 24, "--quantization", "nf4"]
    assert twinpass("generate", tiny(), TEXT, *options, *CPU)[1] == texts[1] + "\n" != texts[0] + "\n"


@pytest.mark.slow
def test_serve(tiny):
    params = SamplingParams(temperature=0, max_tokens=24)
    expected = LLM(tiny(), device="cpu", quantization="nf4").generate(TEXT, params, use_tqdm=False)[0].outputs[0].text
    with serving(tiny(), "--quantization", "nf4", *CPU) as server:
        assert server.complete(TEXT, temperature=0, max_tokens=24).choices[0].text == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "kind", "only"),
    [
        ("qwen3_next", files.fp8((16, 32)), files.PROJECTIONS),
        ("mixtral", files.awq(), files.PROJECTIONS),
        ("qwen3", files.gptq(desc_act=True, sym=False), files.PROJECTIONS),
        ("granitemoe", files.gptq(8), files.PROJECTIONS),
        ("gpt_oss", files.mxfp4(), r"experts\.\w+proj$"),
    ],
    ids=["fp8", "awq", "activation-order", "gptq", "mxfp4"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_align_reads_a_checkpoint_with_no_other_package(twinpass, tiny, tmp_path, monkeypatch, row, kind, only, dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 32}
    folder, _ = files.quantize_checkpoint(tiny(ROWS[row].model_type, **ROWS[row].tiny | sizes), tmp_path, kind, only)
    for package in ("bitsandbytes", "compressed_tensors"):
        monkeypatch.setitem(sys.modules, package, None)
    options = ["--prompt", "Hello there", "--decode-steps", 1, "--backward", "--dtype", dtype]
    code, printed, errors = twinpass("align", folder, *options, *CPU)
    assert (code, "is the dequantised model" in printed) == (0, True), printed + errors


def test_align(twinpass, tiny, tmp_path):
    short = ["--prompt", "Hello", "--decode-steps", 1]
    code, printed, _ = twinpass("align", tiny(), "--quantization", "int4", *short, *CPU)
    assert (code, "ran on the candidate's dequantised weights" in printed) == (0, True), printed
    load_model(tiny("qwen3_moe"), device="cpu", quantization="nf4").save_pretrained(tmp_path)
    code, printed, errors = twinpass("align", tmp_path, "--backward", *short, *CPU)
    assert (code, "is the dequantised model" in printed) == (0, True), printed + errors


@pytest.mark.slow
def test_gradcheck(twinpass, tiny):
    code, printed, _ = twinpass("gradcheck", tiny(), "--quantization", "fp8", "--only", "0.input_layernorm", *CPU)
    assert code == 0, printed
