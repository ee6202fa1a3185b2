"""Reading a config: transformers' classes, RoPE's spellings, overrides, and what is refused."""

import json
import pickle

import pytest
import torch
from transformers import AutoConfig

from tests.support.checkpoints import FAMILY_ENTRIES, TEMPLATE, TINY, edit_json
from tests.support.family_rows import ROWS
from tests.support.oracle import assert_matches, everything, random_prompts, reference_model
from tests.support.rule import error
from twinpass import LLM, load_model
from twinpass.models.config import config_differences, read_config, write_config
from twinpass.models.families import FAMILIES
from twinpass.models.families.common.rope import LOCAL_BASE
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
    # Without these, the defaults of two classes describe no model that twinpass runs.
    needed = {"glm4_moe": {"head_dim": 128}, "granitemoehybrid": {"layer_types": ["full_attention"] * 32}}.get(
        family, {}
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | needed))
    ours = read_config(tmp_path / "config.json", {})
    theirs = AutoConfig.for_model(family, **needed)
    assert type(ours) is type(theirs)
    for name in {*FAMILIES[family].defaults, "rope_parameters"} - {"sliding_window", "head_dim"}:
        assert getattr(ours, name) == getattr(theirs, name, FAMILIES[family].defaults.get(name)), name
    assert ours.head_dim == (getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"use_sliding_window": True, "sliding_window": 0.5, "max_window_layers": 1}, "sliding_window must be"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_window must be a positive integer"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types has 'chunked_attention'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types has 'linear_attention'"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries, but num_hidden_layers is 2"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "for each type of layer"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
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


@pytest.mark.parametrize(
    ("family", "layers", "overrides", "expected"),
    [
        ("gemma3_text", "ssf", {"num_hidden_layers": 7}, "ssfssfs"),
        ("gemma3_text", "ssf", {"num_hidden_layers": 2}, "ss"),
        ("gemma3_text", "ssf", {"layer_types": ["full_attention"] * 3}, "fff"),
        ("qwen3_5_text", "lflf", {"num_hidden_layers": 5}, "lflfl"),
        ("qwen3_5_text", "lflf", {"full_attention_interval": 3}, "llfl"),
        ("qwen3", "fff", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "fss"),
    ],
)
def test_layer_types_follow_overrides(tmp_path, family, layers, overrides, expected):
    names = {"s": "sliding_attention", "f": "full_attention", "l": "linear_attention"}
    stated = {"layer_types": [names[letter] for letter in layers], "num_hidden_layers": len(layers)}
    config = read_config(write_tiny_config(tmp_path, family, **stated), overrides)
    assert config.layer_types == [names[letter] for letter in expected]
    write_config(config, tmp_path / "saved")
    assert AutoConfig.from_pretrained(tmp_path / "saved").layer_types == config.layer_types


@pytest.mark.parametrize(
    ("overrides", "windows"),
    [
        ({"sliding_window": 6}, [6, None]),
        ({"num_hidden_layers": 3}, [4, None, 4]),
        ({"use_sliding_window": True}, [4, None]),
        ({"sliding_window": None}, [None, None]),
        ({"max_window_layers": 1}, [None, 4]),
    ],
    ids=str,
)
def test_a_files_layer_types_stay_unless_an_override_decides_them(tmp_path, overrides, windows):
    stated = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    model = load_model(write_tiny_config(tmp_path, "qwen3", **stated), device="cpu", load_format="dummy", **overrides)
    assert [layer.self_attn.state.window for layer in model.model.layers] == windows


@pytest.mark.parametrize("as_override", [False, True])
@pytest.mark.parametrize(
    ("row", "changes"),
    [
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "rope_theta": 900.0, LOCAL_BASE: 30.0}),
        ("qwen3_5", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}, "rope_theta": 900.0}),
        ("qwen3_next", {"partial_rotary_factor": 0.5, "rope_theta": 900.0}),
    ],
)
def test_the_older_spellings_of_partial_and_local_rope(tiny, copy, tmp_path, row, changes, as_override):
    original, folder = (make(ROWS[row].model_type, **ROWS[row].tiny) for make in (tiny, copy))
    edit_json(folder / "config.json", "rope_parameters", "partial_rotary_factor", **changes)
    model = load_model(original, device="cpu", **changes) if as_override else load_model(folder, device="cpu")
    expected = logits(reference_model(folder))
    assert error(logits(model), expected) < 1e-5
    assert error(logits(load_model(original, device="cpu")), expected) > 0.01

    model.save_pretrained(tmp_path / "saved")
    assert error(logits(reference_model(tmp_path / "saved")), expected) < 1e-5
    edit_json(tmp_path / "saved" / "config.json", "rope_parameters")  # which transformers 4 does not read
    assert error(logits(reference_model(tmp_path / "saved")), expected) < 1e-5


def test_longrope_has_one_set_of_factors_for_each_model(tiny, tmp_path):
    folder = tiny("phi3", **ROWS["phi3_longrope"].tiny)
    ids = torch.tensor(random_prompts(129))
    for too_long in (
        lambda: load_model(folder, device="cpu")(ids),
        lambda: load_model(folder, device="cpu").token_logprobs(ids.tolist()),
        lambda: LLM(folder, device="cpu", max_model_len=129),
    ):
        with pytest.raises(ValueError, match=r"context of 128.*use_long_factor=True"):
            too_long()
    load_model(folder, device="cpu", use_long_factor=True).save_pretrained(tmp_path)
    llm = LLM(tmp_path, device="cpu")
    assert llm.max_model_len == TINY["max_position_embeddings"]
    assert_matches(llm.generate(ids.tolist(), everything(3), use_tqdm=False), reference_model(folder))


@pytest.mark.parametrize(
    ("row", "changes", "cause"),
    [
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate False"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads must divide"),
        ("qwen3_5", {"partial_rotary_factor": 0.1}, "partial_rotary_factor 0.1 must give an even number"),
        ("qwen3_5", {"layer_types": ["linear_attention", "sliding_attention"]}, "sliding window"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob: false"),
        ("qwen3_next", {"layer_types": ["mamba", "full_attention"]}, "layer_types has 'mamba'"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("mixtral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types is not supported"),
        ("qwen3_moe", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types is not supported"),
    ],
    ids=str,
)
def test_what_a_newer_family_lacks_is_refused_by_name(tmp_path, row, changes, cause):
    with pytest.raises(ValueError, match=cause):
        read_config(write_tiny_config(tmp_path, ROWS[row].model_type, **ROWS[row].tiny | changes), {})


def test_overrides(tiny):
    assert len(load_model(tiny(), device="cpu", load_format="dummy", num_hidden_layers=5).model.layers) == 5
    with pytest.raises(ValueError, match="unknown config override num_layers"):
        load_model(tiny(), num_layers=5)


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "use_cache"), ("llama", "pretraining_tp"), ("llama", "layer_types"), ("qwen3_moe", "num_local_experts")],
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
