"""Each file format gives the weights of its oracle, bit for bit, and the logits of transformers' model of them."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support.checkpoints import edit_json
from tests.support.family_rows import ROWS
from tests.support.oracle import reference_model
from tests.support.quantized_files import (
    WEIGHTS,
    FileKind,
    assert_is_twin,
    awq,
    compressed,
    fp8,
    gptq,
    layouts_of,
    mxfp4,
    nf4,
    observe,
    quantize_checkpoint,
    round_to_integers,
)
from twinpass import load_model

DYNAMIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
FP8 = {"num_bits": 8, "type": "float", "inputs": DYNAMIC_FP8}
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"  # [192, 48]
DOWN_PROJ = "model.layers.0.mlp.down_proj.weight"  # [48, 80]
MOE = {"moe_intermediate_size": 32}


def load(folder, **options):
    return load_model(folder, device="cpu", **options)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_block_fp8_that_transformers_writes_and_reads(tiny, tmp_path, family):
    config = FineGrainedFP8Config(weight_block_size=(4, 4))
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def encode(weight):
        return quantizer.convert({"weight": weight}), weight

    folder, _ = quantize_checkpoint(tiny(family), tmp_path, FileKind(config.to_dict(), encode))
    oracle = reference_model(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_is_twin(load(folder), oracle, {("fp8", 4)})


def test_ministrals_static_fp8_equals_transformers(tiny, tmp_path):
    kind = fp8(None, input_role="activation_scale", scales_dtype=torch.bfloat16)
    folder, _ = quantize_checkpoint(tiny("ministral3", **ROWS["ministral3"].tiny), tmp_path, kind)
    oracle = reference_model(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_is_twin(load(folder), oracle, {("fp8", 48), ("fp8", 80), ("fp8", 192)})


def test_mxfp4_equals_transformers(tiny, tmp_path):
    source = tiny("gpt_oss", **ROWS["gpt_oss"].tiny | {"hidden_size": 96, "intermediate_size": 32})
    folder, _ = quantize_checkpoint(source, tmp_path, mxfp4(), only="experts")
    oracle = reference_model(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    assert_is_twin(load(folder), oracle, {("fp4", 32)})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.bfloat16},
        {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
    ],
)
def test_nf4_that_transformers_saves(tiny, tmp_path, options):
    functional = pytest.importorskip("bitsandbytes.functional")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    oracle = reference_model(tiny())
    with torch.compiler.set_stance("force_eager"):
        saved = AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=config, device_map="cpu")
        saved.save_pretrained(tmp_path)
        states = {name: p.quant_state for name, p in saved.named_parameters() if hasattr(p, "quant_state")}
        for name, state in states.items():
            oracle.get_parameter(name).data = functional.dequantize_4bit(saved.get_parameter(name).data, state)
    model = load(tmp_path)
    assert layouts_of(model).keys() == states.keys()
    assert_is_twin(model, oracle, {("nf4", 16), ("nf4", 64)})


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])  # Granite's experts are quantised as one stack
@pytest.mark.parametrize("options", [{"compress_statistics": True, "quant_storage": torch.float32}, {"blocksize": 128}])
def test_nf4_experts_and_odd_sizes(tiny, tmp_path, family, options):
    pytest.importorskip("bitsandbytes")
    source = tiny(family, hidden_size=45, intermediate_size=21, moe_intermediate_size=21)
    folder, twin = quantize_checkpoint(source, tmp_path, nf4(**options))
    assert_is_twin(load(folder), reference_model(twin), {("nf4", 1), ("nf4", 64)})


def test_several_groups_that_compressed_tensors_saves(tiny, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    groups = {
        "rest": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16, "symmetric": False}},
        "pattern": {"targets": ["re:.*(down|o)_proj$"], "weights": {"num_bits": 8, "strategy": "channel"}},
        "name": {
            "targets": ["model.layers.0.mlp.down_proj"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]},
            "input_activations": DYNAMIC_FP8,
        },
    }
    oracle = reference_model(tiny())
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head", r"re:.*1\.self_attn\.k_proj"])
    apply_quantization_config(oracle, config, show_progress=False)
    for module in oracle.modules():
        if hasattr(module, "quantization_scheme"):
            scales, zeros = observe(module.weight.data, module.quantization_scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = scales, zeros
    compressor = ModelCompressor.from_pretrained_model(oracle)
    compressor.compress_model(oracle)
    oracle.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(oracle)
    floats = reference_model(tiny())
    floats.load_state_dict({name: oracle.get_parameter(name) for name in floats.state_dict()})

    model = load(tmp_path)
    assert layouts_of(model)[DOWN_PROJ] == ("fp8", 32)
    assert "model.layers.1.self_attn.k_proj.weight" not in layouts_of(model)
    assert_is_twin(model, floats, {("int4", 16), ("int8", 80), ("int8", 192), ("fp8", 32)})


@pytest.mark.parametrize(
    ("arguments", "layout"),
    [
        (FP8 | {"strategy": "tensor"}, ("fp8", 48)),
        (FP8 | {"strategy": "channel"}, ("fp8", 48)),
        (FP8 | {"strategy": "block", "block_structure": [8, 32]}, ("fp8", 32)),
        ({"num_bits": 4, "group_size": 4}, ("int4", 4)),
        ({"num_bits": 4, "strategy": "channel", "symmetric": False}, ("int4", 48)),
        ({"num_bits": 8, "group_size": 4, "symmetric": False}, ("int8", 4)),
        ({"num_bits": 8, "strategy": "tensor"}, ("int8", 48)),
    ],
)
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_compressed_tensors_schemes(tiny, tmp_path, family, arguments, layout):
    pytest.importorskip("compressed_tensors")
    folder, twin = quantize_checkpoint(tiny(family), tmp_path, compressed(**arguments))
    model = load(folder)
    assert layouts_of(model)[Q_PROJ] == layout
    assert_is_twin(model, reference_model(twin))


@pytest.mark.parametrize(("family", "entries"), [("qwen3", {}), ("qwen3_moe", MOE)])
def test_awq_equals_compressed_tensors_converter(tiny, tmp_path, family, entries):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    folder, twin = quantize_checkpoint(tiny(family, **entries), tmp_path, awq())
    converter = AutoAWQConverter(group_size=16)
    args = converter.update_config(None).config_groups["config_group_0"].weights
    stored = load_file(folder / WEIGHTS)
    twin_weights = load_file(twin / WEIGHTS)
    for module in (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")):
        tensors = [stored[f"{module}.{role}"] for role in ("qweight", "scales", "qzeros")]
        codes, scales, zeros = converter._convert_gemm_module(*tensors)
        assert torch.equal(dequantize(codes, scales.float(), zeros, args), twin_weights[f"{module}.weight"])
    assert_is_twin(load(folder), reference_model(twin), {("int4", 16)})


@pytest.mark.parametrize(
    "kind",
    [
        gptq(4, 32),
        gptq(4, 32, sym=False, desc_act=True),
        gptq(8, 32, sym=False, desc_act=True, checkpoint_format="gptq_v2"),
        gptq(8, -1),
        gptq(4, -1, sym=False, desc_act=True),
        awq(32),
        fp8((32, 32)),
        fp8((128, 128), scales_dtype=torch.bfloat16),
        fp8(None, "weight_scale", "input_scale"),
    ],
)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_sizes_that_are_no_multiple_of_a_group_or_a_word(tiny, tmp_path, family, kind):
    source = tiny(family, hidden_size=45, intermediate_size=75, moe_intermediate_size=37)
    folder, twin = quantize_checkpoint(source, tmp_path, kind)
    assert_is_twin(load(folder), reference_model(twin))


def test_compressed_tensors_activation_order(tiny, tmp_path):
    """Its version 0.21 cannot write this any more, so the words come from its packer and the order from GPTQ's."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    def encode(weight):
        g_idx = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)) // 16
        codes, scales, zeros, values = round_to_integers(weight, 4, g_idx, symmetric=False)
        tensors = {"weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4), "weight_scale": scales}
        return tensors | {"weight_zero_point": (zeros - 8).to(torch.int8), "weight_g_idx": g_idx.int()}, values

    config = compressed(num_bits=4, group_size=16, symmetric=False).config
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    folder, twin = quantize_checkpoint(tiny("qwen3_moe", **MOE), tmp_path, FileKind(config, encode))
    assert_is_twin(load(folder), reference_model(twin), {("int4", 16)})

    older = shutil.copytree(folder, tmp_path / "older")
    edit_json(older / "config.json", "quantization_config", compression_config=config)
    assert_is_twin(load(older), reference_model(twin))
