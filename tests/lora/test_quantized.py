"""QLoRA: adapters on quantised weights, against PEFT with bitsandbytes, and their files and merges."""

import json
import logging
import warnings
import weakref

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests.support.adapters import loaded_by_peft, randomise
from tests.support.checkpoints import SMOLLM
from tests.support.family_rows import ROWS
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import assert_rule, each_device, error
from twinpass import load_model, lora
from twinpass.layers.quantized import quantized_weights
from twinpass.lora.targets import find_targets
from twinpass.ops import QuantizedWeight

IDS = torch.tensor(random_prompts(7, 7))
POSITIONS = torch.arange(7).expand(2, -1)  # With these, attention runs on our kernel.
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# bitsandbytes runs its blocks of 64 across the rows of a weight, unless they divide each row.
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def bitsandbytes_model(folder, **options):
    """Return transformers' model with its projections in bitsandbytes' NF4, computing in float32."""
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32, **options
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, device_map="cpu"
    )


def adapted(folder, scheme, **options):
    """Return the model of a folder, quantised while loading, with a random adapter."""
    return randomise(lora.add(load_model(folder, device="cpu", quantization=scheme), rank=4, alpha=6, **options))


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train_steps(model, batches, lr):
    """Make a step of AdamW on each batch, and return the losses."""
    optimiser = torch.optim.AdamW(trainable(model.train()), lr)
    losses = []
    for ids in batches:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def assert_follows_peft(folder, batches, scratch, lr, loss_tolerance):
    """Train PEFT's new adapter there and here, and compare the losses and what the steps have added to the factors."""
    config = LoraConfig(r=8, lora_alpha=16, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
    oracle = get_peft_model(bitsandbytes_model(folder), config)
    oracle.save_pretrained(scratch)
    model = lora.load(load_model(folder, "float32", "cpu", quantization="nf4"), scratch)
    model.gradient_checkpointing_enable()
    flatten = torch.nn.utils.parameters_to_vector
    initial = flatten(trainable(model)).detach()
    losses = train_steps(model, batches, lr)
    expected_losses = train_steps(oracle, batches, lr)
    assert losses[:2] == pytest.approx(expected_losses[:2], abs=1e-4)
    assert losses == pytest.approx(expected_losses, abs=loss_tolerance)
    assert losses[-1] < losses[0] - 0.1
    assert error(flatten(trainable(model)) - initial, flatten(trainable(oracle)) - initial) < 5e-3


def test_ten_steps_follow_peft_with_bitsandbytes(tiny, tmp_path):
    assert_follows_peft(tiny(**WHOLE_BLOCKS), [IDS] * 10, tmp_path, lr=1e-3, loss_tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.hub
def test_ten_steps_on_smollm2_follow_peft_with_bitsandbytes(tmp_path):
    verses = [f"On day {day} the ferry left the harbour at dawn, and carried {day + 3} sheep." for day in range(10)]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    batches = [tokenizer(verse, return_tensors="pt").input_ids for verse in verses]
    # AdamW amplifies rounding errors. By the tenth step, PEFT's own loss is 2e-3 from that of a run in float64.
    assert_follows_peft(SMOLLM, batches, tmp_path, lr=2e-4, loss_tolerance=5e-3)


@pytest.mark.parametrize("family", ["qwen3", "glm4_moe"])
def test_peft_loads_our_adapter_on_bitsandbytes_without_a_warning(tiny, tmp_path, family):
    """bitsandbytes leaves stacked experts in floats, so the MoE is read from the checkpoint that it writes."""
    folder = tiny(family, **ROWS[family].tiny | WHOLE_BLOCKS)
    base = bitsandbytes_model(folder)
    if family == "glm4_moe":
        base.save_pretrained(tmp_path / "base")
        folder = tmp_path / "base"
    model = adapted(folder, "nf4")
    lora.save(model, tmp_path / "adapter")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        oracle = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert error(logits(model), logits(oracle.train())) < 1e-5  # In eval mode bitsandbytes may compute in bfloat16.


def test_a_bitsandbytes_checkpoint_merges_into_floats(tiny, tmp_path):
    bitsandbytes_model(tiny(**WHOLE_BLOCKS), bnb_4bit_use_double_quant=True).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map="cpu")
    oracle = randomise(get_peft_model(base, LoraConfig(r=4, target_modules=PROJECTIONS))).train()
    oracle.save_pretrained(tmp_path / "adapter")
    lora.merge_and_save(tmp_path / "adapter", tmp_path / "merged")
    config = json.loads((tmp_path / "merged/config.json").read_text())
    assert "quantization_config" not in config
    assert config["dtype"] == "float32"
    assert error(logits(reference_model(tmp_path / "merged")), logits(oracle)) < 1e-5
    with pytest.raises(ValueError, match="is quantised already"):
        lora.merge_and_save(tmp_path / "adapter", tmp_path / "other", quantization="none")


@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "nf4"), ("gpt_oss", "int4"), ("qwen3_next", "fp8")])
def test_a_merge_is_the_float_model_that_was_trained(tiny, tmp_path, family, scheme):
    folder = tiny(family, **(ROWS[family].tiny if family in ROWS else {}))
    model = adapted(folder, scheme, expert_rank=2)
    expected = logits(model)
    lora.save(model, tmp_path / "adapter")
    lora.merge_and_save(tmp_path / "adapter", tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert error(logits(reference_model(tmp_path / "merged")), expected) < 1e-5

    lora.merge(model)
    assert not quantized_weights(model)
    assert not trainable(model)
    assert error(logits(model), expected) < 1e-5


@pytest.mark.parametrize(("dtype", "saved_dtype"), [("auto", torch.bfloat16), ("float32", torch.float32)])
def test_a_merge_has_the_codes_of_a_training_in_a_narrower_dtype(tiny, tmp_path, dtype, saved_dtype):
    model = randomise(lora.add(load_model(tiny(), "bfloat16", "cpu", quantization="int4")))
    lora.save(model, tmp_path / "adapter")
    lora.merge_and_save(tmp_path / "adapter", tmp_path / "merged", dtype=dtype)
    merged = load_file(tmp_path / "merged/model.safetensors")
    for name, expected in lora.merge(model if dtype == "auto" else model.float()).state_dict().items():
        torch.testing.assert_close(merged[name], expected, rtol=0, atol=0)


def test_a_merge_of_a_quantised_base_holds_one_float_weight_at_a_time(tiny, tmp_path, monkeypatch):
    lora.save(adapted(tiny(), "nf4"), tmp_path / "adapter")
    made = []

    def dequantize(weight, real_dequantize=QuantizedWeight.dequantize):
        assert sum(floats() is not None for floats in made) <= 1  # The writer's loop still names the last one.
        floats = real_dequantize(weight)
        made.append(weakref.ref(floats))
        return floats

    monkeypatch.setattr(QuantizedWeight, "dequantize", dequantize)
    lora.merge_and_save(tmp_path / "adapter", tmp_path / "merged")
    assert len(made) == 14


def test_an_adapter_merges_into_the_original_floats_on_request(tiny, tmp_path, caplog):
    folder = tiny("qwen3_moe")
    model = adapted(folder, "int4", expert_rank=2)
    lora.save(model, tmp_path / "adapter")
    lora.merge_and_save(tmp_path / "adapter", tmp_path / "merged", quantization="none")
    assert "was trained on" not in caplog.text
    merged = logits(reference_model(tmp_path / "merged"))
    assert error(merged, logits(loaded_by_peft(folder, tmp_path / "adapter"))) < 1e-5
    assert error(merged, logits(model)) > 1e-2
    with pytest.raises(ValueError, match=r"quantization must be auto, none or one of .*nf4.*, not 'q4'"):
        lora.merge_and_save(tmp_path / "adapter", tmp_path / "other", quantization="q4")


@pytest.mark.parametrize(
    ("trained_on", "loaded_on", "present"),
    [("nf4", "nf4", None), (None, "nf4", None), ("nf4", None, "floats"), ("nf4", "int4", "int4")],
)
def test_another_base_than_that_of_the_training_gets_a_warning(tiny, tmp_path, caplog, trained_on, loaded_on, present):
    lora.save(adapted(tiny(), trained_on), tmp_path)
    with caplog.at_level(logging.WARNING, "twinpass"):
        lora.load(load_model(tiny(), quantization=loaded_on), tmp_path)
    assert len(caplog.records) == (present is not None)
    if present:
        assert f"trained on nf4 weights, and this model's are {present}" in caplog.text
        assert "quantization='nf4'" in caplog.text


@pytest.mark.parametrize(("use_rslora", "scale"), [(False, 0.5), (True, 2.0)])
def test_experts_take_a_rank_of_their_own_at_the_same_scale(tiny, use_rslora, scale):
    model = lora.add(load_model(tiny("qwen3_moe")), rank=16, alpha=8, use_rslora=use_rslora, expert_rank=4)
    targets = [target for target in find_targets(model).values() if target.adapter is not None]
    found = {(bool(target.part), target.adapter.A.shape[-2], target.adapter.scale) for target in targets}
    assert found == {(False, 16, scale), (True, 4, scale)}


def test_the_experts_rank_leaves_the_scale_of_a_pattern(tiny):
    model = lora.add(load_model(tiny("qwen3_moe")), rank=16, alpha_pattern={"down_proj": 64}, expert_rank=4)
    adapter = model.model.layers[0].mlp.experts.lora["down_proj"]
    assert (adapter.A.shape[1], adapter.scale) == (4, 4.0)


def test_a_rank_for_the_experts_is_checked(tiny):
    with pytest.raises(ValueError, match="no adapted weight is an expert's"):
        lora.add(load_model(tiny()), expert_rank=4)
    with pytest.raises(ValueError, match="a rank must be an integer of at least 1, not 0"):
        lora.add(load_model(tiny("qwen3_moe")), expert_rank=0)


def gradients(model):
    loss = model(IDS, labels=IDS, position_ids=POSITIONS).loss
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, trainable(model))])


@each_device
def test_checkpointed_kernels_give_the_gradients_of_the_dequantised_model(tiny, device):
    folder = tiny(num_hidden_layers=1, **WHOLE_BLOCKS)
    model = randomise(lora.add(load_model(folder, "float32", device, backend="triton", quantization="nf4"), rank=4))
    model.gradient_checkpointing_enable()
    layer = model.model.layers[0]
    hidden = torch.ones(1, WHOLE_BLOCKS["hidden_size"], device=device)
    assert layer.self_attn.can_run_frozen(hidden)
    assert layer.mlp.can_run_frozen(hidden)
    floats = load_model(folder, "float64", "cpu", quantization="nf4").dequantize()
    assert error(gradients(model), gradients(randomise(lora.add(floats, rank=4)))) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "scheme", "autocast"), [("qwen3_moe", "nf4", False), ("qwen3", "int4", True), ("qwen3", "fp8", False)]
)
def test_gradients_in_bfloat16_keep_the_error_rule(tiny, family, scheme, autocast):
    def gradients_in(backend, dtype):
        model = load_model(tiny(family, **WHOLE_BLOCKS), "bfloat16", "cuda", backend=backend, quantization=scheme)
        for weight in quantized_weights(model).values():
            weight.rounds_input = False  # Another rounding of the input would flip some of its FP8 codes.
        randomise(lora.add(model, rank=4)).gradient_checkpointing_enable()
        if dtype == torch.float64:
            model.double()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast and dtype != torch.float64):
            return gradients(model)

    fast = gradients_in("triton", torch.bfloat16)
    assert_rule(fast, gradients_in("torch", torch.bfloat16), gradients_in("torch", torch.float64), torch.bfloat16)
