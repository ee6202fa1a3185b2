import gc

import pytest
import torch
import triton
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.models import QWEN3
from tests.support.oracle import (
    assert_idle,
    assert_matches,
    everything,
    greedy,
    ids,
    random_prompts,
    reference_model,
    run,
)
from tests.support.rule import assert_rule
from twinpass import LLM, SamplingParams

pytestmark = pytest.mark.gpu
SMALL = {"num_kv_blocks": 64, "block_size": 16, "max_num_seqs": 12}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("limits", [{}, {"num_kv_blocks": 14, "max_num_batched_tokens": 24}], ids=["roomy", "tight"])
def test_graphs_and_eager_against_transformers(tiny, family, limits):
    prompts = random_prompts(1, 15, 16, 17, 70, 2, 33, 130, 5, 9, 64, 3, 40, 21)
    params = [everything(10 + 3 * i, n=1 + (i == 6)) for i in range(len(prompts))]
    for eager in (False, True):
        with LLM(tiny(family), "float32", enforce_eager=eager, **SMALL | limits) as llm:
            assert (llm.engine.runner.graphs is None) == eager
            assert_matches(run(llm, prompts, params), reference_model(tiny(family)))
            assert (llm.engine.scheduler.preemptions > 0) == bool(limits)
            assert_idle(llm)


@pytest.mark.parametrize(
    "options",
    [{"max_num_seqs": 1}, {"max_num_batched_tokens": 1}, {"block_size": 5, "max_model_len": 24}, {"backend": "torch"}],
    ids=str,
)
def test_odd_limits(tiny, options):
    outputs = run(LLM(tiny(), **SMALL | options), random_prompts(1, 20, 7), everything(9, n=2))
    assert_matches(outputs, reference_model(tiny()))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_full_graph_gives_the_bits_of_eager(tiny, dtype, rows):
    prompts, params = random_prompts(*range(60, 60 + rows)), everything(40, temperature=1, top_p=0.9, seed=5)
    graphs, eager = (run(LLM(tiny(), dtype, enforce_eager=eager, **SMALL), prompts, params) for eager in (False, True))
    assert ids(graphs) == ids(eager)
    for a, b in zip(graphs, eager, strict=True):
        assert a.outputs[0].token_logprobs == b.outputs[0].token_logprobs
        assert all(torch.equal(rows, b.outputs[0].hidden_states[n]) for n, rows in a.outputs[0].hidden_states.items())


def test_sampling_agrees_with_the_cpu(tiny):
    settings = [{}, {"top_k": 7}, {"top_p": 0.7, "n": 3}, {"min_p": 0.1}, {"repetition_penalty": 1.4}]
    settings += [{"frequency_penalty": 0.7, "presence_penalty": -1}, {"stop": list("aeiou"), "ignore_eos": False}]
    params = [SamplingParams(**{"seed": 1, "max_tokens": 50, "ignore_eos": True, **setting}) for setting in settings]
    prompts, limits = random_prompts(*range(20, 27)), SMALL | {"num_kv_blocks": 16}
    gpu, cpu = (ids(run(LLM(tiny(), "float32", device, **limits), prompts, params)) for device in ("cuda", "cpu"))
    assert gpu == cpu


def test_qwen3_06b_against_transformers(tmp_path):
    """Ours in 16 bits is held to the rule, with transformers as the twin and its fp32 run as the truth."""
    with torch.device("cuda"):
        truth = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3["0.6B"]), dtype=torch.bfloat16).eval()
    truth.save_pretrained(tmp_path)
    truth = reference_model(tmp_path).cuda()
    lengths, layers = (1, 63, 700, 129, 1500, *range(20, 90)), (1, 14, -1)
    prompts = random_prompts(*lengths, vocab=151_936)
    # The batch shrinks from 75 to 1, through every kind of matmul kernel.
    params = [everything(max(90 - 10 * i, 40 - i // 2), layers, temperature=1, seed=i) for i in range(len(prompts))]
    for dtype in (torch.bfloat16, torch.float16):
        with LLM(tmp_path, dtype, max_num_batched_tokens=1024, num_kv_blocks=256, max_num_seqs=96) as llm:
            outputs = run(llm, prompts, params)
        plain = reference_model(tmp_path, dtype).cuda()
        for output in outputs[:7] + outputs[-1:]:
            sample, prompt = output.outputs[0], len(output.prompt_token_ids)
            tokens = torch.tensor(output.prompt_token_ids + sample.token_ids, device="cuda")
            ours = [sample.hidden_states[layer] for layer in layers]
            results = [[*ours, torch.tensor(output.prompt_token_logprobs[1:] + sample.token_logprobs)]]
            for model in (plain, truth):
                with torch.no_grad():
                    full = model(tokens[None, :-1], output_hidden_states=True)
                logprobs = full.logits[0].float().log_softmax(1).gather(1, tokens[1:, None])[:, 0]
                results.append([*(full.hidden_states[layer][0] for layer in layers), logprobs])
            for *three, name in zip(*results, (*layers, "logprobs"), strict=True):
                if prompt > 1:
                    assert_rule(*(x[:prompt] for x in three), dtype, f"prefill, {name}")
                assert_rule(*(x[prompt:] for x in three), dtype, f"decode, {name}")


@pytest.mark.parametrize("options", [{}, {"max_num_seqs": 4, "exact": True}], ids=["default", "few sequences"])
def test_a_started_engine_compiles_nothing(tiny, options, monkeypatch):
    width = 160 if options else 96  # that no other test has compiled for
    llm, compiled = LLM(tiny(hidden_size=width), "bfloat16", block_size=16, num_kv_blocks=600, **options), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
    for count in (1, 2, 3, 16, 37, 130):
        params = [everything(3 + i % 4, temperature=i % 2, top_k=i % 3, presence_penalty=i % 5) for i in range(count)]
        run(llm, random_prompts(*range(count, 2 * count)), params)
        run(llm, random_prompts(*[5] * count), greedy(3))
    assert compiled == []


def test_hooks_on_an_engine_with_graphs_warn_and_fire(tiny):
    llm, rows = LLM(tiny(), **SMALL), []
    with llm.model.model.norm.register_forward_hook(lambda _, __, y: rows.append(len(y))):
        with pytest.warns(UserWarning, match="enforce_eager"):
            hooked = run(llm, [1, 2, 3], greedy(4))
        assert rows == [3, 1, 1, 1]
    assert ids(run(llm, [1, 2, 3], greedy(4))) == ids(hooked)


def test_the_cache_follows_utilization_and_close_gives_it_back(tiny):
    options = {"load_format": "dummy", "config_overrides": {"max_position_embeddings": 2**20}}
    with LLM(tiny(), num_kv_blocks=8, **options) as llm:  # cuBLAS's workspaces stay for good
        run(llm, "Hello", everything())
    gc.collect()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    llm = LLM(tiny(), gpu_memory_utilization=0.05, **options)
    run(llm, "Hello", everything())
    assert 0.04 * total < torch.cuda.memory_allocated() - before < 0.05 * total
    llm.close()
    assert torch.cuda.memory_allocated() <= before


def test_two_engines_take_turns_and_one_fails(tiny):
    first, second = (LLM(tiny(family), **SMALL) for family in ("qwen2", "qwen3"))
    expected = run(first, "Hello", greedy(60))[0].outputs[0].text
    with torch.no_grad():
        second.model.model.embed_tokens.weight[9] = torch.nan
    stream = first.stream("Hello", greedy(60))
    text = next(stream)
    with pytest.raises(FloatingPointError):
        run(second, [[8, 9], [1]], greedy())
    assert text + "".join(stream) == expected
    assert_matches(run(second, [1, 2], everything(2)), reference_model(tiny()))


def test_every_layers_hidden_states_of_a_long_prompt_never_wait_on_the_gpu_together(tiny):
    llm = LLM(tiny(num_hidden_layers=24, hidden_size=256), "bfloat16", num_kv_blocks=128, enforce_eager=True)
    prompts = random_prompts(*[500] * 8)
    peaks = []
    for hidden_states in ([-1], range(25)):
        torch.cuda.reset_peak_memory_stats()
        run(llm, prompts, greedy(1, hidden_states=list(hidden_states)))
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] - peaks[0] <= 2 * 4000 * 256 * 2


def test_decode_graphs_share_the_memory_of_the_largest(tiny):
    llm = LLM(tiny(), "bfloat16", num_kv_blocks=8, max_num_seqs=64)
    graphs = llm.engine.runner.graphs
    before = torch.cuda.memory_allocated()
    logits_bytes = graphs[64].outputs.logits.nbytes
    llm.engine.runner.graphs = graphs = None
    assert before - torch.cuda.memory_allocated() < logits_bytes  # they own no logits and no hidden states
