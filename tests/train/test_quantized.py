"""Runs that train an adapter on quantised weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import quantized_files as files
from tests.support.adapters import loaded_by_peft
from tests.support.checkpoints import edit_json
from tests.support.family_rows import ROWS
from tests.support.oracle import reference_model
from tests.support.rule import error
from twinpass import load_model, lora
from twinpass.lora.base_quantization import BaseQuantization
from twinpass.train import Optimiser, export, preview, train
from twinpass.train.trainer import Trainer

SMALL = {"batch_size": 2, "seq_len": 16, "lr": 1e-2, "save_every": 2, "device": "cpu", "quiet": True, "lora_rank": 4}
QLORA = SMALL | {"quantization": "nf4", "lora_expert_rank": 2, "lora_dropout": 0.1, "checkpoint_activations": True}
TEXTS = [{"text": f"Line {number} of a few."} for number in range(12)]
IDS = torch.arange(9)[None]


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    """The folder and the records of a run of four steps on an MoE in NF4."""
    out = tmp_path_factory.mktemp("qlora")
    return out, train(tiny("qwen3_moe"), TEXTS, out, 4, eval_data=TEXTS[:2], **QLORA)


def test_a_run_stores_only_its_adapter_and_resumes_with_the_same_bits(tiny, tmp_path, finished):
    out, records = finished
    (shard,) = out.glob("checkpoints/step-2/*.safetensors")
    assert all(".lora." in name for name in load_file(shard))
    assert BaseQuantization.read(out) == ("nf4", "nf4", "float32")
    assert records[-1].held_out_loss is not None

    resumed = shutil.copytree(out, tmp_path / "run", ignore=shutil.ignore_patterns("step-4"))
    for name, value in (("quantization", "int4"), ("quantization", None), ("lora_expert_rank", 3)):
        with pytest.raises(ValueError, match=f"has {name}={QLORA[name]}, not {value}"):
            train(tiny("qwen3_moe"), TEXTS, resumed, 4, eval_data=TEXTS[:2], resume=True, **QLORA | {name: value})
    later = train(tiny("qwen3_moe"), TEXTS, resumed, 4, eval_data=TEXTS[:2], resume=True, **QLORA)
    assert [record.loss for record in later] == [record.loss for record in records[2:]]


def test_an_export_is_the_adapter_or_the_float_model_that_was_trained(tiny, tmp_path, finished):
    out, _ = finished
    assert BaseQuantization.read(export(out, tmp_path / "adapter")) == ("nf4", "nf4", "float32")
    trained = lora.load(load_model(tiny("qwen3_moe"), device="cpu", quantization="nf4"), out)
    merged = reference_model(export(out, tmp_path / "merged", merge=True))
    assert error(merged(IDS).logits, trained(IDS).logits) < 1e-5


def test_a_merged_export_has_the_runs_config(tiny, tmp_path):
    overrides = {"rope_theta": 123, "rms_norm_eps": 0.1}
    train(tiny(), TEXTS, tmp_path / "run", 1, config_overrides=overrides, quantization="nf4", **SMALL)
    trained = lora.load(load_model(tiny(), device="cpu", quantization="nf4", **overrides), tmp_path / "run")
    merged = reference_model(export(tmp_path / "run", tmp_path / "merged", merge=True))
    assert merged.config.rope_parameters["rope_theta"] == 123
    assert error(merged(IDS).logits, trained(IDS).logits) < 1e-5


def test_a_run_from_before_quantization_resumes_only_without_it(tiny, tmp_path):
    train(tiny(), TEXTS, tmp_path, 1, **SMALL)
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    del settings["quantization"], settings["lora_expert_rank"]
    edit_json(tmp_path / "run.json", settings=settings)
    with pytest.raises(ValueError, match="has quantization=None, not nf4"):
        train(tiny(), TEXTS, tmp_path, 2, resume=True, quantization="nf4", **SMALL)
    assert len(train(tiny(), TEXTS, tmp_path, 2, resume=True, **SMALL)) == 1


def test_a_quantised_checkpoint_takes_an_adapter_and_no_full_tuning(tiny, tmp_path):
    base = tmp_path / "base"
    load_model(tiny(hidden_size=128, intermediate_size=128, head_dim=64), quantization="int4").save_pretrained(base)
    with pytest.raises(ValueError, match="has quantised weights, which are frozen; give a lora_rank"):
        train(base, TEXTS, tmp_path / "run", 2, **SMALL | {"lora_rank": 0})
    assert not (tmp_path / "run").exists()

    train(base, TEXTS, tmp_path / "run", 1, **SMALL)
    train(base, TEXTS, tmp_path / "run", 2, resume=True, **SMALL)
    assert BaseQuantization.read(export(tmp_path / "run", tmp_path / "adapter")) == ("int4", None, "float32")
    trained = lora.load(load_model(base, device="cpu"), tmp_path / "run")
    merged = reference_model(export(tmp_path / "run", tmp_path / "merged", merge=True))
    assert error(merged(IDS).logits, trained(IDS).logits) < 1e-5


FILES = {
    "block-fp8": ("qwen3_moe", lambda: files.fp8(block=(16, 16)), {}),
    "awq": ("qwen3", files.awq, {}),
    "gptq": ("qwen3", lambda: files.gptq(desc_act=True), {}),
    "nf4-moe": ("glm4_moe", files.nf4, {}),
    "mxfp4": ("gpt_oss", files.mxfp4, {"only": "experts"}),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_run_on_each_file_format_is_the_run_on_its_floats(tiny, tmp_path, kind):
    if "nf4" in kind:
        pytest.importorskip("bitsandbytes")
    family, make_kind, options = FILES[kind]
    sizes = {"hidden_size": 64, "intermediate_size": 32} if kind == "mxfp4" else {}
    base, twin = files.quantize_checkpoint(tiny(family, **ROWS[family].tiny | sizes), tmp_path, make_kind(), **options)
    losses = [record.loss for record in train(base, TEXTS, tmp_path / "run", 3, **SMALL)]
    expected = [record.loss for record in train(twin, TEXTS, tmp_path / "floats", 3, **SMALL)]
    assert losses == pytest.approx(expected, rel=1e-5)
    merged = reference_model(export(tmp_path / "run", tmp_path / "merged", merge=True))
    assert error(merged(IDS).logits, loaded_by_peft(twin, tmp_path / "run")(IDS).logits) < 1e-5


@pytest.mark.parametrize("make", [Optimiser, Trainer])
def test_the_norms_of_a_quantised_model_do_not_train_alone(tiny, make):
    model = load_model(tiny(), device="cpu", quantization="nf4")
    with pytest.raises(ValueError, match=r"14 of the model's weights are quantised.*lora\.add"):
        make(model)
    with pytest.raises(ValueError, match="quantised weights cannot be trained"):
        model.requires_grad_(True)
    make(model.dequantize().requires_grad_(True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantization": "nf4"}, "quantization needs an adapter to train"),
        ({"quantization": "4bit", "lora_rank": 4}, "quantization must be .*nf4.*'4bit'"),
        ({"recompute_attention": True}, "recompute_attention needs checkpoint_activations"),
        ({"lora_expert_rank": 4}, "lora_expert_rank needs a lora_rank"),
        ({"lora_expert_rank": 0, "lora_rank": 4}, "lora_expert_rank must be"),
        ({"lora_expert_rank": 2, "lora_rank": 4}, "no adapted weight is an expert's"),
    ],
)
def test_a_dry_run_refuses_bad_settings(tiny, options, cause):
    with pytest.raises(ValueError, match=cause):
        preview(tiny(), TEXTS, **options)
