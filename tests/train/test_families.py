"""What the newer families add to training: buffers, weights that stay in fp32, and vectors that must not decay."""

import logging

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support.family_rows import ROWS
from twinpass import load_model, lora
from twinpass.train import export, preview, train
from twinpass.train.optimiser import Optimiser
from twinpass.train.saver import RunSaver

DATA = [{"text": f"Sentence number {number}, " * (1 + number % 3)} for number in range(8)]
OPTIONS = {"seq_len": 48, "batch_size": 2, "device": "cpu", "dtype": "bfloat16", "quiet": True, "lr": 1e-2}
SELECTION_BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture
def checkpoint(tiny):
    return lambda row: tiny(ROWS[row].model_type, **ROWS[row].tiny)


def saved(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("row", "decaying"),
    [
        ("qwen3_5", {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj", "gate_proj", "up_proj"}),
        ("gpt_oss", {"q_proj", "k_proj", "v_proj", "o_proj", "router", "gate_up_proj"}),
    ],
)
def test_only_projections_decay(checkpoint, row, decaying):
    model = load_model(checkpoint(row), device="cpu")
    before = {name: weight.clone() for name, weight in model.model.layers[0].named_parameters()}
    Optimiser(model, weight_decay=0.5).step(lr=0.1)  # with no gradients
    changed = [
        name for name, weight in model.model.layers[0].named_parameters() if not torch.equal(weight, before[name])
    ]
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in changed} == decaying | {"down_proj"}


@pytest.mark.parametrize(
    ("row", "wide_weight"), [("glm4_moe", SELECTION_BIAS), ("qwen3_next", "model.layers.0.linear_attn.dt_bias")]
)
def test_a_run_in_bf16_resumes_and_exports_bit_for_bit(checkpoint, tmp_path, row, wide_weight):
    options = OPTIONS | {"warmup": 0, "decay_to": 1.0}
    train(checkpoint(row), DATA, tmp_path / "whole", 3, **options)
    train(checkpoint(row), DATA, tmp_path / "resumed", 1, **options)
    train(checkpoint(row), DATA, tmp_path / "resumed", 3, resume=True, **options)
    export(tmp_path / "resumed", tmp_path / "exported")
    expected = saved(tmp_path / "whole")
    for folder in ("resumed", "exported"):
        torch.testing.assert_close(saved(tmp_path / folder), expected, rtol=0, atol=0)
    assert expected[wide_weight].dtype == torch.float32
    assert expected["model.norm.weight"].dtype == torch.bfloat16
    is_unchanged = torch.equal(expected[wide_weight], saved(checkpoint(row))[wide_weight])
    assert is_unchanged == (wide_weight == SELECTION_BIAS)


@pytest.mark.parametrize(
    ("row", "name"), [("glm4_moe", SELECTION_BIAS), ("qwen3_5", "model.layers.0.linear_attn.A_log")]
)
def test_merging_into_bf16_keeps_what_stays_in_fp32(checkpoint, tmp_path, row, name):
    train(checkpoint(row), DATA, tmp_path / "run", 1, lora_rank=2, **OPTIONS)
    lora.merge_and_save(tmp_path / "run", tmp_path / "merged", dtype="bfloat16")
    torch.testing.assert_close(saved(tmp_path / "merged")[name], saved(checkpoint(row))[name], rtol=0, atol=0)


def test_a_model_may_lack_an_added_token_that_the_data_does_not_use(copy, tmp_path):
    folder = copy("gemma3_text", **ROWS["gemma3"].tiny | {"vocab_size": 258})
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(folder)
    train(folder, DATA, tmp_path / "run", 1, **OPTIONS)
    with pytest.raises(ValueError, match=r"9: the token '<image_soft_token>' has the id 258, .* end at 257"):
        train(folder, [*DATA, {"text": "A cat: <image_soft_token>"}], tmp_path / "other", 1, **OPTIONS)
    with pytest.raises(ValueError, match="the tokenizer has 259 ids and the model 256"):
        train(folder / "config.json", DATA, tmp_path / "other", 1, config_overrides={"vocab_size": 256}, **OPTIONS)


@pytest.mark.parametrize(("targets", "warns"), [(["q_proj", "v_proj"], True), (["q_proj", "in_proj_z"], False)])
def test_targets_that_miss_the_recurrent_layers_are_warned_of(checkpoint, caplog, targets, warns):
    preview(checkpoint("qwen3_5"), DATA, lora_rank=2, lora_targets=targets)
    assert ("only 1 of 2 layers have" in caplog.text) == warns


def test_a_column_of_images_is_warned_of_once(checkpoint, caplog):
    preview(checkpoint("qwen3_5"), [record | {"image": "cat.png"} for record in DATA])
    assert caplog.text.count("takes no images") == 1


def test_an_interrupt_names_the_checkpoint_to_resume_from(checkpoint, tmp_path, caplog, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(RunSaver, "save_result", interrupt)
    with caplog.at_level(logging.INFO, "twinpass"), pytest.raises(KeyboardInterrupt):
        train(checkpoint("llama"), DATA, tmp_path, 2, **OPTIONS | {"quiet": False, "save_every": 1})
    assert "step-2, run this again with --resume" in caplog.text
