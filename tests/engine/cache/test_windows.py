"""Layers with a sliding window in the engine, against transformers."""

import pytest
import torch

from tests.support.oracle import assert_idle, assert_matches, everything, greedy, random_prompts, reference_model, run
from tests.support.rule import default_backends
from twinpass import LLM

WINDOW = 10
MIXED = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}  # the first layer has none
ALL_WINDOWED = MIXED | {"max_window_layers": 0}


def engine(folder, device="cpu", **options):
    """Return an engine whose pages hold NaN until they are written."""
    options = {"block_size": 4, "max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 24} | options
    llm = LLM(folder, "float32", device, **options)
    llm.engine.overlap = True  # on the CPU too
    for group in llm.engine.runner.cache.paged_groups:
        group.tensors["kv"][:, :, :-1] = torch.nan
    return llm


def pool_sizes(llm):
    return [group.tensors["kv"].shape[2] - 1 for group in llm.engine.runner.cache.paged_groups]


@default_backends
@pytest.mark.parametrize("num_kv_blocks", [4, 11])
def test_a_context_longer_than_the_pool_is_served_if_every_layer_has_a_window(tiny, device, num_kv_blocks):
    folder = tiny(**ALL_WINDOWED)
    llm = engine(folder, device, num_kv_blocks=num_kv_blocks)
    outputs = run(llm, random_prompts(70, 3, 26), [everything(20), everything(25), greedy(9, logprobs=1, n=3)])
    assert_matches(outputs, reference_model(folder))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [20, 25, 9]
    assert pool_sizes(llm) == [num_kv_blocks]
    assert llm.engine.scheduler.preemptions
    assert_idle(llm)


def test_a_pool_that_cannot_hold_the_window_limits_the_length(tiny):
    llm = engine(tiny(**ALL_WINDOWED), num_kv_blocks=3)
    with pytest.raises(ValueError, match=r"the KV cache holds 12, .* raise num_kv_blocks to 4, with which any length"):
        run(llm, random_prompts(13), greedy())
    (output,) = run(llm, random_prompts(9), greedy(30))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (4, "length")


def test_num_kv_blocks_counts_the_pages_of_the_layers_without_a_window(tiny):
    llm = engine(tiny(**MIXED), num_kv_blocks=25, max_num_seqs=1)
    assert (llm.num_kv_blocks, pool_sizes(llm)) == (25, [25, 4 + 6])
    with pytest.raises(ValueError, match="has 101 tokens, and the KV cache holds 100 "):
        run(llm, random_prompts(101), greedy())
    llm.sleep()
    llm.wake_up()
    assert pool_sizes(llm) == [pool.size for pool in llm.engine.scheduler.pages.pools] == [25, 10]
    assert_matches(run(llm, random_prompts(100), greedy(1, logprobs=2)), reference_model(tiny(**MIXED)))


@default_backends
@pytest.mark.parametrize("config", [MIXED, ALL_WINDOWED], ids=["mixed", "all_windowed"])
def test_the_next_turn_and_a_shared_start_come_from_the_prefix_cache(tiny, device, config):
    llm = engine(tiny(**config), device, max_num_seqs=2)
    system, question, other_question, reply = random_prompts(50, 23, 19, 6)
    first, second = run(llm, [system + question, system + other_question], greedy(12, logprobs=1))
    (turn,) = run(llm, [system + question + first.outputs[0].token_ids + reply], greedy(2, logprobs=1))
    assert (second.num_cached_tokens, turn.num_cached_tokens) == (48, 84)
    assert_matches([first, second, turn], reference_model(tiny(**config)))


def test_a_window_as_wide_as_the_context_is_no_window_even_for_offload(tiny):
    folder = tiny(**MIXED)
    llm = LLM(folder, "float32", "cpu", max_model_len=WINDOW, block_size=2, enable_cpu_offload=True, num_kv_blocks=2)
    assert_matches(run(llm, random_prompts(5), everything(5)), reference_model(folder))
    assert not llm.engine.scheduler.pages.windowed_pools
