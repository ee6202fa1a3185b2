"""Adapters for each request."""

import gc

import pytest
import torch

from benchmarks.models import write_config
from tests.support.adapters import ATTENTION, loaded_by_peft, randomise, save_adapter
from tests.support.checkpoints import edit_json
from tests.support.oracle import assert_idle, assert_matches, everything, greedy, ids, random_prompts, reference_model
from tests.support.rule import default_backends, error
from twinpass import LLM, load_model, lora

SMALL = {"block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 16, "num_kv_blocks": 64}


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3_moe", mlp_only_layers=[1])


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    kinds = [{}, {"targets": ATTENTION, "rank": 5}, {"targets": ["gate", "experts.up_proj"], "use_rslora": True}]
    return [save_adapter(folder, tmp_path_factory.mktemp("lora"), seed, **kind) for seed, kind in enumerate(kinds)]


def generate(llm, prompts, params, lora):
    return llm.generate(prompts, params, use_tqdm=False, lora=lora)


@default_backends
@pytest.mark.parametrize(("max_loras", "pages"), [(4, 64), (2, 12), (1, 64)])
def test_different_adapters_and_none_in_one_batch(folder, adapters, device, max_loras, pages):
    chosen, prompts = [*adapters, None, adapters[0], adapters[2]], random_prompts(20, 3, 9, 9, 1, 17)
    oracles = {adapter: loaded_by_peft(folder, adapter) for adapter in adapters} | {None: reference_model(folder)}
    with LLM(folder, "float32", device, **SMALL | {"num_kv_blocks": pages}, max_loras=max_loras) as llm:
        steps = []
        llm.engine.observer = lambda step: steps.append({chunk.sequence.request.lora for chunk in step.chunks} - {None})
        for output, adapter in zip(generate(llm, prompts, everything(), chosen), chosen, strict=True):
            assert_matches([output], oracles[adapter])
        assert max(map(len, steps)) == min(max_loras, 3)
        assert device == "cpu" or any(size in llm.engine.runner.lora_pool.graphs for size in (1, 2, 4))
        for adapter in (None, adapters[0]):
            assert_matches(generate(llm, prompts[:1], everything(n=2), adapter), oracles[adapter])
        assert_idle(llm)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", "float16", marks=pytest.mark.interpreter),
        pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_sixteen_bits_on_the_kernels(tiny, tmp_path, device, dtype):
    folder = tiny("qwen3_moe", num_hidden_layers=1, num_experts=2)  # no choice that rounding could flip
    chosen = [save_adapter(folder, tmp_path / str(rank), rank, rank=rank) for rank in (2, 3)]
    with LLM(folder, dtype, device, "triton", **SMALL) as llm:
        outputs = generate(llm, random_prompts(3, 2), everything(2), chosen)
    for output, adapter in zip(outputs, chosen, strict=True):
        assert_matches([output], loaded_by_peft(folder, adapter), 5e-3 if dtype == "float16" else 4e-2, False)


def test_the_prefix_cache_knows_the_adapter_and_its_version(folder, adapters, tmp_path):
    llm, prompts, params = LLM(folder, device="cpu", **SMALL), random_prompts(13), greedy(logprobs=0)
    save_adapter(folder, tmp_path, 7)
    turns = [None, adapters[0], tmp_path, str(adapters[0]), None, tmp_path]
    outputs = [generate(llm, prompts, params, adapter)[0] for adapter in turns]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 12, 12, 12]
    assert_matches(outputs[3:4], loaded_by_peft(folder, adapters[0]))
    save_adapter(folder, tmp_path, 8)
    assert_matches(generate(llm, prompts, params, tmp_path), loaded_by_peft(folder, tmp_path))
    assert len(llm.engine.runner.lora_pool.slots) == 2


@default_backends
def test_an_adapter_from_memory_is_updated_in_place(folder, tmp_path, device):
    policy = lora.add(load_model(folder, "float32", device), rank=3)
    prompts = random_prompts(13, 5)
    pools = []
    with LLM(folder, "float32", device, **SMALL) as llm:
        for seed in range(3):
            llm.update_adapter("policy", randomise(policy, seed))
            lora.save(policy, tmp_path)
            randomise(policy, 99)  # the engine has a copy
            outputs = generate(llm, prompts, greedy(logprobs=0), ["policy", None])
            assert_matches(outputs[:1], loaded_by_peft(folder, tmp_path))
            assert_matches(outputs[1:], reference_model(folder))
            assert outputs[0].num_cached_tokens == 0
            pools.append(llm.engine.runner.lora_pool)
        assert pools[0] is pools[1] is pools[2]
        llm.sleep()
        llm.wake_up()
        assert ids(generate(llm, prompts, greedy(), ["policy", None])) == ids(outputs)
        with pytest.raises(FileNotFoundError, match="The adapters from update_adapter are 'policy'"):
            generate(llm, prompts, greedy(), "./polcy")
        llm.remove_adapter("policy")
        with pytest.raises(ValueError, match="no adapter was handed over as 'policy'"):
            llm.remove_adapter("policy")


@default_backends
def test_slots_that_were_made_in_inference_mode_can_be_written_outside_it(folder, adapters, device):
    prompts = random_prompts(5)
    with LLM(folder, "float32", device, **SMALL, max_loras=1, max_lora_rank=32) as llm:
        with torch.inference_mode():
            generate(llm, prompts, everything(2), adapters[0])
        assert_matches(generate(llm, prompts, everything(2), adapters[1]), loaded_by_peft(folder, adapters[1]))


def test_a_running_request_keeps_the_adapter_that_it_began_with(folder):
    policy = randomise(lora.add(load_model(folder, device="cpu"), rank=3))
    llm = LLM(folder, device="cpu", **SMALL, max_loras=1)
    llm.update_adapter("policy", policy)
    (earlier,) = generate(llm, "Hello", greedy(30), "policy")
    stream = llm.stream("Hello", greedy(30), lora="policy")
    text = next(stream)
    llm.update_adapter("policy", randomise(policy, 1))
    assert ids(generate(llm, "Hello", greedy(30), "policy")) != ids([earlier])
    assert text + "".join(stream) == earlier.outputs[0].text


def test_a_bad_adapter_from_memory_leaves_the_earlier_one(tiny, folder):
    policy = randomise(lora.add(load_model(folder, device="cpu"), rank=3))
    llm = LLM(folder, device="cpu", **SMALL, max_lora_rank=4)
    llm.update_adapter("policy", policy)
    before = ids(generate(llm, "Hello", greedy(), "policy"))
    policy.model.layers[1].mlp.up_proj.lora.B.data[0, 0] = torch.nan
    sharded = lora.add(load_model(folder, device="cpu"), rank=3)
    adapter = sharded.model.layers[1].mlp.up_proj.lora
    adapter.A = torch.nn.Parameter(adapter.A.data.as_subclass(type("DTensor", (torch.Tensor,), {})))
    mistakes = [
        (sharded, "up_proj is a DTensor"),
        (policy, "'policy' is not finite"),
        (load_model(folder, device="cpu"), "has no adapter"),
        (lora.add(load_model(folder, device="cpu"), rank=5), "beyond max_lora_rank=4"),
        (lora.add(load_model(tiny(hidden_size=96), device="cpu"), rank=3), "does not fit this model"),
        (reference_model(folder), "none of twinpass's layers"),
    ]
    for source, cause in mistakes:
        with pytest.raises(ValueError, match=cause):
            llm.update_adapter("policy", source)
    with pytest.raises(ValueError, match="hand that over with update_adapter"):
        llm.update_weights(policy.named_parameters())
    assert ids(generate(llm, "Hello", greedy(), "policy")) == before


def test_scales_that_differ_between_layers_of_experts(tiny, tmp_path):
    folder = tiny("qwen3_moe")
    uniform = save_adapter(folder, tmp_path / "uniform", 0)
    varied = save_adapter(folder, tmp_path / "varied", 1, alpha_pattern={"layers.1.mlp.experts.down_proj": 20})
    llm = LLM(folder, device="cpu", **SMALL, max_lora_rank=4)
    for chosen in ([uniform], [uniform, varied]):
        outputs = generate(llm, random_prompts(*[6] * len(chosen)), everything(2), chosen)
        for output, adapter in zip(outputs, chosen, strict=True):
            assert_matches([output], loaded_by_peft(folder, adapter))


def test_chat_stream_and_an_adapter_on_the_model_itself(folder, adapters):
    llm, messages = LLM(folder, device="cpu"), [{"role": "user", "content": "Hi"}]
    params = greedy(logprobs=0)
    output = llm.chat(messages, params, use_tqdm=False, lora=adapters[0])[0]
    assert_matches([output], loaded_by_peft(folder, adapters[0]))
    assert "".join(llm.stream(messages, params, lora=adapters[0])) == output.outputs[0].text
    lora.load(llm.model, adapters[0])
    with pytest.raises(ValueError, match="an adapter of its own"):
        generate(llm, "a", params, adapters[1])
    for _ in range(2):
        again = llm.chat(messages, params, use_tqdm=False)[0]
        assert error(again.outputs[0].token_logprobs, output.outputs[0].token_logprobs) < 1e-5
        assert again.num_cached_tokens == 0
        if _ == 0:
            lora.merge(llm.model)


def test_a_bad_adapter_refuses_the_batch_and_harms_nothing(tiny, folder, adapters, tmp_path):
    llm, prompts = LLM(folder, device="cpu", **SMALL), random_prompts(5, 6)
    before = ids(generate(llm, prompts, greedy(), adapters[0]))
    edit_json(save_adapter(folder, tmp_path / "dora") / "adapter_config.json", use_dora=True)
    mistakes = [
        ([adapters[0]], "1 adapters were given for 2 prompts"),
        (3, "folder"),
        ([None, tmp_path / "dora"], "DoRA"),
        (save_adapter(tiny("llama"), tmp_path / "other"), "does not fit this model"),
        (tmp_path / "nowhere", "neither a folder nor a hub id"),
    ]
    for adapter, cause in mistakes:
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            generate(llm, prompts, greedy(), adapter)
    assert ids(generate(llm, prompts, greedy(), adapters[0])) == before


@default_backends
def test_with_max_lora_rank_one_pool_serves_every_adapter(folder, adapters, device):
    oracles = {adapter: loaded_by_peft(folder, adapter) for adapter in adapters}
    pools = []
    with LLM(folder, "float32", device, **SMALL, max_loras=2, max_lora_rank=32) as llm:
        for chosen in ([adapters[0]], adapters[1:], [adapters[0], adapters[2]]):
            outputs = generate(llm, random_prompts(*[9] * len(chosen)), everything(3), chosen)
            for output, adapter in zip(outputs, chosen, strict=True):
                assert_matches([output], oracles[adapter])
            pools.append(llm.engine.runner.lora_pool)
    assert pools[0] is pools[1] is pools[2]
    with pytest.raises(ValueError, match=r"has rank \d+ at model.layers.*max_lora_rank=1"):
        generate(LLM(folder, device="cpu", **SMALL, max_lora_rank=1), [[1]], greedy(), adapters[0])


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [False, True])
def test_with_max_lora_rank_adapters_compile_nothing(folder, adapters, exact, monkeypatch):
    import triton

    llm = LLM(folder, "bfloat16", block_size=16, num_kv_blocks=128, max_lora_rank=32, max_loras=3, exact=exact)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
    for chosen in ([adapters[0]], adapters[:2] * 2, [*adapters, None] * 5):
        generate(llm, random_prompts(*range(20, 20 + len(chosen))), greedy(4), chosen)
    assert compiled == []


@pytest.mark.gpu
def test_with_max_lora_rank_adapters_stay_inside_the_memory_budget(tmp_path):
    folder = write_config(tmp_path / "model", "0.6B", num_hidden_layers=14)
    lora.save(lora.add(load_model(folder, load_format="dummy"), 256), tmp_path / "adapter")
    gc.collect()
    before = torch.cuda.memory_allocated()
    options = {"max_num_batched_tokens": 256, "max_num_seqs": 16, "max_loras": 8, "max_lora_rank": 256}
    with LLM(folder, load_format="dummy", gpu_memory_utilization=0.05, **options) as llm:
        torch.cuda.reset_peak_memory_stats()
        generate(llm, random_prompts(*range(100, 116)), greedy(4), tmp_path / "adapter")
        used = torch.cuda.max_memory_allocated() - before
    assert 0.04 < used / torch.cuda.mem_get_info()[1] < 0.05
