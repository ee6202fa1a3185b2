"""Quantised checkpoints as they are published: each family's names, partly quantised files, older tools' habits."""

import json
import logging
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.checkpoints import TINY, edit_json, perturb
from tests.support.family_rows import ROWS
from tests.support.quantized_files import (
    WEIGHTS,
    FileKind,
    assert_is_twin,
    awq,
    compressed,
    edit_tensors,
    fp8,
    gptq,
    layouts_of,
    mxfp4,
    nf4,
    pack,
    quantize_checkpoint,
    round_to_integers,
)
from twinpass import load_model
from twinpass.layers.quantized import quantized_weights
from twinpass.models.checkpoint.slices import WeightSlice
from twinpass.models.load import ModelLoader
from twinpass.models.quantization.methods import file_format_of
from twinpass.models.quantization.reading import dequantize_tensors

LAYER = "model.layers.0"
GATE_UP = f"{LAYER}.mlp.experts.gate_up_proj"
DOWN = f"{LAYER}.mlp.experts.down_proj"
GPT_OSS = ROWS["gpt_oss"].tiny | {"hidden_size": 64, "intermediate_size": 32}


def load(folder, **options):
    return load_model(folder, device="cpu", **options)


def assert_loads_as_twin(folder, twin, layouts=None):
    assert_is_twin(load(folder), load(twin), layouts)


def logged(caplog, pattern):
    return [record for record in caplog.records if re.search(pattern, record.getMessage())]


@pytest.mark.parametrize(
    ("row_name", "kind"),
    [
        ("llama", awq()),
        ("phi3", gptq(desc_act=True)),
        ("mixtral", gptq(desc_act=True, sym=False)),
        ("glm4_moe", fp8((8, 16))),
        ("granite4_experts", fp8((8, 16))),
        ("qwen3_next", awq()),
        ("qwen3_5_moe", gptq(8)),
    ],
)
def test_a_familys_names(tiny, tmp_path, row_name, kind):
    row = ROWS[row_name]
    folder, twin = quantize_checkpoint(tiny(row.model_type, **row.tiny), tmp_path, kind)
    model = load(folder)
    assert layouts_of(model).keys() == layouts_of(load(twin, quantization="fp8")).keys()
    assert_is_twin(model, load(twin))


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_wrapper_with_a_quantised_tower_and_patterns_in_its_own_names(tmp_path, prefix):
    text = TINY | ROWS["gemma3"].tiny | {"model_type": "gemma3_text"}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=tower | {"image_size": 16, "patch_size": 8})
    perturb(AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "source")
    kind = gptq(dynamic={"+:" + re.escape(f"{prefix}layers.0.mlp"): {"bits": 8}})
    folder, twin = quantize_checkpoint(
        tmp_path / "source", tmp_path, kind, kind_of=lambda name: gptq(8) if "layers.0.mlp" in name else kind
    )
    if prefix == "model.language_model.":  # as transformers 5.4 nested the names, which the patterns do not follow

        def nest(tensors):
            for name in list(tensors):
                nested = name.replace("language_model.model.", "model." + 3 * "language_model.")
                tensors[nested] = tensors.pop(name)

        edit_tensors(folder, nest)
    assert any("vision_tower" in name and "qweight" in name for name in load_file(folder / WEIGHTS))
    assert_loads_as_twin(folder, twin, {("int4", 16), ("int8", 16)})


@pytest.mark.parametrize("make_kind", [fp8, awq, gptq, nf4, lambda: compressed(num_bits=4, group_size=16)])
def test_tensors_that_no_model_runs_are_dequantised_from_their_own_shapes(tiny, tmp_path, make_kind):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("compressed_tensors")
    kind = make_kind()
    folder, twin = quantize_checkpoint(tiny(), tmp_path, kind)
    floats = dequantize_tensors(load_file(folder / WEIGHTS), file_format_of(kind.config), torch.float32)
    torch.testing.assert_close(floats, load_file(twin / WEIGHTS), rtol=0, atol=0)


@pytest.mark.parametrize("block", [(8, 16), None])
def test_fp8_experts_as_transformers_stacks_them(tiny, tmp_path, block):
    source = tmp_path / "source"
    load(tiny("qwen3_moe")).save_pretrained(source)
    folder, twin = quantize_checkpoint(source, tmp_path, fp8(block, input_role=None if block else "activation_scale"))
    assert f"{GATE_UP}_scale_inv" in load_file(folder / WEIGHTS)
    assert_loads_as_twin(folder, twin)


def test_unsloths_gpt_oss_with_a_module_for_each_expert(copy, tmp_path):
    pytest.importorskip("bitsandbytes")
    source = copy("gpt_oss", **GPT_OSS)

    def split_experts(tensors):
        for name in list(tensors):
            if ".router." in name:
                tensors[name.replace(".router.", ".router.linear.")] = tensors.pop(name)
            elif ".experts." in name:
                ending = "bias" if name.endswith("bias") else "weight"
                for expert, tensor in enumerate(tensors.pop(name)):
                    tensors[f"{name.removesuffix('_bias')}s.{expert}.{ending}"] = tensor.t().clone()

    original = load(source)
    edit_tensors(source, split_experts)
    torch.testing.assert_close(load(source).state_dict(), original.state_dict(), rtol=0, atol=0)
    folder, twin = quantize_checkpoint(source, tmp_path, nf4(), only=r"layers\.0.*projs|layers\.1.*down_projs\.[12]")
    assert_loads_as_twin(folder, twin, {("nf4", 64), ("nf4", 32)})


def test_modules_that_hold_floats_are_dequantised_and_named(tiny, tmp_path, caplog):
    row = ROWS["qwen3_next"]
    folder, twin = quantize_checkpoint(tiny(row.model_type, **row.tiny), tmp_path, awq(), only=r"(?<!conv1d)\.weight$")
    model = load(folder)
    assert not [name for name in layouts_of(model) if re.search(r"lm_head|embed|gate\.|in_proj_ba", name)]
    assert len(logged(caplog, "dequantised model.embed_tokens.weight, .*in_proj_ba.* and 1 more, since")) == 1
    assert_is_twin(model, load(twin))


@pytest.mark.parametrize(
    ("odd_kind", "reason"),
    [
        (None, "some of their experts are stored as floats"),
        (gptq(8), "their experts differ in format"),
        (gptq(4, 8), "their experts differ in the size of their groups"),
        (gptq(desc_act=True), "an expert's gate and up projections differ in their activation order"),
    ],
)
def test_experts_that_cannot_share_a_layout_are_dequantised_and_named(tiny, tmp_path, caplog, odd_kind, reason):
    odd_module = f"{LAYER}.mlp.experts.3.up_proj"
    kind = gptq(dynamic={odd_module: odd_kind.config} if odd_kind else {f"-:{odd_module}": {}})
    folder, twin = quantize_checkpoint(
        tiny("qwen3_moe"), tmp_path, kind, kind_of=lambda name: odd_kind if odd_module in name else kind
    )
    model = load(folder)
    assert GATE_UP not in layouts_of(model)
    assert DOWN in layouts_of(model)
    assert len(logged(caplog, f"dequantised {GATE_UP}, since {reason}")) == 1
    assert_is_twin(model, load(twin))


def test_experts_share_a_layout_although_only_some_have_zero_points_or_an_order(tiny, tmp_path):
    odd_kind = gptq(sym=False, desc_act=True)
    kind = gptq(dynamic={r".*experts\.3": odd_kind.config})
    folder, twin = quantize_checkpoint(
        tiny("qwen3_moe"), tmp_path, kind, kind_of=lambda name: odd_kind if "experts.3" in name else kind
    )
    model = load(folder)
    assert quantized_weights(model)[GATE_UP].input_order.shape == (5, 48)
    assert_is_twin(model, load(twin))


def test_groups_of_uneven_sizes_are_filled_up(tiny, tmp_path):
    def encode(weight):
        g_idx = torch.randint(-(-weight.shape[1] // 16), weight.shape[1:])
        codes, scales, zeros, values = round_to_integers(weight, 4, g_idx, symmetric=False)
        return {"qweight": pack(codes, 4).T, "qzeros": pack(zeros.T, 4), "scales": scales.T, "g_idx": g_idx}, values

    config = gptq(sym=False, desc_act=True, checkpoint_format="gptq_v2").config
    assert_loads_as_twin(*quantize_checkpoint(tiny(), tmp_path, FileKind(config, encode)), {("int4", 32)})


def test_a_zero_point_of_0_survives_being_stored_less_one(copy, tmp_path):
    source = copy()
    edit_tensors(source, lambda tensors: tensors[f"{LAYER}.mlp.up_proj.weight"][::3].abs_())
    folder, twin = quantize_checkpoint(source, tmp_path, gptq(sym=False))
    assert not quantized_weights(load(folder))[f"{LAYER}.mlp.up_proj.weight"].zeros[::3].any()
    assert_loads_as_twin(folder, twin)


def test_symmetric_gptq_with_the_wrong_label_is_read_as_symmetric(tiny, tmp_path, caplog):
    kind = gptq(checkpoint_format="gptq_v2")
    folder, twin = quantize_checkpoint(tiny(), tmp_path, kind._replace(config=gptq().config))
    assert_loads_as_twin(folder, twin)
    assert len(logged(caplog, "checkpoint_format does not fit")) == 1


def test_a_folder_as_autogptq_saves_it(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder, twin = quantize_checkpoint(tiny("qwen3_moe"), tmp_path, gptq())

    def add_biases(tensors):
        scales = {name: tensor for name, tensor in tensors.items() if name.endswith(".scales")}
        tensors |= {name.replace(".scales", ".bias"): tensor[0] * 0 for name, tensor in scales.items()}

    edit_tensors(folder, add_biases)
    (folder / WEIGHTS).rename(folder / "gptq_model-4bit-16g.safetensors")
    edit_json(folder / "config.json", "quantization_config")
    sidecar = json.dumps({"bits": 4, "group_size": 16, "damp_percent": 0.01, "desc_act": False, "sym": True})
    for each in (folder, twin):  # Beside floats, the file is only left over.
        (each / "quantize_config.json").write_text(sidecar)
    model = load(folder)
    assert all(weight.zeros is weight.input_order is None for weight in quantized_weights(model).values())
    assert len(logged(caplog, "38 biases that are all zero")) == len(logged(caplog, "g_idx")) == 1
    assert_is_twin(model, load(twin))


def test_a_weights_tensors_may_lie_in_different_shards(tiny, tmp_path):
    pytest.importorskip("bitsandbytes")
    folder, twin = quantize_checkpoint(tiny(), tmp_path, nf4(compress_statistics=True))
    tensors = load_file(folder / WEIGHTS)
    weight_map = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}, folder / shard)
    (folder / WEIGHTS).rename(tmp_path / WEIGHTS)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_loads_as_twin(folder, twin)


def test_compressed_tensors_as_earlier_versions_wrote_it(tiny, tmp_path):
    """They stored a symmetric weight's zero points, and reported the share of zeros as a dense `sparsity_config`."""
    weights = {"num_bits": 8, "type": "float", "strategy": "tensor", "group_size": -1, "symmetric": True}
    config = {
        "quant_method": "compressed-tensors",
        "format": "naive-quantized",
        "quantization_status": "frozen",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": weights}},
        "sparsity_config": {"format": "dense", "global_sparsity": 0.15, "targets": [f"{LAYER}.self_attn.q_proj"]},
    }
    folder, twin = quantize_checkpoint(
        tiny(), tmp_path, fp8(None, "weight_scale", "input_scale")._replace(config=config)
    )
    zero = torch.zeros(1, dtype=torch.float8_e4m3fn)
    edit_tensors(folder, lambda tensors: tensors.update({f"{LAYER}.mlp.up_proj.weight_zero_point": zero}))
    assert_loads_as_twin(folder, twin)


def test_fp8_scales_that_are_exponents(tiny, tmp_path):
    folder, twin = quantize_checkpoint(tiny(), tmp_path, fp8((32, 32), scales_dtype=torch.float8_e8m0fnu))
    assert {weight.scales.dtype for weight in quantized_weights(load(folder)).values()} == {torch.uint8}
    assert_loads_as_twin(folder, twin)


def test_early_autoawqs_file_beside_the_config(tiny, tmp_path):
    folder, twin = quantize_checkpoint(tiny(), tmp_path, awq())
    edit_json(folder / "config.json", "quantization_config")
    (folder / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 16, "w_bit": 4, "version": "GEMM"}')
    assert_loads_as_twin(folder, twin)


def test_static_scales_of_inputs_and_of_the_cache_are_logged_once(tiny, tmp_path, caplog):
    folder, twin = quantize_checkpoint(tiny(), tmp_path, fp8(None, "weight_scale", "input_scale"))
    edit_tensors(folder, lambda tensors: tensors.update({f"{LAYER}.self_attn.k_scale": torch.tensor(2.0)}))
    assert_loads_as_twin(folder, twin)
    (record,) = logged(caplog, "are not used")
    assert "14 input_scale, 1 k_scale" in record.getMessage()
    assert record.levelno == logging.WARNING


@pytest.mark.parametrize(
    ("inputs", "argument", "rounds_input"),
    [
        ({"num_bits": 8, "type": "float"}, None, True),
        (None, "fp8", False),
        ({"type": "float"}, "fp8_weight_only", False),
    ],
)
def test_fp8_rounds_its_input_unless_it_is_weight_only(tiny, tmp_path, monkeypatch, inputs, argument, rounds_input):
    pytest.importorskip("compressed_tensors")
    folder, _ = quantize_checkpoint(tiny(), tmp_path, compressed(inputs=inputs, type="float", strategy="channel"))
    assert not any(weight.rounds_input for weight in quantized_weights(load(folder)).values())
    monkeypatch.setattr("twinpass.models.load.has_fp8_tensor_cores", lambda device: True)
    monkeypatch.setattr("twinpass.models.load.resolve_backend", lambda *arguments: "triton")
    model = load(folder, quantization=argument)
    assert {weight.rounds_input for weight in quantized_weights(model).values()} == {rounds_input}


@pytest.mark.parametrize("case", ["gptq", "mxfp4", "nf4 while loading", "dummy int4"])
def test_a_rank_holds_its_slice_of_the_very_same_weights(tiny, tmp_path, case):
    source = tiny("gpt_oss", **GPT_OSS) if case == "mxfp4" else tiny("qwen3_moe")
    options = {
        "nf4 while loading": {"quantization": "nf4"},
        "dummy int4": {"quantization": "int4", "load_format": "dummy"},
    }
    if case in ("gptq", "mxfp4"):
        kind, only = (gptq(desc_act=True), "proj|head") if case == "gptq" else (mxfp4(), "experts")
        source, _ = quantize_checkpoint(source, tmp_path, kind, only=only)
    loader = ModelLoader.read(source, device="cpu", **options.get(case, {}))
    is_transposed = case == "mxfp4"
    slices = {
        GATE_UP: WeightSlice(-1 if is_transposed else -2, (range(2, 9), range(22, 29)), is_transposed),
        DOWN: WeightSlice(-2 if is_transposed else -1, (range(3, 17),), is_transposed),
        "lm_head.weight": WeightSlice(-2, (range(100),)),
    }

    def divide(model):
        model.weight_slices = slices
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:100])

    whole = loader.build().dequantize()
    part = loader.build(divide).dequantize()
    for name, weight_slice in slices.items():
        assert torch.equal(part.get_parameter(name), weight_slice.of(whole.get_parameter(name)))


@pytest.mark.parametrize(
    ("kind", "only"),
    [
        (awq(), "proj"),
        (fp8((8, 16))._replace(config=fp8((8, 16)).config | {"ignored_layers": ["self_attn"]}), "experts"),
        (gptq(8, dynamic={"-:.*attn.*": {}}), "experts"),
    ],
)
def test_random_weights_get_the_layouts_of_the_checkpoint(tiny, tmp_path, kind, only):
    folder, _ = quantize_checkpoint(tiny("qwen3_moe"), tmp_path, kind, only=only)
    real, dummy = load(folder), load(folder, load_format="dummy")
    assert layouts_of(dummy) == layouts_of(real)
    assert dummy.state_dict().keys() == real.state_dict().keys()


def test_random_weights_for_gpt_oss_have_mxfp4_experts(copy):
    folder = copy("gpt_oss", **GPT_OSS)
    floats = load(folder, load_format="dummy").get_parameter(GATE_UP)
    edit_json(folder / "config.json", quantization_config=mxfp4().config)
    model = load(folder, load_format="dummy")
    assert layouts_of(model) == {name: ("fp4", 32) for name in layouts_of(model) if ".experts." in name}
    assert 0 < (quantized_weights(model)[GATE_UP].dequantize().mT - floats).norm() < 0.15 * floats.norm()
