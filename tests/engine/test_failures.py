"""Bad input is refused before any work, and the engine outlives whatever goes wrong in it."""

import gc
import sys
import threading
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.support.checkpoints import VOCAB
from tests.support.oracle import assert_idle, assert_matches, everything, greedy, ids, random_prompts, reference_model
from twinpass import LLM, SamplingParams, ops

NAN = float("nan")


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny(), device="cpu", max_model_len=64, block_size=8, num_kv_blocks=6)


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("", {}, "prompt 1 is empty"),
        ([], {}, "prompt 1 is empty"),
        ([1, VOCAB], {}, f"id {VOCAB}, outside the vocabulary"),
        ([-1], {}, "id -1, outside the vocabulary"),
        ([2**70], {}, "integer token ids"),
        ([1.5], {}, "integer token ids"),
        ([[1], [2, 3]], {}, "flat list"),
        (None, {}, "integer token ids"),
        (b"bytes", {}, "integer token ids"),
        ("\ud800", {}, "not valid Unicode"),
        ([1] * 64, {}, "max_model_len=64"),
        ([1] * 49, {}, "the KV cache holds 48"),
        ("fine", {"hidden_states": [3]}, "hidden_states must be from -3 to 2"),
        ("fine", {"hidden_states": [-4]}, "hidden_states must be from -3 to 2"),
        ("fine", {"logprobs": VOCAB + 1}, "at most the vocabulary"),
        ("fine", {"stop_token_ids": [VOCAB]}, "stop_token_ids holds id"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_one_bad_request_refuses_the_batch_before_it_starts(llm, prompt, params, cause):
    calls = []
    with llm.model.model.register_forward_pre_hook(lambda *_: calls.append(1)):
        with pytest.raises(ValueError, match=cause):
            llm.generate(["fine", prompt], [greedy(), greedy(**params)])
        assert not calls
        assert len(ids(llm.generate("fine", greedy(3), use_tqdm=False))[0]) == len(calls) == 3


def test_a_huge_text_is_refused_without_being_tokenised(llm):
    with pytest.raises(ValueError, match=r"has at least \d+ tokens"):
        llm.generate("word " * 10**7)


@pytest.mark.parametrize(
    "bad",
    [
        *({"temperature": value} for value in (NAN, -0.1, float("inf"), "1", None)),
        *({"top_p": value} for value in (0, 1.1, NAN)),
        *({"max_tokens": value} for value in (0, -1, 2.5, True)),
        {"top_k": -2},
        {"min_p": 2},
        {"n": 0},
        {"seed": 1.5},
        {"stop": [""]},
        {"stop": [3]},
        {"repetition_penalty": 0},
        {"presence_penalty": NAN},
        {"frequency_penalty": NAN},
        {"logprobs": -1},
        {"prompt_logprobs": 10**6},
        {"hidden_states": ["last"]},
        {"ignore_eos": "no"},
    ],
    ids=repr,
)
def test_bad_sampling_params_are_named(llm, bad):
    ((name, value),) = bad.items()
    with pytest.raises(ValueError, match=name):
        SamplingParams(**bad)
    changed = SamplingParams()
    setattr(changed, name, value)
    with pytest.raises(ValueError, match=name):
        llm.generate("fine", changed)


@pytest.mark.parametrize(
    "bad",
    [
        {"dtype": "int8"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"backend": "cuda"},
        {"load_format": "pt"},
        {"max_model_len": 513},
        {"max_num_seqs": 0},
        {"max_num_batched_tokens": 0},
        {"block_size": 0},
        {"num_kv_blocks": 10**12},
        {"gpu_memory_utilization": 90},
        {"seed": "one"},
        {"tensor_parallel_size": 0},
        {"quantization": "awq"},
        {"quantization": "int3"},
    ],
    ids=repr,
)
def test_bad_engine_arguments_are_named(tiny, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LLM(tiny(), **{"device": "cpu", **bad})


def test_unknown_arguments_and_miscounted_params(llm, tiny):
    with pytest.raises(TypeError, match="swap_space"):
        LLM(tiny(), swap_space=4)
    with pytest.raises(TypeError, match="best_of"):
        SamplingParams(best_of=2)
    with pytest.raises(ValueError, match="2 sampling params were given for 3 prompts"):
        llm.generate(["a", "b", "c"], [greedy(), greedy()])
    with pytest.raises(ValueError, match="must be a SamplingParams"):
        llm.generate("a", {"temperature": 0})


def test_prompts_in_every_form(llm):
    prompt = llm.tokenizer.encode("Hello")
    forms = "Hello", ["Hello"], prompt, [prompt], (tuple(prompt),), np.array([prompt]), [torch.tensor(prompt)]
    assert len({str(ids(llm.generate(form, greedy(), use_tqdm=False))) for form in forms}) == 1
    assert llm.generate([]) == []


def test_params_under_the_name_that_vllm_uses(llm):
    assert ids(llm.generate("Hello", sampling_params=greedy(3))) == ids(llm.generate("Hello", params=greedy(3)))
    with pytest.raises(ValueError, match="not both"):
        llm.chat([{"role": "user", "content": "Hello"}], greedy(), sampling_params=greedy())


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("at", [0, 3])
def test_an_exception_inside_the_model(make, tiny, error, at):
    llm, prompts, calls = make(max_num_batched_tokens=16), random_prompts(20, 30, 9), iter(range(100))

    def fail(*args, write=ops.rope_cache, **options):
        if next(calls) == 2 * at + 1:
            raise error
        return write(*args, **options)

    with patch.object(ops, "rope_cache", fail), pytest.raises(error):
        llm.generate(prompts, greedy())
    assert_idle(llm)
    # The failed step had published pages whose second layer it never wrote.
    assert_matches(llm.generate(prompts, greedy(logprobs=0), use_tqdm=False), reference_model(tiny()))


def test_ctrl_c_between_any_two_lines(make):
    llm, prompts, params = make(max_num_batched_tokens=16, num_kv_blocks=5), random_prompts(17, 14), greedy(4)
    expected = ids(llm.generate(prompts, params, use_tqdm=False))
    watched = tuple(
        f"engine/{name}.py"
        for name in ("core", "scheduling/scheduler", "scheduling/pages", "scheduling/request", "execution/runner")
    )
    interrupted = 0
    for countdown in range(1, 10_000, 23):

        def trace(frame, event, _):
            nonlocal countdown
            if not frame.f_code.co_filename.endswith(watched):
                return None
            countdown -= event == "line"
            if countdown == 0:
                raise KeyboardInterrupt
            return trace

        llm.reset_prefix_cache()
        llm.engine.runner.cache.groups[0].tensors["kv"][:, :, :-1] = torch.nan
        sys.settrace(trace)
        try:
            llm.generate(prompts, params, use_tqdm=False)
            break
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(None)
        assert_idle(llm)
        assert ids(llm.generate(prompts, params, use_tqdm=False)) == expected
    assert interrupted > 30


def test_logits_that_are_not_finite_raise(make, tiny):
    llm, prompts = make(), [[5, 6, 7], [8, 9]]
    with torch.no_grad():
        llm.model.model.embed_tokens.weight[9] = NAN
    with pytest.raises(FloatingPointError, match="not finite"):
        llm.generate(prompts, greedy())
    assert_idle(llm)
    assert_matches(llm.generate(prompts[:1], everything(2), use_tqdm=False), reference_model(tiny()))


def test_close_frees_weights_and_cache(tiny):
    with LLM(tiny(), device="cpu") as llm:
        streams = [llm.stream("Hello", greedy(50)) for _ in range(2)]
        next(streams[0])
        held = weakref.ref(llm.model), weakref.ref(llm.engine.runner.cache)
    gc.collect()
    assert [ref() for ref in held] == [None, None]
    for stream in streams:
        with pytest.raises(RuntimeError, match="closed"):
            list(stream)
    with pytest.raises(ValueError, match="closed"):
        llm.generate("Hello")
    llm.close()


def test_an_engine_made_and_used_in_inference_mode(tiny):
    with torch.inference_mode():
        llm = LLM(tiny(), device="cpu")
        inside = ids(llm.generate("Hello", greedy(), use_tqdm=False))
    assert inside == ids(llm.generate("Hello", greedy(), use_tqdm=False))


def test_a_stream_that_is_collected_between_any_two_lines_of_another_call(make):
    llm, prompts = make(max_num_batched_tokens=16), random_prompts(17, 14)
    expected = ids(llm.generate(prompts, greedy(4), use_tqdm=False))
    collected = 0
    for countdown in range(1, 10_000, 37):
        streams = [llm.stream("Hello", greedy(200))]
        next(streams[0])

        def trace(frame, event, _, streams=streams):
            nonlocal countdown
            if "/twinpass/engine/" not in frame.f_code.co_filename:
                return None
            countdown -= event == "line"
            if countdown == 0:
                streams.clear()  # as the collector does to a stream in a reference cycle
            return trace

        sys.settrace(trace)
        try:
            outputs = llm.generate(prompts, greedy(4), use_tqdm=False)
        finally:
            sys.settrace(None)
        assert ids(outputs) == expected
        if streams:
            break
        collected += 1
        assert_idle(llm)
    assert collected > 30


def test_a_stream_that_is_dropped_by_a_thread_for_which_a_step_waits(make):
    llm = make()
    streams = [llm.stream("Hello", greedy(200))]
    next(streams[0])

    def drop_on_another_thread(_):
        thread = threading.Thread(target=streams.clear, daemon=True)
        thread.start()
        thread.join(10)
        assert not thread.is_alive()

    llm.engine.observer = drop_on_another_thread
    llm.generate([1, 2], greedy(3), use_tqdm=False)
    assert_idle(llm)
