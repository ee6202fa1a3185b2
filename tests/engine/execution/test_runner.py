"""The forward pass and sampling are two calls, between which the logits can be changed."""

import pytest
import torch

from tests.support.adapters import save_adapter
from tests.support.oracle import greedy, ids, random_prompts, run
from tests.support.rule import default_backends
from twinpass import LLM, SamplingParams

SMALL = {"block_size": 8, "num_kv_blocks": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}


@default_backends
@pytest.mark.parametrize("options", [{}, {"top_k": 5, "repetition_penalty": 1.2}], ids=["plain", "filtered"])
def test_a_mask_between_the_calls_is_sampled_from(tiny, device, options, monkeypatch):
    llm = LLM(tiny(), "float32", device, **SMALL)
    runner = llm.engine.runner
    sample = runner.sample
    replayed = []

    def mask_and_sample(forward):
        if forward.logits is not None:
            assert forward.logits.shape == (len(forward.step.sampling_chunks), llm.model.config.vocab_size)
            forward.logits[:, 1::2] = -torch.inf
        replayed.append(forward.graph is not None)
        return sample(forward)

    prompts = random_prompts(40, 1, 9)
    params = SamplingParams(max_tokens=20, ignore_eos=True, seed=0, **options)
    assert any(token % 2 for tokens in ids(run(llm, prompts, params)) for token in tokens)
    monkeypatch.setattr(runner, "sample", mask_and_sample)
    assert not any(token % 2 for tokens in ids(run(llm, prompts, params)) for token in tokens)
    assert any(replayed) == (device == "cuda" and not options)


@pytest.mark.gpu
def test_an_adapters_graph_keeps_no_filter_of_the_step_that_captured_it(tiny, tmp_path):
    adapter = save_adapter(tiny(), tmp_path, 0)
    prompts = random_prompts(5, 9, 3)
    params = SamplingParams(max_tokens=20, ignore_eos=True, seed=0)
    results = []
    for enforce_eager in (False, True):
        with LLM(tiny(), "float32", enforce_eager=enforce_eager, **SMALL) as llm:
            llm.generate(prompts, greedy(4, temperature=1, top_k=1, presence_penalty=2), use_tqdm=False, lora=adapter)
            results.append(ids(llm.generate(prompts, params, use_tqdm=False, lora=adapter)))
    assert results[0] == results[1]
