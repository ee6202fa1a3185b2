"""A quantised candidate is compared with its dequantised weights, so only a fault shows, and not what rounding lost."""

import copy

import pytest
import torch

from tests.support.adapters import randomise
from tests.support.family_rows import ROWS
from tests.support.oracle import random_prompts, reference_model
from tests.support.quantized_layouts import LAYOUTS, round_model
from twinpass import LLM, load_model, lora, parity
from twinpass.layers.quantized import quantized_weights
from twinpass.ops.fp8 import has_fp8_tensor_cores

IDS = torch.tensor(random_prompts(12))
UP = "model.layers.1.mlp.up_proj"
EXPERTS = "model.layers.1.mlp.experts"


def quantized(folder, layout, dtype="float32", rounds_input=False, device="cpu", backend="auto"):
    model = load_model(folder, dtype, device, backend)
    return round_model(model, lambda name: LAYOUTS[layout], rounds_input)


def engine(folder, scheme, dtype="float32", device="cpu"):
    return LLM(folder, dtype, device, max_model_len=64, max_num_batched_tokens=16, num_kv_blocks=4, quantization=scheme)


def blamed(report, phase="forward"):
    return [row.name for row in report.failures if row.phase == phase]


def scale_output(model, name, factor):
    return model.get_submodule(name).register_forward_hook(lambda _, __, output: factor * output)


@pytest.mark.parametrize(
    ("row", "layout"),
    [
        ("qwen3", "int4-reordered"),
        ("qwen3", "int8"),
        ("qwen3_moe", "nf4"),
        ("gpt_oss", "fp4"),
        *(
            pytest.param(row, layout, marks=pytest.mark.slow)
            for row in ("qwen3_moe", "qwen3_next", "phi3")
            for layout in ("fp8-row", "fp8-block", "int4", "int4-zeros")
        ),
    ],
)
def test_the_float_model_serves_as_the_reference(tiny, row, layout):
    folder = tiny(ROWS[row].model_type, **ROWS[row].tiny)
    reference = reference_model(folder, attn_implementation="eager")
    before = [(name, weight, weight.clone()) for name, weight in reference.named_parameters()]
    report = parity.align(quantized(folder, layout), reference, IDS, backward=True)
    report.raise_if_failed()
    assert "dequantised weights" in report.notes[0]
    assert max(row.budget for row in report.rows if row.phase == "forward") < 1e-4
    for (name, weight), (old_name, old_weight, values) in zip(reference.named_parameters(), before, strict=True):
        assert (name, weight is old_weight, torch.equal(weight, values)) == (old_name, True, True)


@pytest.mark.parametrize(("family", "module"), [("qwen3", UP), ("qwen3_moe", EXPERTS)])
def test_a_fault_far_smaller_than_the_loss_by_quantising_is_blamed(tiny, family, module):
    llm = engine(tiny(family), "nf4")
    scale_output(llm.model, module, 1.001)
    assert blamed(parity.align(llm, reference_model(tiny(family)), IDS, decode_steps=1)) == [module]


def test_a_dequantised_reference_keeps_its_weights_so_a_wrong_scale_shows(tiny):
    model = quantized(tiny(), "int4")
    reference = reference_model(tiny())
    reference.load_state_dict(copy.deepcopy(model).dequantize().state_dict())
    model.get_submodule(UP).weight.scales *= 1.02
    assert blamed(parity.align(model, reference, IDS)) == [UP]


def test_codes_that_were_not_made_from_the_reference_fail(tiny):
    model = quantized(tiny(), "int8")
    weight = model.get_submodule(UP).weight
    weight.codes = weight.codes.flip(1)
    assert blamed(parity.align(model, reference_model(tiny()), IDS)) == [f"{UP}.weight"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("row", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_the_reference_rounds_the_inputs_that_the_candidate_rounds(tiny, row, dtype):
    folder = tiny(ROWS[row].model_type, **ROWS[row].tiny)
    model = quantized(folder, "fp8-block", dtype, rounds_input=True)
    reference = reference_model(folder, attn_implementation="eager")
    parity.align(model, reference, IDS, backward=True).raise_if_failed()

    o_proj = "model.layers.0.self_attn.o_proj"
    with scale_output(model, o_proj, 1.025), scale_output(model, EXPERTS, 1.2):  # the first is below FP8's own noise
        assert blamed(parity.align(model, reference, IDS)) == [o_proj, EXPERTS]


def test_an_engine_that_rounds_its_inputs(tiny):
    llm = engine(tiny("qwen3_moe"), "fp8")
    for weight in quantized_weights(llm.model).values():
        weight.rounds_input = True
    parity.align(llm, reference_model(tiny("qwen3_moe")), random_prompts(20, 3), decode_steps=2).raise_if_failed()


def with_adapter(model):
    lora.add(model, rank=3)
    randomise(model)
    return model


@pytest.mark.parametrize(("layout", "rounds_input"), [("nf4", False), ("fp8-row", True)])
def test_the_gradients_of_adapters(tiny, layout, rounds_input):
    model = with_adapter(quantized(tiny("qwen3_moe"), layout, rounds_input=rounds_input))
    reference = copy.deepcopy(model)
    report = parity.align(model, reference, IDS, backward=True)
    report.raise_if_failed()
    assert any(row.name.startswith(f"{EXPERTS}.lora") for row in report.rows)
    assert quantized_weights(reference).keys() == quantized_weights(model).keys()
    assert torch.equal(reference(IDS).logits, model(IDS).logits)

    q_proj = "model.layers.1.self_attn.q_proj"
    model.get_submodule(q_proj).register_full_backward_hook(lambda _, grads, __: (1.05 * grads[0],))
    assert blamed(parity.align(model, reference, IDS, backward=True), "backward") == [q_proj]


@pytest.mark.parametrize(
    ("layout", "rounds_input"), [pytest.param("int4-zeros", False, marks=pytest.mark.slow), ("fp8-row", True)]
)
def test_gradcheck(tiny, layout, rounds_input):
    model = with_adapter(quantized(tiny("qwen3_moe"), layout, rounds_input=rounds_input))
    report = parity.gradcheck(model, lambda model: model(IDS, labels=IDS).loss, only=r"0\.mlp.*down.*[bB]", samples=2)
    report.raise_if_failed()
    assert any("unrounded" in note for note in report.notes) == rounds_input
    assert {weight.rounds_input for weight in quantized_weights(model).values()} == {rounds_input}


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "scheme"), [("qwen3", "fp8"), ("qwen3_moe", "fp8"), ("qwen3_moe", "nf4")])
def test_an_engine_on_the_gpu(tiny, family, scheme):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    folder = tiny(family, **sizes, **({"moe_intermediate_size": 128} if family == "qwen3_moe" else {}))
    llm = engine(folder, scheme, "bfloat16", "cuda")
    rounds_input = scheme == "fp8" and has_fp8_tensor_cores(llm.model.device)
    assert {weight.rounds_input for weight in quantized_weights(llm.model).values()} == {rounds_input}
    reference = reference_model(folder, torch.bfloat16).cuda()
    report = parity.align(llm, reference, random_prompts(37, 3), decode_steps=3, backward=True)
    report.raise_if_failed()
    assert ("The FP8 weights round their inputs to FP8." in report.notes) == rounds_input
    o_proj = "model.layers.0.self_attn.o_proj"
    scale_output(llm.model, o_proj, 1.025)
    assert blamed(parity.align(llm, reference, random_prompts(37), decode_steps=1)) == [o_proj]
