"""The last layer runs its attention and MLP only for the tokens that are sampled from."""

import pytest

from tests.support.oracle import assert_matches, everything, greedy, random_prompts, reference_model, run
from tests.support.rule import default_backends
from twinpass import LLM
from twinpass.engine.cache.last_tokens import LastTokens

SMALL = {"block_size": 8, "num_kv_blocks": 64, "max_num_seqs": 4, "max_num_batched_tokens": 24, "enforce_eager": True}


@pytest.fixture
def pruned_rows(monkeypatch):
    """A list that gains the number of rows that each pruned step keeps."""
    counts = []
    attend = LastTokens.attend_stacked

    def counting_attend(*args):
        attended = attend(*args)
        counts.append(len(attended))
        return attended

    monkeypatch.setattr(LastTokens, "attend_stacked", counting_attend)
    return counts


@default_backends
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "granitemoe"])
def test_pruned_steps_agree_with_transformers(tiny, device, family, pruned_rows):
    llm = LLM(tiny(family), "float32", device, **SMALL)
    params = [greedy(5, logprobs=2, n=n) for n in (1, 2, 1, 1)]
    assert_matches(run(llm, random_prompts(3, 61, 1, 30), params), reference_model(tiny(family)))
    assert len(pruned_rows) > 3
    assert 1 < max(pruned_rows) <= SMALL["max_num_seqs"]


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(("max_num_seqs", "max_tokens"), [(1, 2), (4, 5), (8, 24)])
def test_pruning_with_preemption_prefix_hits_and_sleep(tiny, layers, max_num_seqs, max_tokens, pruned_rows):
    folder = tiny(num_hidden_layers=layers)
    limits = {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": max_tokens}
    llm = LLM(folder, "float32", "cpu", block_size=4, num_kv_blocks=12, **limits)
    llm.sleep()
    llm.wake_up()
    prompts = random_prompts(3, 21, 1, 16)
    assert_matches(run(llm, prompts + prompts, greedy(9, logprobs=2)), reference_model(folder))
    assert pruned_rows


def test_no_step_is_pruned_whose_rows_are_read(tiny, pruned_rows):
    llm = LLM(tiny(), "float32", "cpu", **SMALL)
    assert_matches(run(llm, random_prompts(9, 5), [everything(2), greedy(2)]), reference_model(tiny()))
    seen_rows = []
    llm.model.model.layers[-1].mlp.register_forward_hook(lambda module, args, output: seen_rows.append(len(output)))
    run(llm, random_prompts(11), greedy(1))
    assert seen_rows == [11]
    assert not pruned_rows
