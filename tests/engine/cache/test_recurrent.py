import psutil
import pytest
import torch

from tests.support.oracle import assert_idle, everything, greedy, ids, random_prompts, run
from tests.support.rule import default_backends, error
from tests.support.rwkv_models import SPARSE, save_random
from twinpass import LLM, load_model, lora, parity

SMALL = {"max_num_seqs": 4, "block_size": 6, "num_kv_blocks": 64, "max_model_len": 200}


@pytest.fixture(scope="module", params=[{}, SPARSE], ids=["rwkv7", "rwkv_x"])
def folder(request, tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("rwkv"), **request.param)


def engine(folder, device, backend="auto", **options):
    llm = LLM(folder, "float32", device, backend, **SMALL | options)
    llm.engine.overlap = True  # on the CPU too
    for group in llm.engine.runner.cache.slot_groups:
        for states in group.tensors.values():
            states.fill_(torch.nan)
    return llm


def assert_is_the_training_forward(outputs, model):
    for output in outputs:
        for answer in output.outputs:
            tokens, first = output.prompt_token_ids + answer.token_ids, len(output.prompt_token_ids) - 1
            logits = model(torch.tensor([tokens[:-1]])).logits[0]
            assert error(model.logits(answer.hidden_states[-1].to(logits)), logits) < 1e-4
            expected = logits.log_softmax(1)[range(len(logits)), tokens[1:]]
            assert error(output.prompt_token_logprobs[1:] + answer.token_logprobs, expected) < 1e-4
            assert len(answer.token_logprobs) == len(expected) - first


@default_backends
@pytest.mark.parametrize("limits", [{}, {"num_kv_blocks": 14, "max_num_batched_tokens": 7}], ids=["roomy", "tight"])
def test_decoding_gives_the_training_forward(folder, device, limits):
    llm, prompts = engine(folder, device, **limits), random_prompts(1, 2, 12, 37, 5, 24, 12)
    params = [everything(14 + 3 * i, n=(1, 6, 2)[i % 3], temperature=1, seed=i) for i in range(len(prompts))]
    assert (llm.engine.runner.graphs is not None) == (device == "cuda")
    assert_is_the_training_forward(run(llm, prompts, params), load_model(folder, "float32", device))
    assert (llm.engine.scheduler.preemptions > 0) == bool(limits and llm.model.config.moba_layers)
    assert_idle(llm)


@pytest.mark.interpreter
def test_decoding_on_the_kernels(tmp_path):
    llm = engine(save_random(tmp_path, **SPARSE), "cpu", "triton", max_num_batched_tokens=8)
    assert_is_the_training_forward(run(llm, random_prompts(11), everything(3)), load_model(tmp_path, device="cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_align_on_a_long_prompt(tmp_path, dtype):
    sizes = {"hidden_size": 128, "head_dim": 64, "moba_chunk_size": 128, "moba_past_chunks": 2}
    llm = LLM(
        save_random(tmp_path, **SPARSE | sizes), dtype, max_num_seqs=4, max_num_batched_tokens=1200, num_kv_blocks=64
    )
    twin = load_model(tmp_path, dtype, backend="torch")
    parity.align(llm, twin, random_prompts(1530, 3), decode_steps=10).raise_if_failed()


def test_align_takes_these_models(folder):
    parity.align(engine(folder, "cpu"), load_model(folder, device="cpu"), random_prompts(14)).raise_if_failed()


@default_backends
def test_a_slot_forgets_a_cancelled_request(folder, device):
    llm, (a, b) = engine(folder, device, max_num_seqs=1, max_num_batched_tokens=1), random_prompts(13, 20)
    first = run(llm, [a], everything(6))[0].outputs[0]
    cancelled = llm._make_requests([b], [greedy(30)], None)
    llm.engine.add(cancelled)
    for _ in range(9):
        llm.engine.step()
    llm.engine.abort(cancelled)
    again = run(llm, [a], everything(6))[0].outputs[0]
    assert (again.token_ids, again.token_logprobs) == (first.token_ids, first.token_logprobs)


def test_siblings_share_their_prompt_and_a_repeat_resumes_from_a_snapshot(folder):
    llm, prompts, rows = engine(folder, "cpu"), random_prompts(24), []
    llm.engine.observer = lambda step: rows.append(step.num_tokens)
    assert ids(run(llm, prompts, greedy(3, n=4))) == ids(run(llm, prompts, greedy(3, n=4)))
    assert sum(rows) == 2 * (23 + 4 * 3) - 18


def test_rwkv7_takes_the_same_memory_at_any_length(tmp_path):
    llm = LLM(save_random(tmp_path), device="cpu", max_num_seqs=1, num_kv_blocks=1)
    assert len(run(llm, random_prompts(5000), greedy(2))[0].outputs[0].token_ids) == 2
    assert (llm.engine.runner.cache.page_bytes, llm.num_kv_blocks, llm.max_model_len) == (0, 0, 2**20)


def test_rwkv7_fills_every_seat_at_once(tmp_path):
    llm, rows = LLM(save_random(tmp_path), device="cpu", max_num_seqs=64), []
    llm.engine.observer = lambda step: rows.append(len(step.chunks))
    run(llm, random_prompts(*[2] * 64), greedy(2))
    assert rows == [64, 64]


def test_states_that_do_not_fit_are_refused(folder, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=2**20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(ValueError, match="lower max_num_seqs"):
        LLM(folder, device="cpu", max_num_seqs=1000)


def test_the_default_batch_shrinks_to_the_states_that_fit(folder, monkeypatch):
    engine = LLM(folder, device="cpu", max_model_len=16).engine
    assert engine.config.max_num_seqs == 256
    memory = psutil.virtual_memory()._replace(available=8 * 20 * engine.runner.cache.slot_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    llm = LLM(folder, device="cpu", max_model_len=16)
    assert llm.engine.config.max_num_seqs == 20
    assert len(run(llm, random_prompts(*[2] * 21), greedy(1))) == 21


@default_backends
def test_adapters_are_served(folder, device, tmp_path):
    model = lora.add(load_model(folder, "float32", device), 2)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data.normal_(0, 0.03)
    lora.save(model, tmp_path)
    outputs = engine(folder, device).generate(random_prompts(9, 4), everything(8), False, [tmp_path, None])
    assert_is_the_training_forward(outputs[:1], model)
    assert_is_the_training_forward(outputs[1:], load_model(folder, "float32", device))
