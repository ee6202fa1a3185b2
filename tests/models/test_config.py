"""Reading a config: transformers' classes, RoPE's spellings, overrides, and what is refused."""

import json
import pickle

import pytest
import torch
from transformers import AutoConfig

from tests.support.checkpoints import FAMILY_ENTRIES, TEMPLATE, TINY, edit_json
from tests.support.oracle import assert_matches, everything, random_prompts, reference_model
from tests.support.rule import error
from twinpass import LLM, load_model
from twinpass.models.config import config_differences, read_config
from twinpass.models.families import FAMILIES
from twinpass.models.load import ModelLoader

ORIGINAL = {"original_max_position_embeddings": 32}
SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 16.0, **ORIGINAL},
}


def write_tiny_config(folder, family, **changes):
    """Write a config as the hub has them, with none of the entries that transformers 5 derives."""
    file = folder / "config.json"
    file.write_text(json.dumps({"model_type": family} | TINY | FAMILY_ENTRIES.get(family, {}) | changes))
    return file


def logits(model):
    with torch.no_grad():
        return model(torch.tensor(random_prompts(100))).logits


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("spelling", ["rope_scaling.type", "rope_scaling.rope_type", "rope_parameters.rope_type"])
def test_rope_in_every_spelling(tiny, copy, kind, spelling):
    folder = copy("llama")
    table, key = spelling.split(".")
    rope = {key: kind, **SCALINGS[kind]}
    base = {"rope_theta": 500.0}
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


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.in_transformers])
def test_defaults_are_those_of_transformers(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    ours = read_config(tmp_path / "config.json", {})
    theirs = AutoConfig.for_model(family)
    assert type(ours) is type(theirs)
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


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "use_cache"), ("llama", "pretraining_tp"), ("qwen3", "layer_types"), ("qwen3_moe", "num_local_experts")],
)
def test_an_entry_that_only_the_class_has_is_no_override(tmp_path, family, name):
    with pytest.raises(ValueError, match=f"unknown config override {name}"):
        read_config(write_tiny_config(tmp_path, family), {name: 1})


@pytest.mark.parametrize(
    "changes",
    [{"hidden_size": 50}, {"initializer_range": 2}, {"rms_norm_eps": 0}, {"mlp_bias": 1}, {"pad_token_id": "none"}],
    ids=str,
)
def test_what_the_strict_class_refuses_loads_and_saves(tmp_path, changes):
    model = load_model(write_tiny_config(tmp_path, "llama", **changes), device="cpu", load_format="dummy")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_model(tmp_path / "saved", device="cpu")), logits(model))


def test_a_model_with_its_last_layer_removed_saves(tmp_path):
    model = load_model(write_tiny_config(tmp_path, "qwen3"), device="cpu", load_format="dummy")
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    model.save_pretrained(tmp_path / "saved")
    assert error(logits(reference_model(tmp_path / "saved")), logits(model)) < 1e-5


def test_the_number_of_experts_is_saved_as_the_hub_spells_it(tiny, tmp_path):
    load_model(tiny("qwen3_moe"), device="cpu").save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["num_experts"] == 5
    assert "num_local_experts" not in saved


def test_a_loader_can_be_sent_to_another_process(tiny):
    loader = ModelLoader.read(tiny("qwen3_moe"), device="cpu")
    assert pickle.loads(pickle.dumps(loader)) == loader


def test_only_real_differences_between_configs_count(tmp_path):
    file = write_tiny_config(tmp_path, "qwen3_moe", sliding_window=8, use_sliding_window=False)
    config = read_config(file, {})
    as_written = json.loads(file.read_text()) | {"transformers_version": "5.0.0"}
    as_normalised = json.loads(json.dumps(config.to_dict()))
    for stored in (as_written, as_normalised):
        assert config_differences(stored, config) == {}
        assert config_differences(stored, read_config(file, {"num_experts": 4})) == {"num_experts": (5, 4)}
    assert config_differences(as_written | {"model_type": "llama"}, config)["model_type"] == ("llama", "qwen3_moe")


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
