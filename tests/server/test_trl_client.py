"""TRL's own clients and its `GRPOTrainer`, unchanged, on loopback."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.adapters import loaded_by_peft, save_adapter
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import error
from tests.support.sampling import all_logprobs, sampled_logprobs
from tests.support.server import serving

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def server(tiny):
    options = ["--enable-weight-updates", "--logprobs-mode", "processed_logprobs", "--max-logprobs", 100]
    with serving(tiny(), "--device", "cpu", "--dtype", "float32", *options) as server:
        yield server


@pytest.fixture
def client(server, monkeypatch):
    """TRL refuses to start unless vLLM is installed, though it needs none of it to speak HTTP."""
    from trl.generation import vllm_client

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    return vllm_client.VLLMClient(base_url=server.url)


def assert_sampled_by(output, reference, n, temperature):
    assert len(output["completion_ids"]) == n * len(output["prompt_ids"])
    for index, completion in list(enumerate(output["completion_ids"]))[::3]:
        positions = zip(completion, output["logprob_token_ids"][index], output["logprobs"][index], strict=True)
        served = [values[token_ids.index(token_id)] for token_id, token_ids, values in positions]
        truth = sampled_logprobs(reference, output["prompt_ids"][index // n], completion, temperature)
        assert error(served, truth) < 1e-4


def test_generate_and_chat(client, tiny):
    reference = reference_model(tiny())
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    prompts = random_prompts(*[4] * 32)
    output = client.generate(prompts, n=8, temperature=0.8, max_tokens=3)
    assert output["prompt_ids"] == prompts
    assert_sampled_by(output, reference, n=8, temperature=0.8)

    output = client.generate(["雪 falls"], n=2, logprobs=3, generation_kwargs={"seed": 1})
    assert output["prompt_ids"] == [tokenizer.encode("雪 falls")]
    assert_sampled_by(output, reference, n=2, temperature=1)

    conversations = [[{"role": "user", "content": content}] for content in ("a", "b")]
    output = client.chat(conversations, n=3, temperature=1.3, logprobs=2)
    assert output["prompt_ids"] == tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    assert_sampled_by(output, reference, n=3, temperature=1.3)


@pytest.mark.parametrize("has_new_vllm", [False, True])
def test_the_token_route_as_either_version_of_vllm_has_it(client, tiny, monkeypatch, has_new_vllm):
    monkeypatch.setattr("trl.generation.vllm_client._HAS_GENERATE_LOGPROBS", has_new_vllm)
    output = client.generate(random_prompts(5, 9), features=[None, None], n=4, temperature=0.8, logprobs=2)
    assert_sampled_by(output, reference_model(tiny()), n=4, temperature=0.8)


def test_a_teachers_logprobs(client, tiny):
    (sequence,) = random_prompts(12)
    output = client.get_sequence_logprobs([sequence], [5], temperature=2.0)
    truth = all_logprobs(reference_model(tiny()), sequence, temperature=2.0)[4:]
    assert error(output["logprobs"][0], truth.topk(100).values) < 1e-4
    assert error(output["logprobs"][0], truth.gather(1, torch.tensor(output["logprob_token_ids"][0]))) < 1e-4
    assert error(output["actual_logprobs"][0], truth.gather(1, torch.tensor(sequence[5:])[:, None])) < 1e-4


def test_the_async_client_pauses_and_swaps_an_adapter(client, server, tiny, tmp_path):
    from trl.generation.async_vllm_client import AsyncVLLMClient

    control = AsyncVLLMClient(server.url)
    assert (control.get_dtype(), control.get_world_size()) == ("torch.float32", 1)
    control.pause()
    control.unload_lora_adapter("v1")
    control.load_lora_adapter("v1", str(save_adapter(tiny(), tmp_path)))
    control.resume()
    client.reset_prefix_cache()
    client.reset_encoder_cache()
    client.model = "v1"
    assert_sampled_by(client.generate(random_prompts(5)), loaded_by_peft(tiny(), tmp_path), n=1, temperature=1)
    client.unload_lora_adapter("v1")

    with pytest.raises(RuntimeError, match="no weight-transfer engine"):
        client.init_communicator("cuda")
    with pytest.raises(Exception, match="POST safetensors to /update_weights"):
        control.init_weight_transfer_engine({})


def test_grpo_trainer_samples_from_the_adapter_that_it_trains(client, server, tiny, tmp_path, monkeypatch):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    monkeypatch.setattr("trl.generation.vllm_generation.is_vllm_available", lambda min_version=None: not min_version)
    config = GRPOConfig(
        output_dir=str(tmp_path),
        use_cpu=True,
        bf16=False,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=server.url,
        max_steps=3,
        learning_rate=0.05,
        temperature=0.8,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=6,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        reference_model(tiny()),
        reward_funcs=lambda completion_ids, **_: [float(sum(token_ids)) for token_ids in completion_ids],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": list("abcdefgh")}),
        processing_class=AutoTokenizer.from_pretrained(tiny()),
        peft_config=LoraConfig(r=4, target_modules="all-linear"),
    )
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    assert len(steps) == 3
    assert all(step["grad_norm"] > 0 for step in steps)
    assert max(step["sampling/sampling_logp_difference/max"] for step in steps) < 1e-4
    assert [card.id for card in server.openai.models.list()] == ["tiny", "trl-policy-v3"]
