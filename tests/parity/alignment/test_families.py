"""In each kind of block, `align` blames the module that has a fault, and no other."""

import pytest
import torch

from tests.support.family_rows import ROWS
from tests.support.oracle import random_prompts, reference_model
from twinpass import LLM, load_model, parity

# A row of the table, a weight that is made wrong, and the module that must be blamed.
FAULTS = [
    ("qwen3_5", "0.linear_attn.A_log", "0.linear_attn"),
    ("qwen3_5", "0.linear_attn.norm.weight", "0.linear_attn.norm"),
    ("qwen3_5", "1.self_attn.k_norm.weight", "1.self_attn.k_norm"),
    ("qwen3_next", "0.linear_attn.in_proj_ba.weight", "0.linear_attn.in_proj_ba"),
    ("qwen3_next", "1.mlp.shared_expert_gate.weight", "1.mlp.shared_expert_gate"),
    ("gemma3", "0.self_attn.q_norm.weight", "0.self_attn.q_norm"),
    ("gemma2", "1.post_feedforward_layernorm.weight", "1.post_feedforward_layernorm"),
    ("olmo2", "0.self_attn.k_norm.weight", "0.self_attn.k_norm"),
    ("phi3", "1.mlp.gate_up_proj.weight", "1.mlp.gate_up_proj"),
    ("granite4_experts", "0.shared_mlp.input_linear.weight", "0.shared_mlp.input_linear"),
    ("gpt_oss", "0.self_attn.sinks", "0.self_attn"),
    ("gpt_oss", "1.mlp.experts.down_proj_bias", "1.mlp.experts"),
    ("glm4_moe", "1.mlp.shared_experts.down_proj.weight", "1.mlp.shared_experts.down_proj"),
]


def blamed(report):
    return [row.name for row in report.failures if row.phase == "forward"]


@pytest.mark.parametrize(("row", "weight", "module"), FAULTS, ids=[f"{row}-{weight}" for row, weight, _ in FAULTS])
def test_a_wrong_weight_is_blamed_on_its_module(tiny, row, weight, module):
    folder = tiny(ROWS[row].model_type, **ROWS[row].tiny)
    llm = LLM(folder, device="cpu", max_model_len=32, max_num_batched_tokens=7, skip_tokenizer_init=True)
    with torch.no_grad():
        llm.model.get_parameter(f"model.layers.{weight}").add_(0.02)
    reference = reference_model(folder, attn_implementation="eager")
    assert blamed(parity.align(llm, reference, random_prompts(15), decode_steps=1)) == [f"model.layers.{module}"]


@pytest.mark.parametrize("row", ["gemma3", "qwen3"])
@pytest.mark.parametrize("length", [1, 2, 6])
def test_as_many_tokens_as_heads(tiny, row, length):
    folder = tiny(ROWS[row].model_type, **ROWS[row].tiny)
    report = parity.align(
        load_model(folder, device="cpu"), reference_model(folder), torch.tensor(random_prompts(length))
    )
    report.raise_if_failed()
    assert "model.layers.0.self_attn.k_norm" in {row.name for row in report.rows}
