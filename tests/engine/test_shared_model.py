"""`LLM(model)` runs on a program's own model, and follows it as it changes."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from tests.support.adapters import randomise, save_adapter
from tests.support.checkpoints import EOS
from tests.support.exactness import gap
from tests.support.oracle import greedy, random_prompts
from tests.support.rwkv_models import save_random
from twinpass import LLM, load_model, lora
from twinpass.engine.cache.lending import HostMemory
from twinpass.layers import Linear
from twinpass.ops.runtime.virtual_memory import VirtualMemory

OPTIONS = {"block_size": 8, "num_kv_blocks": 16}
GIB = 2**30


@pytest.fixture
def model(tiny):
    return load_model(tiny("qwen2"), "float64", "cpu")  # which has biases to stack too


def cached_tokens_if_right(llm, model, **options):
    """Assert that the engine's logprobs are the model's, and return how much of the prompt was in the prefix cache."""
    outputs = llm.generate(random_prompts(20), greedy(3, logprobs=0), use_tqdm=False, **options)
    with torch.enable_grad():
        assert gap(model, outputs, [1.0], 1) < 1e-6
    return outputs[0].num_cached_tokens


def test_a_write_that_torch_does_not_count_empties_the_prefix_cache(model):
    llm = LLM(model, **OPTIONS)
    assert llm.model is model
    assert [cached_tokens_if_right(llm, model) for _ in range(2)] == [0, 16]
    model.model.layers[0].self_attn.k_proj.bias.data += 1
    assert cached_tokens_if_right(llm, model) == 0


def test_an_adapter_is_followed_from_when_it_is_added_until_it_is_merged(model):
    llm = LLM(model, **OPTIONS)
    cached_tokens_if_right(llm, model)
    randomise(lora.add(model, rank=3))
    assert [cached_tokens_if_right(llm, model) for _ in range(2)] == [0, 16]
    pool = llm.engine.runner.lora_pool
    randomise(model, seed=1)
    assert cached_tokens_if_right(llm, model) == 0
    model.model.layers[0].self_attn.v_proj.lora.scale *= 2
    assert cached_tokens_if_right(llm, model) == 0
    assert llm.engine.runner.lora_pool is pool  # which holds the graphs
    lora.merge(model).requires_grad_()
    assert cached_tokens_if_right(llm, model) == 0


def test_a_named_adapter_takes_the_place_of_the_models_own(model, tiny, tmp_path):
    folder = save_adapter(tiny("qwen2"), tmp_path, seed=2)
    llm = LLM(randomise(lora.add(model, rank=3)), **OPTIONS)
    cached_tokens_if_right(llm, lora.load(load_model(tiny("qwen2"), "float64", "cpu"), folder), lora=folder)
    cached_tokens_if_right(llm, model)


def test_an_adapter_that_is_switched_off_is_not_served(model):
    llm = LLM(randomise(lora.add(model, rank=3)), **OPTIONS)
    (adapted,) = llm.generate(random_prompts(20), greedy(1, logprobs=0), use_tqdm=False)
    with lora.disabled(model):
        (plain,) = llm.generate(random_prompts(20), greedy(1, logprobs=0), use_tqdm=False)
        expected = model.token_logprobs([plain.prompt_token_ids + plain.outputs[0].token_ids])[0][-1]
    assert plain.outputs[0].token_logprobs == pytest.approx([float(expected)])
    assert plain.outputs[0].token_logprobs != pytest.approx(adapted.outputs[0].token_logprobs)
    cached_tokens_if_right(llm, model)


def test_the_cache_is_not_lent_while_a_request_runs(model):
    llm = LLM(model, **OPTIONS)
    stream = llm.stream("ab", greedy(50))
    next(stream)
    with pytest.raises(ValueError, match="1 requests are running"):
        llm.sleep()
    stream.close()
    llm.sleep()


def test_a_second_engine_moves_no_weight(model):
    LLM(model, **OPTIONS)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    LLM(model, **OPTIONS)
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


def test_the_model_can_be_saved_and_outlives_the_engine(model, tmp_path):
    with torch.inference_mode(), LLM(model, **OPTIONS) as llm:
        llm.generate("a", greedy(2), use_tqdm=False)
        llm.sleep()
        llm.wake_up()
    model.token_logprobs([[1, 2, 3]])[0].sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_model(tmp_path, "float64", "cpu").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_hook_on_the_model_runs_in_the_engine(model):
    llm = LLM(model, **OPTIONS)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, inputs, output: 3 * output)
    assert [cached_tokens_if_right(llm, model) for _ in range(2)] == [0, 0]


def test_a_forward_that_a_trainer_has_wrapped_is_no_hook(model):
    model.forward = torch.autocast("cpu")(model.forward)  # as accelerate does
    llm = LLM(model, **OPTIONS)
    assert [cached_tokens_if_right(llm, model) for _ in range(2)] == [0, 16]


def test_a_replaced_module_is_refused(model):
    llm = LLM(model, **OPTIONS)
    model.lm_head = Linear(model.config.hidden_size, model.config.vocab_size).double()
    with pytest.raises(ValueError, match="make a new LLM"):
        llm.generate([1, 2])


def test_the_tokenizer_is_the_models_or_a_given_one(model, tiny):
    assert LLM(model, **OPTIONS).input_processor.eos_token_ids == {EOS}
    assert LLM(model, **OPTIONS).generate("ab", greedy(1), use_tqdm=False)[0].prompt_token_ids == [64, 65]
    tokenizer = AutoTokenizer.from_pretrained(tiny("qwen2"))
    assert LLM(model, tokenizer=tokenizer, **OPTIONS).tokenizer is tokenizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact": True}, "give exact to load_model"),
        ({"dtype": "bfloat16"}, "give dtype to load_model"),
        ({"quantization": "nf4"}, "give quantization to load_model"),
        ({"tensor_parallel_size": 2}, "neither enable_cpu_offload nor tensor_parallel_size"),
        ({"max_lora_rank": 2}, "has rank 3 .* beyond max_lora_rank=2"),
        ({"max_kv_blocks": 4, "num_kv_blocks": 4}, "max_kv_blocks goes with neither"),
        ({"tokenizer": 3}, "a fast tokenizer, not a int"),
    ],
)
def test_arguments_that_contradict_the_model_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(lora.add(model, rank=3), **options)


@pytest.mark.parametrize("is_object", [False, True])
def test_only_a_default_batch_is_lowered_for_recurrent_states(tmp_path, monkeypatch, is_object):
    monkeypatch.setattr("twinpass.engine.cache.memory._device_memory", lambda *_: (2**30, 2_000_000))
    folder = save_random(tmp_path, moba_layers=[])
    origin = load_model(folder, device="cpu") if is_object else folder
    options = {"device": "cpu", "skip_tokenizer_init": True}
    assert LLM(origin, **options).engine.config.max_num_seqs < 256
    assert LLM(origin, max_num_seqs=256, **options).engine.config.max_num_seqs == 256


def test_end_tokens_and_the_watching_of_weights_are_arguments(model, tiny):
    llm = LLM(model, eos_token_ids=[5, 7], watch_weights=False, **OPTIONS)
    assert llm.input_processor.eos_token_ids == {5, 7}
    assert cached_tokens_if_right(llm, model) == 0
    model.model.norm.weight.data += 1  # on which the cache does not depend
    assert cached_tokens_if_right(llm, model) == 16
    with pytest.raises(ValueError, match="eos_token_ids must be a list"):
        LLM(model, eos_token_ids=5)
    with pytest.raises(ValueError, match="needs a model from load_model"):
        LLM(tiny(), watch_weights=False)


def test_a_model_of_pefts_is_told_to_save_its_adapter(model):
    with pytest.raises(ValueError, match=r"save its adapter.*lora="):
        LLM(get_peft_model(model, LoraConfig(target_modules=["q_proj"])))


def test_another_kind_of_module_is_refused(model):
    with pytest.raises(ValueError, match="a model from load_model, not a Sequential"):
        LLM(torch.nn.Sequential(model))


def test_an_engine_that_finds_no_room_stays_asleep_and_can_try_again(model, monkeypatch):
    llm = LLM(model, **OPTIONS)
    llm.sleep()

    def refuse(memory):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(HostMemory, "map", refuse)
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (GIB, 8 * GIB))
        patch.setattr(torch.cuda, "memory_reserved", lambda device: 6 * GIB)
        with pytest.raises(ValueError, match=r"1.00 GiB free, .* 6.00 GiB for tensors; .* gpu_memory_utilization"):
            llm.wake_up()
    with pytest.raises(ValueError, match="asleep"):
        llm.generate([1, 2])
    llm.wake_up()
    cached_tokens_if_right(llm, model)


@pytest.mark.gpu
def test_a_graph_survives_the_unmapping_of_its_memory():
    memory = VirtualMemory(3 * 2**20 + 4, torch.device("cuda", torch.cuda.current_device()))
    counts = torch.as_tensor(memory, device="cuda").view(torch.int32).zero_().add_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counts.add_(1)
    for start in (5, 9):
        memory.unmap()
        memory.map()
        counts.fill_(start)
        graph.replay()
        assert counts.eq(start + 1).all()


@pytest.mark.gpu
def test_memory_beyond_the_gpus_is_an_out_of_memory_error():
    with pytest.raises(torch.OutOfMemoryError):
        VirtualMemory(torch.cuda.mem_get_info()[1] + GIB, torch.device("cuda", torch.cuda.current_device()))
