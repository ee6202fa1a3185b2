import pytest
import torch
from transformers import PreTrainedTokenizerFast

from benchmarks.models import write_config
from tests.support.checkpoints import SMOLLM, byte_tokenizer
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
from tests.support.rule import default_backends, error
from tests.support.rwkv_models import SPARSE, save_random
from twinpass import LLM, SamplingParams, load_model, ops
from twinpass.compat import nanovllm
from twinpass.engine.offload import transfers
from twinpass.parity.checkpoints import align_checkpoint
from twinpass.parity.needle import needle_prompt

SMALL = {"block_size": 8, "max_num_seqs": 8, "max_model_len": 256}


def paged_group(llm):
    (group,) = llm.engine.runner.cache.paged_groups
    return group


def offloaded(folder, device="cpu", **options):
    llm = LLM(folder, "float32", device, **{"enable_cpu_offload": True, "num_kv_blocks": 3, **SMALL, **options})
    group = paged_group(llm)
    for memory in (group.tensors["kv"], group.ring.buffers):
        memory.fill_(torch.nan)
    return llm


@default_backends
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"max_num_batched_tokens": 37}),
        ("llama", {"num_kv_blocks": 1, "block_size": 5}),
        ("granitemoe", {"num_kv_blocks": 200, "block_size": 64}),
    ],
)
def test_contexts_beyond_the_device_against_transformers(tiny, device, family, options):
    llm = offloaded(tiny(family), device, **options)
    assert_matches(run(llm, random_prompts(150, 1, 24, 8, 63), everything(12)), reference_model(tiny(family)))
    assert_idle(llm)
    group = paged_group(llm)
    assert group.tensors["kv"].is_cpu
    assert group.tensors["kv"].is_pinned() == (device == "cuda")
    assert group.ring.buffers.nbytes == llm.num_kv_blocks * group.unit_bytes


@default_backends
def test_shared_prefixes_forks_and_preemption(tiny, device):
    """The first two prompts share pages that are written in the very step in which both read them."""
    shared = random_prompts(40, seed=1)[0]
    prompts = [shared + tail for tail in random_prompts(3, 9, 30, 5)] + [shared]
    params = [SamplingParams(n=2, seed=seed, max_tokens=30, ignore_eos=True, logprobs=0) for seed in range(5)]
    llm, reference = offloaded(tiny(), device, num_host_blocks=24), reference_model(tiny())
    for _ in range(2):  # the second time the free pages are in disorder
        outputs = run(llm, prompts, params)
        assert_matches(outputs, reference, argmax=False)
        assert outputs[1].num_cached_tokens == 40
    assert llm.engine.scheduler.preemptions
    assert_idle(llm)


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["copies", "kernels"])
def test_either_stream_may_lag(tiny, slow, monkeypatch):
    llm = offloaded(tiny(), "cuda", max_num_batched_tokens=37)
    owner, name = (paged_group(llm).ring, "_prefetch_into") if slow == "copies" else (ops, "partial_attention")
    usual = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **more: torch.cuda._sleep(2_000_000) or usual(*args, **more))
    assert_matches(run(llm, random_prompts(100, 21), everything(6, n=2)), reference_model(tiny()))


@pytest.mark.interpreter
@pytest.mark.parametrize("sparse", [False, True])
def test_the_kernels_in_the_interpreter(tiny, tmp_path, sparse):
    folder = save_random(tmp_path, **SPARSE | {"moba_chunk_size": 6}) if sparse else tiny()
    outputs = [
        run(
            offloaded(folder, backend=backend, num_kv_blocks=1),
            random_prompts(19 if sparse else 13),
            greedy(2, logprobs=0),
        )[0].outputs[0]
        for backend in ("triton", "torch")
    ]
    assert error(*(output.token_logprobs for output in outputs)) < 1e-5


def test_a_lone_layer_has_two_buffers_or_one_page(tiny):
    for pages, buffers in ((1, 1), (5, 2)):
        llm = offloaded(folder := tiny(num_hidden_layers=1), num_kv_blocks=pages)
        assert_matches(run(llm, random_prompts(70, 9), everything()), reference_model(folder))
        assert len(paged_group(llm).ring.buffers) == buffers


@default_backends
@pytest.mark.parametrize(("chunk", "past", "block"), [(4, 1, 8), (6, 2, 4), (16, 2, 8), (64, 3, 8)])
def test_moba_gives_the_training_forward(tmp_path, device, chunk, past, block):
    config = SPARSE | {
        "num_hidden_layers": 4,
        "moba_layers": [1, 3],
        "moba_chunk_size": chunk,
        "moba_past_chunks": past,
    }
    llm = offloaded(save_random(tmp_path, **config), device, block_size=block, max_num_batched_tokens=45)
    outputs = run(
        llm, random_prompts(100, 1, 33), SamplingParams(n=2, seed=0, max_tokens=20, logprobs=0, ignore_eos=True)
    )
    for output in outputs:
        for sample in output.outputs:
            truth = llm.model.token_logprobs([output.prompt_token_ids + sample.token_ids])[0][-20:]
            assert error(sample.token_logprobs, truth) < 1e-4


def test_moba_fetches_only_what_each_head_chose(tmp_path):
    llm = offloaded(save_random(tmp_path, **SPARSE | {"moba_chunk_size": 8, "moba_past_chunks": 2}))
    ring, marks = paged_group(llm).ring, []
    llm.engine.observer = lambda _: marks.append(ring.fetched_bytes)
    run(llm, random_prompts(203), greedy(3))
    assert marks[-1] - marks[-2] == 3 * 8 * 2 * 32 * 4  # of 26 chunks: keys and values of width 32 in fp32


def test_neighbouring_pages_travel_in_one_copy_and_new_ones_are_not_fetched(tiny, monkeypatch):
    planned = []
    monkeypatch.setattr(
        "twinpass.engine.offload.sequences.plan_transfers",
        lambda *a: planned.append(transfers.plan_transfers(*a)) or planned[-1],
    )
    run(offloaded(tiny(), num_kv_blocks=10), random_prompts(100), greedy(2))
    assert [[(len(transfer.fetch), len(transfer.store)) for transfer in step] for step in planned] == [
        [(0, 1), (0, 1)],
        [(1, 0), (1, 1)],
    ]


@default_backends
def test_an_interrupt_and_sleep_leave_it_usable(tiny, device):
    llm, prompts = offloaded(tiny(), device), random_prompts(90, 20)

    def interrupt(*_):
        raise KeyboardInterrupt

    with llm.model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run(llm, prompts, greedy())
    assert_matches(run(llm, prompts, everything()), reference_model(tiny()))
    llm.sleep()
    llm.wake_up()
    assert_matches(run(llm, prompts, everything()), reference_model(tiny()))


def test_what_does_not_fit_is_refused_with_the_numbers(tiny):
    with pytest.raises(ValueError, match=r"has 81 tokens.*holds 80 in host memory \(7.72e-05 GiB.*num_host_blocks$"):
        run(offloaded(tiny(), num_host_blocks=10), random_prompts(81), greedy())
    with pytest.raises(ValueError, match=r"holds 24 .*enable_cpu_offload=True"):
        run(LLM(tiny(), device="cpu", num_kv_blocks=3, **SMALL), random_prompts(81), greedy())
    with pytest.raises(ValueError, match=r"num_host_blocks=10000000000 needs 76293.95 GiB, and the host has"):
        offloaded(tiny(), num_host_blocks=10**10)
    with pytest.raises(ValueError, match="num_host_blocks needs"):
        LLM(tiny(), num_host_blocks=4)
    with pytest.raises(ValueError, match="exact=True goes with neither"):
        offloaded(tiny(), exact=True)


def test_through_nanovllm(tiny):
    llm = nanovllm.LLM(tiny(), device="cpu", enable_cpu_offload=True, kvcache_block_size=16, num_kvcache_blocks=2)
    prompts = random_prompts(200)
    outputs = llm.generate(prompts, nanovllm.SamplingParams(0, 6, True), use_tqdm=False)
    assert [outputs[0]["token_ids"]] == ids(run(LLM(tiny(), device="cpu"), prompts, greedy(6)))


def same_with_a_quarter(model, prompt, **options):
    options |= {"dtype": "float32", "max_model_len": 4160, "max_num_seqs": 1}
    with LLM(model, **options) as llm:
        prompts = [prompt(llm)]
        whole = run(llm, prompts, greedy(16, logprobs=0))[0].outputs[0]
    with LLM(model, enable_cpu_offload=True, num_kv_blocks=16, **options) as llm:
        streamed = run(llm, prompts, greedy(16, logprobs=0))[0].outputs[0]
    assert streamed.token_ids == whole.token_ids
    assert error(streamed.token_logprobs, whole.token_logprobs) < 1e-4


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_on_a_needle_with_a_quarter_of_the_context():
    same_with_a_quarter(SMOLLM, lambda llm: needle_prompt(llm.tokenizer, 4096))


@pytest.mark.gpu
def test_align_at_smollm2s_shape(tmp_path):
    load_model(write_config(tmp_path, "SmolLM2"), load_format="dummy").save_pretrained(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).save_pretrained(tmp_path)
    align_checkpoint(str(tmp_path), None, 4096, 8, False, "float32", "cuda", "auto", offload=True).raise_if_failed()


@pytest.mark.gpu
def test_smollm2s_shape_with_a_quarter_of_the_context(tmp_path):
    folder = write_config(tmp_path, "SmolLM2", initializer_range=0.04)
    same_with_a_quarter(folder, lambda _: random_prompts(4096, vocab=49_152)[0], load_format="dummy")
