"""Steps that hold prompt chunks, run as CUDA graphs."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from tests.support.adapters import loaded_by_peft, save_adapter
from tests.support.oracle import assert_idle, assert_matches, everything, greedy, ids, random_prompts, reference_model
from twinpass import LLM
from twinpass.engine.execution import prompt_graphs
from twinpass.engine.execution.warm_up import start_prompt_graphs
from twinpass.layers.state import KVState

LAST = (-1,)  # the only hidden state that such a graph keeps


def count_replays(monkeypatch):
    """Return a list that gains the bucket of each step that finds its prompt graph."""
    replayed = []
    run = prompt_graphs.PromptGraphs.run

    def counting_run(graphs, bucket, *args):
        known = len(graphs)
        hidden = run(graphs, bucket, *args)
        if len(graphs) == known:
            replayed.append(bucket)
        return hidden

    monkeypatch.setattr(prompt_graphs.PromptGraphs, "run", counting_run)
    return replayed


def imitate_graphs(runner, monkeypatch):
    """On the CPU, replay a capture by calling it again with the host's view of the inputs as it was then."""

    def record(function, memory_pool):
        at_capture = runner.inputs._uploaded

        def replay():
            current, runner.inputs._uploaded = runner.inputs._uploaded, at_capture
            function()
            runner.inputs._uploaded = current

        return SimpleNamespace(replay=replay), None

    monkeypatch.setattr(prompt_graphs, "record_graph", record)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    start_prompt_graphs(runner)


@pytest.mark.interpreter
def test_one_capture_serves_other_mixes_of_prompts_and_decoding(tiny, tmp_path, monkeypatch):
    folder = tiny(num_hidden_layers=1)
    adapter = save_adapter(folder, tmp_path)
    llm = LLM(folder, "float32", "cpu", "triton", block_size=4, max_num_seqs=3, max_num_batched_tokens=16)
    imitate_graphs(llm.engine.runner, monkeypatch)
    replayed = count_replays(monkeypatch)
    params = [everything(max_tokens, LAST) for max_tokens in (3, 1, 2, 1)]
    outputs = llm.generate(random_prompts(3, 21, 2, 7), params, use_tqdm=False)
    assert_matches(outputs, reference_model(folder))
    assert len(replayed) == 3
    for length in (5, 9):
        outputs = llm.generate(random_prompts(length), everything(1, LAST), use_tqdm=False, lora=adapter)
        assert_matches(outputs, loaded_by_peft(folder, adapter))
    assert len(replayed) == 4


def test_no_graph_records_a_hook_that_came_while_requests_ran(tiny, monkeypatch):
    llm = LLM(tiny(num_hidden_layers=1), device="cpu", max_num_seqs=2, max_num_batched_tokens=32)
    imitate_graphs(llm.engine.runner, monkeypatch)
    graphs = llm.engine.runner.prompt_graphs
    hooks = []
    llm.engine.observer = lambda step: hooks.append(llm.model.model.norm.register_forward_hook(lambda *_: None))
    llm.generate(random_prompts(5), greedy(1), use_tqdm=False)
    assert len(graphs) == 1
    llm.engine.observer = None
    hooks.pop().remove()
    llm.generate(random_prompts(5), greedy(1), use_tqdm=False)
    assert len(graphs) == 2


def test_a_state_with_an_op_of_its_own_gets_no_prompt_graph():
    @dataclass(frozen=True)
    class OwnOp(KVState):
        def run_cached(self, cache, *inputs):
            return cache.batch.paged.counts

    assert KVState(0, 2, 1, 16).can_graph_prompts
    assert not OwnOp(0, 2, 1, 16).can_graph_prompts


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("limits", [{}, {"num_kv_blocks": 14, "max_num_batched_tokens": 24}], ids=["roomy", "tight"])
def test_graphed_prompts_against_transformers(tiny, tmp_path, family, limits, monkeypatch):
    adapters = [None, *(save_adapter(tiny(family), tmp_path / str(seed), seed) for seed in range(2))]
    oracles = [reference_model(tiny(family)), *(loaded_by_peft(tiny(family), adapter) for adapter in adapters[1:])]
    prompts = random_prompts(1, 15, 16, 17, 70, 2, 33, 130, 5, 9, 64, 3, 40, 21, 18, 6)
    params = [everything(2 + index % 5, LAST, n=1 + (index == 6)) for index in range(len(prompts))]
    replayed = count_replays(monkeypatch)
    with LLM(tiny(family), "float32", **{"num_kv_blocks": 64, "block_size": 16, "max_num_seqs": 4} | limits) as llm:
        for kinds in (1, 3, 3):
            chosen = [adapters[index % kinds] for index in range(len(prompts))]
            for index, output in enumerate(llm.generate(prompts, params, use_tqdm=False, lora=chosen)):
                assert_matches([output], oracles[index % kinds])
        assert len(set(replayed)) > 1
        assert_idle(llm)


@pytest.mark.gpu
def test_in_exact_mode_graphed_prompts_have_the_bits_of_eager(tiny, monkeypatch):
    prompts = random_prompts(*range(3, 400, 7))
    params = [everything(1 + index % 6, LAST, temperature=1, seed=index) for index in range(len(prompts))]
    replayed = count_replays(monkeypatch)
    options = {"exact": True, "num_kv_blocks": 256, "max_num_seqs": 12, "max_num_batched_tokens": 700}
    graphed, eager = (
        LLM(tiny(), "bfloat16", enforce_eager=enforce_eager, **options).generate(prompts, params, use_tqdm=False)
        for enforce_eager in (False, True)
    )
    assert replayed
    assert ids(graphed) == ids(eager)
    for ours, plain in zip(graphed, eager, strict=True):
        assert ours.prompt_token_logprobs == plain.prompt_token_logprobs
        assert torch.equal(ours.outputs[0].hidden_states[-1], plain.outputs[0].hidden_states[-1])


@pytest.mark.gpu
def test_prompt_graphs_share_the_memory_of_the_largest(tiny):
    llm = LLM(tiny(hidden_size=512, intermediate_size=2048), "bfloat16", num_kv_blocks=512, max_num_seqs=32)

    def reserved_bytes():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved_bytes()
    for count in range(1, 32, 2):
        llm.generate(random_prompts(*[200 + count] * count), greedy(1), use_tqdm=False)
    assert len(llm.engine.runner.prompt_graphs) > 12
    assert reserved_bytes() - before < 16 * 2**20  # apart, they would take over 400 MiB
