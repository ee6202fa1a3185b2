"""The tokenizer, the template and the end tokens that an adapter carries, and adapters from the hub."""

import json

import huggingface_hub
import pytest
from transformers import AutoTokenizer

from tests.support.adapters import save_adapter
from tests.support.checkpoints import TEMPLATE
from twinpass import LLM, SamplingParams

MESSAGES = [{"role": "user", "content": "Hi <new>"}]
GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), device="cpu", block_size=8, num_kv_blocks=64) as llm:
        yield llm


def prompt_ids(tokenizer, **options):
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False, **options)


def test_each_request_of_a_batch_uses_what_its_adapter_carries(llm, tiny, tmp_path):
    bare, whole, template_only, vocabulary_only = (save_adapter(tiny(), tmp_path / name) for name in "abcd")
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = None
    tokenizer.save_pretrained(vocabulary_only)
    tokenizer.chat_template = "Whole. " + TEMPLATE
    tokenizer.save_pretrained(whole)
    (template_only / "chat_template.jinja").write_text("Alone. " + TEMPLATE)

    adapters = [None, bare, whole, template_only, vocabulary_only]
    outputs = llm.chat([MESSAGES] * 5, GREEDY, use_tqdm=False, lora=adapters)
    assert [output.prompt_token_ids for output in outputs] == [
        prompt_ids(llm.tokenizer),
        prompt_ids(llm.tokenizer),
        prompt_ids(tokenizer),
        prompt_ids(llm.tokenizer, chat_template="Alone. " + TEMPLATE),
        prompt_ids(tokenizer, chat_template=TEMPLATE),
    ]
    assert llm.tokenizer.chat_template == TEMPLATE
    assert "".join(llm.stream(MESSAGES, GREEDY, lora=whole)) == outputs[2].outputs[0].text
    assert llm.generate("<new>", GREEDY, use_tqdm=False, lora=whole)[0].prompt_token_ids == tokenizer.encode("<new>")


def test_an_adapters_end_tokens_stop_its_requests_alone_and_are_read_again(llm, tiny, tmp_path):
    adapter, twin = (save_adapter(tiny(), tmp_path / name) for name in "ab")
    token_ids = llm.chat(MESSAGES, GREEDY, use_tqdm=False, lora=adapter)[0].outputs[0].token_ids
    assert len(token_ids) == 8
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [token_ids[2]]}))
    stopped, unstopped = llm.chat([MESSAGES] * 2, GREEDY, use_tqdm=False, lora=[adapter, twin])
    assert stopped.outputs[0].token_ids == token_ids[: token_ids.index(token_ids[2]) + 1]
    assert stopped.outputs[0].finish_reason == "stop"
    assert unstopped.outputs[0].token_ids == token_ids


def test_the_hub_is_asked_once_for_an_adapter(llm, tiny, tmp_path, monkeypatch):
    adapter = save_adapter(tiny(), tmp_path / "adapter")
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: asked.append(name) or adapter)
    names = ["someone/adapter", "someone/adapter", adapter]
    first, *others = (llm.generate("Hi", GREEDY, use_tqdm=False, lora=name)[0].outputs[0].token_ids for name in names)
    assert others == [first, first]
    assert asked == ["someone/adapter"]
