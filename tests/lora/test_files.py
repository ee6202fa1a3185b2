"""`lora.load` and `lora.save`, against PEFT and against files that the tests write themselves."""

import codecs
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import ATTENTION, EXPERTS, loaded_by_peft, peft_model, randomise, save_adapter
from tests.support.checkpoints import edit_json
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import error
from twinpass import load_model, lora

IDS = torch.tensor(random_prompts(9, 9))
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MIXED = {"mlp_only_layers": [1]}  # Layer 0 has experts, and layer 1 a dense MLP.
PARTS = ["gate_proj", "up_proj", "down_proj"]


def logits(model):
    return model(IDS).logits


def loaded_by_us(folder, adapter):
    return lora.load(load_model(folder, device="cpu"), adapter)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[:1]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": [EXPERTS[1], "mlp.gate.weight"]}),
        ("qwen3_moe", {"target_modules": [*PARTS, "gate"], "target_parameters": None}),
        ("qwen3_moe", {"target_parameters": None, "layers_to_transform": [1], "exclude_modules": ["k_proj"]}),
        ("qwen3_moe", {"use_rslora": True, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"0.*q_proj": 9}}),
        ("granitemoe", {"target_parameters": [*EXPERTS, "router.weight"]}),
        ("llama", {"target_modules": "all-linear", "target_parameters": None}),
    ],
)
def test_what_peft_saves(tiny, tmp_path, family, config):
    theirs = peft_model(tiny(family), **config)
    theirs.save_pretrained(tmp_path)
    assert error(logits(loaded_by_us(tiny(family), tmp_path)), logits(theirs)) < 1e-5
    assert error(logits(load_model(tiny(family), device="cpu")), logits(theirs)) > 0.01


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen3_moe", {}, {"dropout": 0.1}),
        ("qwen3_moe", MIXED, {"targets": [*ATTENTION, *PARTS, "gate"], "use_rslora": True}),
        ("qwen3_moe", MIXED, {"targets": ["mlp.down_proj", "experts.up_proj"]}),
        ("qwen3_moe", {}, {"targets": PARTS, "rank_pattern": {"0.*up_proj": 2}, "alpha_pattern": {"gate_proj": 1}}),
        ("qwen3_moe", {}, {"targets": ["1.mlp.experts.down_proj", "0.mlp.experts.gate_up_proj"]}),
        ("granitemoe", {}, {"targets": ["router", "gate_up_proj", "down_proj"], "rank_pattern": {"router": 1}}),
        ("qwen2", {}, {"dropout": 0.1}),
    ],
)
@pytest.mark.filterwarnings("error:.*(missing|unexpected)")
def test_peft_loads_what_we_save_and_so_do_we(tiny, tmp_path, family, config, options):
    folder = tiny(family, **config)
    model = randomise(lora.add(load_model(folder, device="cpu"), rank=3, alpha=5, **options))
    lora.save(model, tmp_path)
    assert error(logits(loaded_by_peft(folder, tmp_path)), logits(model)) < 1e-5
    assert error(logits(loaded_by_us(folder, tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize("layout", ["per expert", "stacked", "fused"])
@pytest.mark.parametrize("rslora", [False, True])
def test_every_layout_equals_merged_weights(tiny, tmp_path, layout, rslora):
    """E = 5 and r = 3, so that a mix-up of the two shows. One expert has another rank, and one has no adapter."""
    folder = tiny("qwen3_moe", **MIXED)
    merged = reference_model(folder)
    moe_name = "model.layers.0.mlp"
    experts = merged.get_submodule(f"{moe_name}.experts")
    dense = merged.model.layers[1].mlp
    gate, up = experts.gate_up_proj.data.chunk(2, 1)
    weights = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data}
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "use_rslora": rslora, "target_modules": PARTS}

    def adapt(weight, rank=3):
        """Merge a random adapter into the weight, and return its A and B."""
        a = torch.randn(*weight.shape[:-2], rank, weight.shape[-1]) / 5
        b = torch.randn(*weight.shape[:-1], rank) / 5
        scale = 5 / rank**0.5 if rslora else 5 / rank
        weight += scale * b @ a
        return a, b

    pairs = {f"model.layers.1.mlp.{part}": adapt(getattr(dense, part).weight.data) for part in PARTS}
    if layout == "fused":
        pairs |= {f"{moe_name}.{part}": adapt(weight) for part, weight in weights.items()}
    elif layout == "per expert":
        config |= {"rank_pattern": {"experts.1.up_proj": 2}, "exclude_modules": r".*experts\.4\..*"}
        for part, weight in weights.items():
            for expert in range(4):
                rank = 2 if (expert, part) == (1, "up_proj") else 3
                pairs[f"{moe_name}.experts.{expert}.{part}"] = adapt(weight[expert], rank)
    else:
        config["target_parameters"] = EXPERTS
        for stem, weight in (("experts.base_layer", experts.gate_up_proj), ("experts", experts.down_proj)):
            a, b = adapt(weight.data)
            columns = [b[expert, :, component] for component in range(3) for expert in range(5)]
            pairs[f"{moe_name}.{stem}"] = torch.cat(list(a)), torch.stack(columns, 1)
    tensors = {}
    for stem, (a, b) in pairs.items():
        tensors[f"base_model.model.{stem}.lora_A.weight"] = a
        tensors[f"base_model.model.{stem}.lora_B.weight"] = b
    save_file(tensors, tmp_path / WEIGHTS)
    as_windows_writes_it = codecs.BOM_UTF8 + json.dumps(config, indent=1).replace("\n", "\r\n").encode()
    (tmp_path / CONFIG).write_bytes(as_windows_writes_it)
    model = loaded_by_us(folder, tmp_path)
    assert error(logits(model), logits(merged)) < 1e-5
    lora.save(model, tmp_path / "again")
    assert error(logits(loaded_by_peft(folder, tmp_path / "again")), logits(merged)) < 1e-5


KEY = "base_model.model.model.layers.1.mlp.experts.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        # A function changes the tensors, and a dict changes the config.
        (lambda tensors: tensors.pop(KEY), r"missing: model.layers.1.mlp.experts.lora_B.weight$"),
        (
            lambda tensors: [tensors.pop(key) for key in list(tensors) if "1.self_attn.q" in key],
            r"missing: .*1.self_attn.q_proj.lora_A",
        ),
        (
            lambda tensors: tensors.update({KEY.replace("experts", "w1"): tensors[KEY].clone()}),
            r"unexpected: .*mlp.w1.lora_B",
        ),
        (
            lambda tensors: tensors.update({KEY: tensors[KEY][:, :12].clone()}),
            r"experts.lora_B.weight is \[48, 12\], not \[48, 15\]",
        ),
        (lambda tensors: tensors[KEY].fill_(torch.inf), "experts.lora_B.weight .* must hold finite floats"),
        ({"use_dora": True}, r"DoRA \(use_dora\) is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": "3"}, "rank must be an integer"),
        ({"rank_pattern": {"(": 3}}, "not a regular expression"),
    ],
)
def test_a_bad_adapter_is_named_and_changes_nothing(tiny, tmp_path, change, cause):
    save_adapter(tiny("qwen3_moe"), tmp_path)
    if isinstance(change, dict):
        edit_json(tmp_path / CONFIG, **change)
    else:
        tensors = {key: value.clone() for key, value in load_file(tmp_path / WEIGHTS).items()}
        change(tensors)
        save_file(tensors, tmp_path / WEIGHTS)
    model = load_model(tiny("qwen3_moe"), device="cpu")
    with pytest.raises(ValueError, match=cause):
        lora.load(model, tmp_path)
    assert all(parameter.requires_grad and "lora" not in name for name, parameter in model.named_parameters())


@pytest.mark.parametrize("other_config", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"num_experts": 3}])
def test_an_adapter_for_another_model(tiny, tmp_path, other_config):
    peft_model(tiny("qwen3_moe", **other_config)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"does not fit this model, and was made for .*; \w+: model\.layers"):
        loaded_by_us(tiny("qwen3_moe"), tmp_path)


def test_broken_and_pickled_files(tiny, tmp_path):
    with pytest.raises(FileNotFoundError, match=CONFIG):
        loaded_by_us(tiny(), tmp_path)
    save_adapter(tiny(), tmp_path)
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        loaded_by_us(tiny(), tmp_path)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never read"):
        loaded_by_us(tiny(), tmp_path)
