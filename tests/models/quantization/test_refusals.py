"""Schemes that twinpass does not read, and tensors that contradict their config, are refused with the cause."""

import json

import pytest
import torch

from tests.support import rwkv_models
from tests.support.checkpoints import edit_json
from tests.support.quantized_files import awq, compressed, edit_tensors, fp8, gptq, mxfp4, nf4, quantize_checkpoint
from twinpass import load_model
from twinpass.models.load import ModelLoader
from twinpass.models.quantization import patterns

MODULE = "model.layers.1.mlp.down_proj"  # [48, 80]
STATE = "weight.quant_state.bitsandbytes__nf4"
INT4 = {"num_bits": 4, "group_size": 16}


def with_group(weights=INT4, inputs=None, **entries):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | entries


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("awq", "must be a table"),
        ({"bits": 4, "group_size": 64}, "no quant_method, as in MLX"),
        *(({"quant_method": name}, f"'{name}', which is not supported") for name in ("hqq", "gguf", "modelopt")),
        ({"quant_method": ["fp8"]}, "which is not supported"),
        ({"load_in_8bit": True}, "8-bit weights"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bnb_4bit_quant_type 'fp4'"),
        (gptq(3).config, "bits 3 is not supported"),
        (gptq(checkpoint_format="marlin").config, "checkpoint_format 'marlin'"),
        (gptq(is_marlin_format=True).config, "Marlin"),
        (gptq(pack_dtype="int16").config, "pack_dtype 'int16'"),
        (gptq(group_size=0).config, "group_size must be"),
        (gptq(sym="false").config, "sym must be true or false"),
        (gptq(dynamic={".*mlp": {"bits": 2}}).config, "dynamic, for '.*mlp': bits 2"),
        (gptq(dynamic={"-:(": {}}).config, "no regular expression"),
        (gptq(dynamic={"((a{999}){999}){999}": {}}).config, "repeats too often"),
        (gptq(rotation="hadamard").config, "rotation is not supported"),
        (awq().config | {"version": "GEMV"}, "version 'gemv'"),
        (awq().config | {"modules_to_not_convert": "gate"}, "must be a list"),
        (fp8().config | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (fp8().config | {"weight_block_size": [128]}, "two positive integers"),
        (with_group({"num_bits": 8}, {"num_bits": 8, "type": "int"}), "W8A8 with int"),
        (with_group(inputs={"num_bits": 8, "type": "float"}), "W4A8 with float"),
        (with_group({"num_bits": 4, "type": "float"}, format="nvfp4-pack-quantized"), "NVFP4"),
        (with_group({"num_bits": 3}), "num_bits 3"),
        (with_group(format="marlin-24"), "format 'marlin-24'"),
        (with_group(format="dense"), "save_compressed=True"),
        (with_group(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (with_group(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (with_group(None), "quantises no weights"),
    ],
)
def test_a_config_is_refused_before_any_weight_is_needed(tiny, tmp_path, config, cause):
    entries = json.loads((tiny() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(entries | {"quantization_config": config}))
    with pytest.raises(ValueError, match=f"config.json: quantization_config.*{cause}"):
        ModelLoader.read(tmp_path, device="cpu")


def edited_state(**changes):
    def edit(tensor):
        text = json.dumps(json.loads(bytes(tensor.tolist())) | changes)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return edit


KINDS = {
    "fp8": lambda: fp8((32, 32)),
    "static": lambda: fp8(None),
    "awq": awq,
    "gptq": lambda: gptq(desc_act=True),
    "packed": lambda: compressed(**INT4, symmetric=False),
    "nf4": lambda: nf4(compress_statistics=True),
}


@pytest.mark.parametrize(
    ("kind", "role", "edit", "cause"),
    [
        ("fp8", "weight_scale_inv", None, "weight_scale_inv is missing"),
        ("fp8", "weight_scale_inv", lambda scales: scales.T, r"shape \[3, 2\], and the config implies \[2, 3\]"),
        ("fp8", "weight_scale_inv", lambda scales: scales / 0, "scales hold NaN or infinity"),
        ("fp8", "weight", lambda codes: codes.bfloat16(), "weight is torch.bfloat16"),
        ("fp8", "weight", lambda codes: codes.to(torch.float8_e5m2), "weight is torch.float8_e5m2"),
        ("fp8", "weight", lambda codes: (codes.float() * torch.nan).to(codes.dtype), "weight holds NaN"),
        ("static", "weight_scale_inv", lambda _: torch.ones(2, 3), "names no blocks"),
        ("awq", "qzeros", None, "qzeros is missing"),
        ("awq", "qweight", lambda words: words.T, "qweight has the shape"),
        ("gptq", "g_idx", None, "g_idx is missing"),
        ("gptq", "g_idx", lambda groups: groups + 1, "g_idx runs from 1 to 5"),
        ("gptq", "g_idx", torch.zeros_like, "g_idx gives groups 0 to 80 columns"),
        ("gptq", "qzeros", torch.zeros_like, "symmetric, and its qzeros has other zero points"),
        ("gptq", "scales", lambda scales: scales[:1], "scales has the shape"),
        ("gptq", "bias", lambda _: torch.ones(48), "is not zero"),
        ("packed", "weight_zero_point", None, "weight_zero_point is missing"),
        ("packed", "weight_shape", lambda shape: shape - 1, "weight_shape is"),
        ("nf4", STATE, None, "bitsandbytes__nf4 is missing"),
        ("nf4", STATE, edited_state(shape=[80, 48]), r"quant_state has the shape \[80, 48\]"),
        ("nf4", STATE, edited_state(blocksize=128), "absmax has the shape"),
        ("nf4", STATE, lambda state: state[:-1], "not valid JSON"),
        ("nf4", "weight.quant_map", lambda levels: -levels, "levels of NF4"),
        ("nf4", "weight.nested_absmax", None, "nested_absmax is missing"),
    ],
)
def test_a_tensor_that_contradicts_the_config(tiny, tmp_path, kind, role, edit, cause):
    if package := {"packed": "compressed_tensors", "nf4": "bitsandbytes"}.get(kind):
        pytest.importorskip(package)
    folder, _ = quantize_checkpoint(tiny(), tmp_path, KINDS[kind](), only=MODULE)
    name = f"{MODULE}.{role}"
    edit_tensors(folder, lambda tensors: tensors.update({name: edit(tensors.get(name))}) if edit else tensors.pop(name))
    with pytest.raises(ValueError, match=f"{MODULE}.*{cause}"):
        load_model(folder, device="cpu")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "no quantization_config that describes it"),
        (awq().config, "g_idx .* no quantization_config that describes it"),
        (gptq(8).config, "qweight has the shape"),
        (gptq(dynamic={"-:.*down_proj": {}}).config, "dynamic says that it is not quantised"),
        (gptq(dynamic={r"(.|.|..)+\d{3}": {}}).config, "takes too long to match"),
    ],
)
def test_a_config_that_contradicts_the_tensors(tiny, tmp_path, monkeypatch, config, cause):
    monkeypatch.setattr(patterns, "_SECONDS_FOR_A_MATCH", 0.05)
    folder, _ = quantize_checkpoint(tiny(), tmp_path, gptq())
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=cause):
        load_model(folder, device="cpu")


def test_an_error_in_autogptqs_own_file_names_that_file(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny() / "config.json").read_text())
    (tmp_path / "quantize_config.json").write_text('{"bits": 3}')
    with pytest.raises(ValueError, match=r"quantize_config\.json: .* bits 3"):
        ModelLoader.read(tmp_path)


def test_an_ignored_module_that_is_quantised(tiny, tmp_path):
    folder, _ = quantize_checkpoint(tiny(), tmp_path, fp8(None, "weight_scale"))
    edit_json(folder / "config.json", quantization_config=with_group({"type": "float"}, ignore=["re:.*down_proj"]))
    with pytest.raises(ValueError, match=r"down_proj .* ignore has 're:\.\*down_proj'"):
        load_model(folder, device="cpu")


def test_an_mxfp4_scale_that_means_nan(tiny, tmp_path):
    source = tiny("gpt_oss", hidden_size=32, intermediate_size=32, num_local_experts=2, num_experts_per_tok=1)
    folder, _ = quantize_checkpoint(source, tmp_path, mxfp4(), only="experts")
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.experts.down_proj_scales"][1, 2].fill_(255))
    with pytest.raises(ValueError, match=r"experts\.down_proj .* NaN"):
        load_model(folder, device="cpu")


def test_floats_under_a_quantised_config_load_once_it_is_overridden(copy):
    folder = copy()
    edit_json(folder / "config.json", quantization_config=nf4().config)
    with pytest.raises(ValueError, match=r"all floats.*override it with None"):
        load_model(folder, device="cpu")
    assert load_model(folder, device="cpu", quantization="int4", quantization_config=None).quantization == "int4"


def test_the_argument_must_agree_with_the_checkpoint(tiny, tmp_path):
    folder, twin = quantize_checkpoint(tiny(), tmp_path, awq())
    for agreeing in ("awq", "awq_marlin", "int4"):
        assert not ModelLoader.read(folder, quantization=agreeing).rounded_layouts(load_model(twin, device="cpu"))
    with pytest.raises(ValueError, match=r"already quantised, as awq.*leave out quantization='nf4'"):
        ModelLoader.read(folder, quantization="nf4")
    with pytest.raises(ValueError, match="'awq', which names a kind of checkpoint"):
        ModelLoader.read(twin, quantization="awq")
    with pytest.raises(ValueError, match=r"must be one of fp8, int4, nf4.*not True"):
        ModelLoader.read(twin, quantization=True)


def test_rwkv_has_no_quantised_files(tmp_path):
    rwkv_models.write_config(tmp_path, quantization_config=nf4().config)
    with pytest.raises(ValueError, match="quantization_config is not supported for RWKV"):
        ModelLoader.read(tmp_path)
