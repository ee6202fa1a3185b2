"""What `save_pretrained` writes of a quantised model is read by transformers, and by twinpass bit for bit."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from tests.models.checkpoint.test_multimodal import tensors_in, wrapped  # noqa: F401 (a fixture)
from tests.support import quantized_files as files
from tests.support.checkpoints import edit_json
from tests.support.family_rows import ROWS
from tests.support.oracle import random_prompts
from tests.support.quantized_layouts import LAYOUTS, Layout, round_model, round_to_layout
from twinpass import LLM, load_model
from twinpass.layers.quantized import quantized_weights, set_weight
from twinpass.models.load import ModelLoader
from twinpass.models.quantization.selection import weights_to_quantize
from twinpass.parity.checkpoints import align_checkpoint

IDS = torch.tensor(random_prompts(20))
WIDE = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 1}  # 192 is no multiple of a group of 128
UP = "model.layers.0.mlp.up_proj"
slow = pytest.mark.slow


def case(*values, is_slow=False):
    return pytest.param(*values, marks=[slow] if is_slow else [])


def folder_of(tiny, row, **config):
    return tiny(ROWS[row].model_type, **ROWS[row].tiny | config)


def rounded(folder, layout_of):
    """Load a float model, and round the weights that twinpass would to the layout that `layout_of(name)` gives."""
    model = load_model(folder, device="cpu")
    names = weights_to_quantize(model)
    return round_model(model, lambda name: layout_of(name) if name in names else None)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def read_by_transformers(folder, auto_class=AutoModelForCausalLM, **options):
    """Load a checkpoint with the package of its format. compressed-tensors is told to leave the inputs unrounded."""
    method = config_in(folder)["quantization_config"]["quant_method"]
    dequantizing = {"compressed-tensors": CompressedTensorsConfig, "fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
    if method in ("compressed-tensors", "bitsandbytes"):
        pytest.importorskip(method.replace("-", "_"))
    if method in dequantizing:
        options.setdefault("quantization_config", dequantizing[method](dequantize=True))
    options = {name: value for name, value in options.items() if value is not None}
    model, report = auto_class.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    assert not [key for key in report["unexpected_keys"] if "mtp" not in key]
    for parameter in model.parameters():  # transformers 5.17 dequantises experts to bfloat16
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
    if "quantization_config" in options:
        for module in model.modules():  # and it goes on rounding the inputs
            module.quantization_enabled = False
    return model


def assert_same_logits(model, other, tolerance=1e-4):
    with torch.no_grad():
        torch.testing.assert_close(other(IDS).logits, model(IDS).logits, atol=tolerance, rtol=0)


def assert_round_trip(model, folder):
    """Every weight comes back with its exact values, and quantised if it was."""
    again = load_model(folder, device="cpu")
    weights = quantized_weights(model)
    assert quantized_weights(again).keys() == weights.keys()
    for name, weight in quantized_weights(again).items():
        assert weight.format == weights[name].format
        assert torch.equal(weight.dequantize(torch.float64), weights[name].dequantize(torch.float64)), name
    for name, parameter in model.named_parameters():
        assert torch.equal(again.get_parameter(name), parameter), name
    return again


@pytest.mark.parametrize(
    ("row", "scheme"),
    [
        ("qwen3", "fp8"),
        ("qwen3", "int4"),
        ("qwen3", "nf4"),
        ("qwen3_moe", "fp8"),
        ("mixtral", "int4"),
        *(
            case(row, scheme, is_slow=True)
            for row in ROWS
            for scheme in ("fp8", "int4", "nf4")
            if row not in ("qwen3", "gpt_oss") and (row, scheme) not in (("qwen3_moe", "fp8"), ("mixtral", "int4"))
        ),
    ],
)
def test_a_model_that_was_quantised_while_loading(tiny, tmp_path, caplog, row, scheme):
    model = load_model(folder_of(tiny, row), device="cpu", quantization=scheme)
    with caplog.at_level(logging.WARNING, "twinpass"):
        model.save_pretrained(tmp_path)
    assert_round_trip(model, tmp_path)
    has_experts = any(weight.ndim == 3 for weight in quantized_weights(model).values())
    is_unreadable = has_experts and (scheme == "nf4" or "granite" in row)
    assert ("transformers cannot" in caplog.text) == is_unreadable
    if not is_unreadable:
        assert_same_logits(model, read_by_transformers(tmp_path, attn_implementation="eager"))


@pytest.mark.parametrize("scheme", ["int4", "fp8_weight_only", "fp8"])
def test_transformers_reads_it_with_no_argument(tiny, tmp_path, scheme):
    model = load_model(tiny(**WIDE, tie_word_embeddings=True), device="cpu", quantization=scheme)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert "lm_head.weight" not in tensors_in(tmp_path)
    assert_round_trip(model, tmp_path)
    theirs = read_by_transformers(tmp_path, quantization_config=None)
    if scheme != "fp8":
        assert_same_logits(model, theirs)
        return
    # compressed-tensors rounds the inputs, as our kernels do on a GPU.
    up = model.get_submodule(UP)
    up.weight.rounds_input = True
    x = torch.randn(5, WIDE["hidden_size"], generator=torch.Generator().manual_seed(0))
    theirs(IDS)  # which unpacks its weights
    torch.testing.assert_close(theirs.get_submodule(UP)(x[None])[0], up(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [LAYOUTS["int8"], LAYOUTS["int4-zeros"], Layout("int8", None, has_zeros=True)])
def test_integers_of_other_files(tiny, tmp_path, layout):
    model = rounded(tiny(**WIDE), lambda name: None if "o_proj" in name else layout)
    model.save_pretrained(tmp_path)
    assert "model.layers.0.self_attn.o_proj" in config_in(tmp_path)["quantization_config"]["ignore"]
    assert_round_trip(model, tmp_path)
    assert_same_logits(model, read_by_transformers(tmp_path, quantization_config=None))


def test_two_formats_and_float_experts_in_one_model(tiny, tmp_path):
    def layout_of(name):
        if "experts" not in name:
            return LAYOUTS["fp8-row"]
        return None if "layers.0" in name else Layout("int4", 4)

    model = rounded(tiny("qwen3_moe"), layout_of)
    model.save_pretrained(tmp_path)
    assert_round_trip(model, tmp_path)
    assert_same_logits(model, read_by_transformers(tmp_path))


@pytest.mark.parametrize(
    ("row", "scheme"),
    [("granitemoe", "fp8"), case("gpt_oss", "int4", is_slow=True), case("mixtral", "nf4", is_slow=True)],
)
def test_transformers_reads_any_family_whose_experts_stay_floats(tiny, tmp_path, row, scheme):
    model = ModelLoader.read(folder_of(tiny, row), device="cpu", quantization=scheme, keep_float=["experts"]).build()
    model.save_pretrained(tmp_path)
    assert_round_trip(model, tmp_path)
    assert_same_logits(model, read_by_transformers(tmp_path, attn_implementation="eager"))


def with_shared_scales(model, block_rows):
    for weight in quantized_weights(model).values():
        first_rows = torch.arange(weight.shape[-2]) // block_rows * block_rows
        weight.scales = weight.scales[..., first_rows, :]
    return model


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "fp8"), ("qwen3", "compressed-tensors")])
def test_block_fp8(tiny, tmp_path, family, method):
    """Only compressed-tensors can say that the inputs are not rounded."""
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "moe_intermediate_size": 128}
    model = with_shared_scales(rounded(tiny(family, **WIDE | sizes), lambda _: LAYOUTS["fp8-block"]), 128)
    model.quantization = None if method == "fp8" else "fp8_weight_only"
    model.save_pretrained(tmp_path / "first")
    assert_round_trip(model, tmp_path / "first").save_pretrained(tmp_path / "second")
    assert config_in(tmp_path / "second")["quantization_config"]["quant_method"] == method
    scales = "model.layers.0.self_attn.q_proj.weight_scale" + ("_inv" if method == "fp8" else "")
    assert tensors_in(tmp_path / "second")[scales].shape == (2, 2)
    assert_same_logits(model, read_by_transformers(tmp_path / "second"))


def decode_gptq(tensors, module, zero_offset):
    """Return the matrix `[N, K]` as GPTQModel's plain PyTorch layer computes it."""
    shifts = torch.arange(0, 32, 4)
    codes = (tensors[f"{module}.qweight"][:, None] >> shifts[:, None] & 15).flatten(0, 1)
    zeros = (tensors[f"{module}.qzeros"][..., None] >> shifts & 15).flatten(1) + zero_offset
    groups = tensors[f"{module}.g_idx"].long()
    return (tensors[f"{module}.scales"][groups].double() * (codes - zeros[groups])).T


@pytest.mark.parametrize(("zero", "version"), [(1, "gptq"), (0, "gptq_v2")])
def test_activation_order_is_written_as_gptq(tiny, tmp_path, zero, version):
    model = rounded(tiny(**WIDE), lambda name: None if "o_proj" in name else LAYOUTS["int4-reordered"])
    weight = model.get_submodule(UP).weight
    weight.zeros[3, 1] = zero
    model.save_pretrained(tmp_path)
    config = config_in(tmp_path)["quantization_config"]
    assert (config["checkpoint_format"], config["desc_act"], config["group_size"]) == (version, True, 128)
    assert torch.equal(decode_gptq(tensors_in(tmp_path), UP, zero), weight.dequantize(torch.float64))
    assert_round_trip(model, tmp_path)


def test_gptq_whose_layers_differ_replaces_autogptqs_files(tiny, tmp_path):
    exceptions = {r"+:.*down_proj": {"group_size": 32}, r"+:.*q_proj": {"bits": 8}}
    kinds = {"down_proj": files.gptq(4, 32, desc_act=True), "q_proj": files.gptq(8, desc_act=True)}
    usual = files.gptq(desc_act=True, dynamic=exceptions)
    folder, _ = files.quantize_checkpoint(
        tiny(), tmp_path, usual, kind_of=lambda name: kinds.get(name.split(".")[-2], usual)
    )
    g_idx = f"{UP}.g_idx"
    files.edit_tensors(folder, lambda tensors: tensors[g_idx][:6].fill_(0))  # groups of uneven sizes
    before = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-16g.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(usual.config))
    edit_json(folder / "config.json", "quantization_config")

    model = load_model(folder, device="cpu")
    model.save_pretrained(folder)
    assert_round_trip(model, folder)
    assert not [*folder.glob("gptq_model*"), *folder.glob("quantize_config.json")]
    torch.testing.assert_close(tensors_in(folder), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        pytest.param(lambda: files.fp8((16, 32)), "fp8", id="block-fp8"),
        pytest.param(
            lambda: files.fp8(None, input_role="input_scale"), "compressed-tensors", id="static-fp8", marks=slow
        ),
        pytest.param(lambda: files.awq(), "compressed-tensors", id="awq"),
        pytest.param(lambda: files.gptq(8, -1), "compressed-tensors", id="gptq", marks=slow),
        pytest.param(lambda: files.gptq(4, 32, desc_act=True), "gptq", id="activation-order"),
        pytest.param(lambda: files.nf4(compress_statistics=True, blocksize=64), "bitsandbytes", id="double-nf4"),
        pytest.param(
            lambda: files.compressed(num_bits=8, type="float", strategy="tensor"),
            "compressed-tensors",
            id="fp8",
            marks=slow,
        ),
    ],
)
def test_what_was_read_is_written_with_the_layer_that_is_not_run(tiny, tmp_path, kind, method):
    """GLM's checkpoints end with a layer that predicts further tokens, and that is quantised with the others."""
    source = folder_of(tiny, "glm4_moe", moe_intermediate_size=32, num_hidden_layers=3)
    folder, twin = files.quantize_checkpoint(source, tmp_path, kind())
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    (folder / "quantize_config.json").write_text("{}")
    model = load_model(folder, device="cpu")

    model.save_pretrained(tmp_path / "saved")
    assert config_in(tmp_path / "saved")["quantization_config"]["quant_method"] == method
    assert_round_trip(model, tmp_path / "saved")
    unused = "model.layers.2.mlp.experts.1.up_proj.weight"
    assert (tensors_in(tmp_path / "saved")[unused].dtype == torch.float8_e4m3fn) == (method == "fp8")

    whole = load_model(tmp_path / "saved", device="cpu", num_hidden_layers=3, num_nextn_predict_layers=0)
    assert_same_logits(load_model(twin, device="cpu"), whole)
    model.dequantize().save_pretrained(folder)
    torch.testing.assert_close(tensors_in(folder)[unused], tensors_in(twin)[unused])
    assert not (folder / "quantize_config.json").exists()


def gpt_oss(tiny):
    return folder_of(tiny, "gpt_oss", hidden_size=64, intermediate_size=32)


def test_mxfp4(tiny, tmp_path):
    model = rounded(gpt_oss(tiny), lambda name: LAYOUTS["fp4"] if "experts" in name else None)
    model.save_pretrained(tmp_path)
    assert_round_trip(model, tmp_path)
    assert_same_logits(model, read_by_transformers(tmp_path, attn_implementation="eager"))


def test_nf4_experts_are_what_bitsandbytes_decodes(tiny, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    model = load_model(tiny("granitemoe"), device="cpu", quantization="nf4")
    model.save_pretrained(tmp_path)
    assert_round_trip(model, tmp_path)
    tensors = tensors_in(tmp_path)
    name = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    state = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
    decoded = functional.dequantize_4bit(tensors[name], functional.QuantState.from_dict(state, "cpu"))
    assert torch.equal(decoded, model.model.layers[1].block_sparse_moe.experts.gate_up_proj.dequantize()[3, 20:])


@pytest.mark.parametrize(
    ("wrapper", "scheme"),
    [
        ("gemma3", "int4"),
        case("qwen3_5", "nf4", is_slow=True),
        *(case(wrapper, "fp8", is_slow=True) for wrapper in ("qwen3_5", "qwen3_5_moe", "mistral3")),
        case("gemma3", "nf4", is_slow=True),
    ],
)
def test_a_multimodal_model_keeps_its_tower_in_floats(wrapped, tmp_path, wrapper, scheme):  # noqa: F811
    model = load_model(wrapped(wrapper), device="cpu", quantization=scheme)
    model.save_pretrained(tmp_path / "whole")
    assert "quantization_config" not in config_in(tmp_path / "whole")["text_config"]
    has_experts = "moe" in wrapper
    options = {"attn_implementation": "eager"} | (
        {} if has_experts or scheme == "fp8" else {"quantization_config": None}
    )
    assert_same_logits(model, read_by_transformers(tmp_path / "whole", AutoModelForImageTextToText, **options))

    again = assert_round_trip(model, tmp_path / "whole")
    if scheme == "fp8":
        align_checkpoint(str(tmp_path / "whole"), "Hello", None, 1, False, "auto", "cpu", "auto").raise_if_failed()
    again.save_pretrained(tmp_path / "text", text_only=True)
    assert_round_trip(model, tmp_path / "text")
    again.dequantize().save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats" / "config.json").read_text()
    assert_same_logits(model, load_model(tmp_path / "floats", device="cpu"))


def test_an_engines_stacked_weights_and_a_state_dict(tiny, tmp_path):
    model = LLM(tiny("qwen3_moe"), device="cpu", max_model_len=32, quantization="int4").model
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_round_trip(model, tmp_path)
    partial_state = {key: value for key, value in model.state_dict().items() if "q_proj.weight.scales" not in key}
    with pytest.raises(ValueError, match=r"neither model\.layers\.0\.self_attn\.q_proj\.weight nor"):
        model.save_pretrained(tmp_path, state_dict=partial_state)


def test_dequantize(tiny, tmp_path):
    model = rounded(gpt_oss(tiny), lambda name: LAYOUTS["fp4"] if "experts" in name else None)
    model.save_pretrained(tmp_path)
    floats = load_model(tmp_path, device="cpu").dequantize()
    assert not quantized_weights(floats)
    assert all(parameter.requires_grad for parameter in floats.parameters())
    floats.save_pretrained(tmp_path)
    assert "quantization_config" not in config_in(tmp_path)
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"))


def test_what_no_format_holds_is_refused_and_the_folder_stays(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    before = load_file(folder / "model.safetensors")
    mixed = load_model(tiny(), device="cpu", quantization="int4")
    set_weight(mixed, f"{UP}.weight", round_to_layout(torch.ones(80, 48), LAYOUTS["nf4"]))
    refused = {
        "int4 and nf4, which no file format holds together": mixed,
        "are not the blocks of 64": rounded(tiny(), lambda _: Layout("nf4", 16)),
        "experts of gpt_oss only in floats or in MXFP4": load_model(gpt_oss(tiny), device="cpu", quantization="nf4"),
        "only its experts quantised": rounded(gpt_oss(tiny), lambda _: LAYOUTS["fp4"]),
        "GPTQ needs multiples of 8": rounded(tiny("qwen3_moe"), lambda _: LAYOUTS["int4-reordered"]),
    }
    for message, model in refused.items():
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(folder)
    assert load_file(folder / "model.safetensors").keys() == before.keys()


def test_rwkv_has_no_quantised_files(tmp_path):
    model = load_model("tests/release/215acac/models/rwkv7", device="cpu", quantization="int4")
    with pytest.raises(ValueError, match="no quantised file format for rwkv7"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="floats alone"):
        model.save_pth(tmp_path / "model.pth")
