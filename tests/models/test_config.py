import json

import pytest
import torch
from transformers import AutoConfig

from tests.support.checkpoints import TEMPLATE, edit_json
from tests.support.oracle import assert_matches, everything, random_prompts, reference_model
from tests.support.rule import error
from twinpass import LLM, load_model
from twinpass.models.config import read_config
from twinpass.models.families import FAMILIES, RWKV

ORIGINAL = {"original_max_position_embeddings": 32}
SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 16.0, **ORIGINAL},
}


def logits(model):
    with torch.no_grad():
        return model(torch.tensor(random_prompts(100))).logits


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("spelling", ["rope_scaling.type", "rope_scaling.rope_type", "rope_parameters.rope_type"])
def test_rope_in_every_spelling(tiny, copy, kind, spelling):
    folder, (table, key) = copy("llama"), spelling.split(".")
    rope, base = {key: kind, **SCALINGS[kind]}, {"rope_theta": 500.0}
    changes = {table: rope | base} if table == "rope_parameters" else {table: rope, **base}
    edit_json(folder / "config.json", "rope_parameters", **changes)
    reference = reference_model(folder)
    assert error(logits(load_model(folder, device="cpu")), logits(reference)) < 1e-5
    assert error(logits(load_model(tiny("llama"), device="cpu", **changes)), logits(reference)) < 1e-5
    assert error(logits(load_model(tiny("llama"), device="cpu", **base)), logits(reference)) > 0.01
    outputs = LLM(folder, device="cpu").generate(random_prompts(70), everything(3), use_tqdm=False)
    assert_matches(outputs, reference)


def test_yarn_extends_the_context(tiny):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert LLM(tiny(), device="cpu", config_overrides={"rope_scaling": scaling}).max_model_len == 2048


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - RWKV))
def test_defaults_are_those_of_transformers(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    ours, theirs = read_config(tmp_path / "config.json", {}), AutoConfig.for_model(family)
    for name in {*FAMILIES[family].defaults, "rope_parameters"} - {"sliding_window"}:
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.head_dim == (64 if family == "qwen3_moe" else 128)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding window"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": {"type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "no finite frequencies"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"hidden_size": "48"}, "hidden_size must be a positive integer"),
        ({"head_dim": 31}, "head_dim must be even"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"dtype": "float24"}, "float24"),
    ],
    ids=str,
)
def test_what_we_do_not_implement_is_refused_by_name(copy, changes, cause):
    folder = copy()
    edit_json(folder / "config.json", "layer_types", **changes)
    with pytest.raises(ValueError, match=cause):
        load_model(folder)


def test_a_window_that_no_layer_uses(copy):
    folder = copy("qwen2")
    edit_json(folder / "config.json", "layer_types", sliding_window=8, use_sliding_window=False, max_window_layers=1)
    assert error(logits(load_model(folder, device="cpu")), logits(reference_model(folder))) < 1e-5


def test_a_window_in_llama_is_refused(copy):
    folder = copy("llama")
    edit_json(folder / "config.json", sliding_window=8)
    with pytest.raises(ValueError, match="sliding window"):
        load_model(folder)


def test_overrides(tiny):
    assert len(load_model(tiny(), device="cpu", load_format="dummy", num_hidden_layers=5).model.layers) == 5
    with pytest.raises(ValueError, match="unknown config override num_layers"):
        load_model(tiny(), num_layers=5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tiny, copy, encoding):
    folder = copy()
    for file in (folder / "config.json", folder / "generation_config.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    (folder / "chat_template.jinja").write_text(TEMPLATE + "\n", "utf-8-sig", newline="\r\n")
    outputs = LLM(folder, device="cpu").chat([{"role": "user", "content": "Hi"}], everything(3), use_tqdm=False)
    assert outputs[0].prompt == "<|turn|>user:Hi<|end|><|turn|>assistant:"
    assert_matches(outputs, reference_model(tiny()))


@pytest.mark.parametrize(("content", "cause"), [("", "not valid JSON"), ("[]", "JSON object"), ("{}", "model_type")])
def test_a_broken_config(tmp_path, content, cause):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(ValueError, match=cause):
        load_model(tmp_path)


def test_a_model_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load_model(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder nor a hub id"):
        load_model(tmp_path / "absent")
