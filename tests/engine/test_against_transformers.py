import pytest
import torch

from tests.support.checkpoints import SMOLLM
from tests.support.oracle import assert_idle, assert_matches, everything, greedy, ids, random_prompts, reference_model
from tests.support.rule import default_backends
from twinpass import LLM, SamplingParams

TIGHT = {"num_kv_blocks": 10, "max_num_batched_tokens": 13}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("limits", [{}, TIGHT], ids=["roomy", "tight"])
def test_tiny_checkpoints(make, tiny, family, limits):
    llm = make(tiny(family), **limits)
    outputs = llm.generate(random_prompts(1, 7, 8, 9, 30, 2, 17), everything(24), use_tqdm=False)
    assert_matches(outputs, reference_model(tiny(family)))
    assert (llm.engine.scheduler.preemptions > 0) == bool(limits)
    assert_idle(llm)


@pytest.mark.interpreter
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_whole_engine_on_interpreted_kernels(tiny, family):
    llm = LLM(tiny(family), backend="triton", block_size=8, num_kv_blocks=8, max_num_batched_tokens=8)
    outputs = llm.generate(random_prompts(11, 3), [everything(4), everything(2)], use_tqdm=False)
    assert_matches(outputs, reference_model(tiny(family)))


def test_float64(tiny):
    outputs = LLM(tiny(), "float64", "cpu").generate(random_prompts(9, 20), everything(), use_tqdm=False)
    assert outputs[0].outputs[0].hidden_states[-1].dtype == torch.float64
    assert_matches(outputs, reference_model(tiny(), torch.float64), 1e-5)  # transformers keeps RoPE and norms in fp32


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.08), ("float16", 0.01)])
def test_16_bits(tiny, dtype, tolerance):
    outputs = LLM(tiny(), dtype, "cpu").generate(random_prompts(9, 20), everything(), use_tqdm=False)
    assert outputs[0].outputs[0].hidden_states[0].dtype == getattr(torch, dtype)
    assert_matches(outputs, reference_model(tiny()), tolerance, argmax=False)


def test_logprobs_are_of_the_raw_distribution(make, tiny):
    params = SamplingParams(temperature=0.5, top_k=5, repetition_penalty=1.5, logprobs=4, max_tokens=12, seed=1)
    outputs = make().generate(random_prompts(6, 12), params, use_tqdm=False)
    assert_matches(outputs, reference_model(tiny()), argmax=False)


def test_repetition_penalty_as_in_transformers(make, tiny):
    prompts, reference = random_prompts(30, 12, 25), reference_model(tiny())
    llm = make(**TIGHT)
    outputs = llm.generate(prompts, greedy(30, repetition_penalty=1.3), use_tqdm=False)
    assert llm.engine.scheduler.preemptions
    for prompt, generated in zip(prompts, ids(outputs), strict=True):
        options = {"max_new_tokens": 30, "do_sample": False, "repetition_penalty": 1.3, "eos_token_id": None}
        assert generated == reference.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    assert ids(outputs) != ids(llm.generate(prompts, greedy(30), use_tqdm=False))


def test_presence_and_frequency_count_generated_tokens_alone(make, tiny):
    (prompt,), reference = random_prompts(40), reference_model(tiny())
    params = [greedy(40, presence_penalty=-1.5, frequency_penalty=0.4), greedy(40)]
    penalized, plain = ids(make().generate([prompt, prompt], params, use_tqdm=False))
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + penalized[:-1]])).logits[0, len(prompt) - 1 :]
    counts = torch.zeros(logits.shape[1])
    for row, token in zip(logits, penalized, strict=True):
        assert token == (row + 1.5 * (counts > 0) - 0.4 * counts).argmax()
        counts[token] += 1
    assert counts.max() > 1
    assert penalized != plain


@pytest.fixture(scope="module")
def smollm():
    return reference_model(SMOLLM)


@pytest.mark.hub
@pytest.mark.parametrize(
    "limits", [{}, {"block_size": 8, "num_kv_blocks": 9, "max_num_batched_tokens": 16}], ids=["roomy", "tight"]
)
def test_smollm2(smollm, limits):
    prompts = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, " * 7, "东京是日本的"]
    with LLM(SMOLLM, "float32", **limits) as llm:
        outputs = llm.generate(prompts, everything(20, layers=(0, 7, 29, -1)), use_tqdm=False)
        assert (llm.engine.scheduler.preemptions > 0) == bool(limits)
        assert outputs[0].prompt_token_ids == llm.tokenizer.encode(prompts[0])
        for output in outputs:
            sample = output.outputs[0]
            assert sample.text == llm.tokenizer.decode(sample.token_ids, skip_special_tokens=True)
    assert "Paris" in outputs[0].outputs[0].text
    assert_matches(outputs, smollm, 1e-3)


@pytest.mark.hub
def test_smollm2_chat_ends_where_transformers_does(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(SMOLLM, "float32") as llm:
        sample = llm.chat(messages, SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0]
        inputs = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = smollm.generate(**inputs, max_new_tokens=256, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert (sample.token_ids, sample.finish_reason) == (expected.tolist(), "stop")


@default_backends
def test_layers_without_rope(tiny, device):
    folder = tiny("smollm3", no_rope_layers=[1, 0])
    with LLM(folder, "float32", device, num_kv_blocks=16, max_num_seqs=2) as llm:
        assert_matches(llm.generate(random_prompts(20, 3), everything(), False), reference_model(folder))
