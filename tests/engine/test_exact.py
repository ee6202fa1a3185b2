import pytest
import torch
import triton
from triton.runtime.interpreter import InterpreterBuilder

from benchmarks.models import write_config
from tests.support.adapters import randomise, save_adapter
from tests.support.exactness import gap, results, shuffled
from tests.support.interpreter import dot_in_order
from tests.support.oracle import random_prompts, run
from tests.support.rule import error
from tests.support.rwkv_models import save_random
from twinpass import LLM, SamplingParams, load_model, lora

WHERE = [
    pytest.param("cpu", "float16", marks=pytest.mark.interpreter),
    pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu),
]
STREAMS = {"hc_streams": 4}


@pytest.fixture(autouse=True)
def _sums_in_order(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot_in_order)


def sampling(count, tokens, **more):
    heats = [(0.7, 1.0, 0.0, 1.3)[i % 4] for i in range(count)]
    options = {"max_tokens": tokens, "ignore_eos": True, "logprobs": 0} | more
    return heats, [SamplingParams(temperature=heat, seed=i, **options) for i, heat in enumerate(heats)]


@pytest.mark.parametrize(("device", "dtype"), [*WHERE, pytest.param("cuda", "float32", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "lora", "mhc"])
def test_the_engine_has_the_trainers_bits(tiny, tmp_path, device, dtype, kind):
    folder = tiny("qwen3_moe" if kind in ("qwen3_moe", "lora") else "qwen3", num_hidden_layers=1 + (device == "cuda"))
    overrides, adapters = STREAMS if kind == "mhc" else {}, [None] * 2
    model = load_model(folder, dtype, device, "triton", exact=True, **overrides)
    if kind == "lora":
        adapters = [save_adapter(folder, tmp_path / str(seed), seed, rank=11) for seed in (1, 0)]
        lora.load(model, adapters[1])
    llm = LLM(
        folder, dtype, device, "triton", exact=True, logprobs_mode="tempered", config_overrides=overrides,
        max_num_batched_tokens=8, max_num_seqs=2, num_kv_blocks=16,
    )  # fmt: skip
    if kind == "mhc":
        llm.update_weights(stirred(model).named_parameters())
    heats, params = sampling(2, 3 if device == "cpu" else 90, prompt_logprobs=0)
    outputs, first = llm.generate(random_prompts(3, 9), params[::-1], False, adapters), int(kind == "lora")
    assert gap(model, outputs[first:], heats[::-1][first:], 2) == 0
    plain = load_model(folder, "float64", "cpu", **overrides)
    if kind in ("qwen3", "mhc"):
        plain.load_state_dict(model.state_dict())
        assert gap(plain, outputs, heats[::-1], 2) < 0.3


def stirred(model):
    """A new connection ignores its projection."""
    for name, weight in model.named_parameters():
        if name.endswith("phi") or "alpha" in name:
            weight.data.normal_(0, weight.shape[0] ** -0.5)
    return model


RWKV_X = {"hidden_size": 768, "head_dim": 64, "vocab_size": 65536, "intermediate_size": 3072, "num_hidden_layers": 4}
RWKV_X |= {"moba_layers": [2], "moba_chunk_size": 64, "moba_past_chunks": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "lora", "mhc", "rwkv7", "rwkv_x"])
def test_100000_tokens_in_shuffled_batches(tmp_path, kind, record_property):
    """At real widths. The second engine has no graphs, cuts prompts, preempts and finds prefixes."""
    adapters, form = [None] * 256, "auto" if "rwkv" in kind else "dummy"
    if "rwkv" in kind:
        folder = save_random(tmp_path, **RWKV_X | ({"moba_layers": []} if kind == "rwkv7" else {}))
    elif kind in ("qwen3_moe", "lora"):
        folder = write_config(tmp_path, "30B-A3B", num_hidden_layers=2, mlp_only_layers=[0] * (kind == "lora"))
    else:
        folder = write_config(tmp_path, "0.6B", num_hidden_layers=4, **STREAMS if kind == "mhc" else {})
    model = stirred(load_model(folder, "bfloat16", exact=True, load_format=form))
    mode = "raw" if kind == "qwen3_moe" else "tempered"
    options = {"exact": True, "load_format": form, "max_model_len": 1024, "logprobs_mode": mode}
    roomy = LLM(folder, "bfloat16", num_kv_blocks=3000, max_num_batched_tokens=4096, **options)
    tight = LLM(
        folder, "bfloat16", num_kv_blocks=400, max_num_batched_tokens=333, block_size=48, enforce_eager=True, **options
    )
    for llm in (roomy, tight):
        llm.update_weights(model.named_parameters())
    trainers = {None: model}
    if kind == "lora":  # two adapters of different ranks and targets, and none, in every batch
        for name, rank, targets in (("all", 8, None), ("some", 24, ["q_proj", "v_proj", "down_proj"])):
            trainer = lora.add(load_model(folder, "bfloat16", exact=True, load_format=form), rank, targets=targets)
            trainers[name] = randomise(trainer, seed=rank)
            for llm in (roomy, tight):
                llm.update_adapter(name, trainer)
        adapters = [("all", "some", "all", None, "some")[i % 5] for i in range(256)]
    shared = random_prompts(130, vocab=60_000)[0]
    prompts = [shared[: 65 * (i % 3)] + tail for i, tail in enumerate(random_prompts(*range(1, 257), vocab=60_000))]
    heats, params = sampling(256, 400)
    outputs = shuffled(roomy, prompts, params, adapters, 200, 0)
    assert sum(len(output.outputs[0].token_ids) for output in outputs) >= 100_000
    again = shuffled(tight, prompts[:48], params[:48], adapters[:48], 48, 1) + shuffled(
        tight, prompts[-64:], params[-64:], adapters[-64:], 64, 1
    )
    assert results(outputs[:48] + outputs[-64:]) == results(again)
    assert (tight.engine.scheduler.preemptions > 0) == (kind != "rwkv7")
    assert any(output.num_cached_tokens for output in again) or "rwkv" in kind  # whose snapshots are at prompts' ends
    largest = 0
    for name, trainer in trainers.items():
        chosen = [i for i, adapter in enumerate(adapters) if adapter == name]
        temperatures = [heats[i] if mode == "tempered" else 1 for i in chosen]
        largest = max(largest, gap(trainer, [outputs[i] for i in chosen], temperatures, 7))
    record_property("gap", largest)
    assert largest == 0


@pytest.mark.gpu
def test_the_default_is_not_exact_and_equal_logits_keep_their_order(tmp_path):
    folder, prompts = write_config(tmp_path, "0.6B", num_hidden_layers=4), random_prompts(*range(1, 40))
    options, (_, params) = (
        {"load_format": "dummy", "num_kv_blocks": 64, "max_num_seqs": 64},
        sampling(39, 20, logprobs=30),
    )
    for exact in (False, True):
        llm = LLM(folder, exact=exact, max_model_len=64, **options)
        outputs = run(llm, prompts, params)
        assert (results(outputs) == results(shuffled(llm, prompts, params, [None] * 39, 1, 0))) == exact
        assert (gap(llm.model, outputs, [1] * 39, 39) == 0) == exact


def test_tempered_logprobs_against_the_formula(tiny):
    llm, (heats, params) = (
        LLM(tiny(), device="cpu", logprobs_mode="tempered"),
        sampling(4, 5, prompt_logprobs=1, top_k=9),
    )
    outputs = run(llm, random_prompts(3, 4, 5, 6), params)
    assert gap(llm.model, outputs, heats, 4) < 1e-4
    ids = torch.tensor([outputs[0].prompt_token_ids + outputs[0].outputs[0].token_ids])
    expected = (llm.model(ids).logits[0] / 0.7).log_softmax(1)[range(2, 7), ids[0, 3:]]
    assert error(outputs[0].outputs[0].token_logprobs, expected) < 1e-5


def test_what_cannot_be_exact_is_refused(tiny):
    for load in (LLM, load_model):
        with pytest.raises(ValueError, match="exact=True needs the Triton back end"):
            load(tiny(), device="cpu", exact=True)
    with pytest.raises(ValueError, match="logprobs_mode"):
        LLM(tiny(), logprobs_mode="processed")
    with pytest.raises(ValueError, match="temperature"):
        load_model(tiny()).token_logprobs([[1, 2]], temperature=-1)


@pytest.mark.gpu
def test_a_shrinking_batch_on_large_weights_has_the_trainers_bits_and_compiles_nothing(tmp_path, monkeypatch):
    folder = write_config(tmp_path, "8B", num_hidden_layers=1, vocab_size=10240)
    model = load_model(folder, "bfloat16", exact=True, load_format="dummy")
    llm = LLM(folder, "bfloat16", exact=True, load_format="dummy", max_model_len=1024, num_kv_blocks=300)
    llm.update_weights(model.named_parameters())
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
    params = [SamplingParams(max_tokens=1 + i // 16, ignore_eos=True, logprobs=0) for i in range(256)]
    outputs = llm.generate(random_prompts(*[5] * 256, vocab=10240), params, use_tqdm=False)
    outputs += llm.generate(random_prompts(400, vocab=10240), params[-1], use_tqdm=False)
    assert compiled == []
    assert gap(model, outputs, [1] * len(outputs), 64) == 0
