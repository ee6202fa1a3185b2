"""An `LLM` as the candidate."""

import pytest
import torch

from tests.support.oracle import assert_idle, greedy, ids, random_prompts, reference_model, run
from tests.support.rule import default_backends
from twinpass import LLM, ops, parity

PROMPTS = random_prompts(37, 1, 20)


def engine(folder, dtype="float32", device="cpu", num_kv_blocks=32):
    """Return an engine so small that it prefills `PROMPTS` in chunks, over several pages."""
    return LLM(folder, dtype, device, max_num_batched_tokens=16, block_size=8, num_kv_blocks=num_kv_blocks)


@default_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_batched_chunked_prefill_and_decode(tiny, device, dtype):
    llm = engine(tiny(), dtype, device)
    reference = reference_model(tiny(), dtype)
    before = ids(run(llm, PROMPTS, greedy()))
    for seed in range(3):
        report = parity.align(llm, reference, random_prompts(37, 1, 20, seed=seed), backward=seed == 0)
        report.raise_if_failed()
    seen = {(row.name, row.phase) for row in report.rows}
    assert {("model.layers.1.self_attn.k_norm", "forward"), ("model.layers.1", "fused"), ("lm_head", "fused")} <= seen
    assert_idle(llm)
    assert ids(run(llm, PROMPTS, greedy())) == before


def test_preemption_shared_prefixes_and_repeated_prompts(tiny):
    prompts = [PROMPTS[0], PROMPTS[0][:33], PROMPTS[0], PROMPTS[2]]
    report = parity.align(engine(tiny(), num_kv_blocks=8), reference_model(tiny()), prompts, decode_steps=20)
    report.raise_if_failed()


@pytest.mark.parametrize("inputs", [("Hello",), (["Hello", "you"],), (torch.tensor([[1, 2, 3]]),), ([1, 2], "you")])
def test_prompts_in_any_form(tiny, inputs):
    parity.align(engine(tiny()), reference_model(tiny()), *inputs, decode_steps=0).raise_if_failed()


def test_a_wrong_weight_is_blamed_on_its_layer(tiny):
    llm = engine(tiny())
    llm.model.model.layers[1].mlp.up_proj.weight.data *= 1.01
    report = parity.align(llm, reference_model(tiny()), PROMPTS)
    assert [row.name for row in report.failures] == ["model.layers.1.mlp.up_proj", "model.layers.1"]


def test_a_bug_in_decode_alone_is_named_by_request_and_position(tiny):
    llm = engine(tiny())
    o_proj = llm.model.model.layers[0].self_attn.o_proj
    o_proj.register_forward_hook(lambda _, __, y: 1.01 * y if len(y) == 1 else y)
    row = parity.align(llm, reference_model(tiny()), PROMPTS[0], decode_steps=1).failures[0]
    assert row.name == "model.layers.0.self_attn.o_proj"
    assert "request 0, position 37 (decode)" in row.reason


def test_a_bug_in_the_paged_cache(tiny, monkeypatch):
    paged_attention = ops.paged_attention

    def with_a_bf16_cache(q, kv_cache, *args, **kwargs):
        return paged_attention(q, kv_cache.bfloat16().float(), *args, **kwargs)

    monkeypatch.setattr(ops, "paged_attention", with_a_bf16_cache)
    assert parity.align(engine(tiny()), reference_model(tiny()), PROMPTS).first_failure == "model.layers.0.self_attn"


def test_a_bug_in_a_fused_kernel_that_hooks_turn_off(tiny, monkeypatch):
    llm = engine(tiny())
    norm_linear = ops.norm_linear

    def with_a_wrong_eps(x, residual, norm_weight, eps, *args, **kwargs):
        return norm_linear(x, residual, norm_weight, 100 * eps, *args, **kwargs)

    monkeypatch.setattr(ops, "norm_linear", with_a_wrong_eps)
    row = parity.align(llm, reference_model(tiny()), PROMPTS).failures[0]
    assert (row.name, row.phase) == ("model.layers.0", "fused")


def test_a_wrong_head(tiny):
    llm = engine(tiny())
    llm.model.lm_head.weight.data *= 1.001
    assert [row.name for row in parity.align(llm, reference_model(tiny()), PROMPTS).failures] == ["lm_head"]


def test_nan_is_traced_to_its_layer(tiny):
    llm = engine(tiny())
    llm.model.model.layers[1].mlp.down_proj.weight.data[3, 3] = torch.nan
    row = parity.align(llm, reference_model(tiny()), PROMPTS).failures[0]
    assert (row.name, "NaN" in row.reason) == ("model.layers.1.mlp.down_proj", True)
    assert_idle(llm)


def test_bad_arguments(tiny):
    llm = engine(tiny())
    reference = reference_model(tiny())
    with pytest.raises(ValueError, match="aligned on prompts"):
        parity.align(llm, reference)
    with pytest.raises(ValueError, match="decode_steps"):
        parity.align(llm, reference, "a", decode_steps=-1)
    with pytest.raises(ValueError, match="must return logits"):
        parity.align(llm, reference.model, "a")
