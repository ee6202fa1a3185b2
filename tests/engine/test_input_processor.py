"""Prompts that are too long, messages in other spellings, and the revision of a model."""

from types import SimpleNamespace

import huggingface_hub
import pytest
from transformers import AutoTokenizer

from twinpass import LLM, SamplingParams
from twinpass.engine.input_processor import InputProcessor, KVCapacity, PromptTooLong

CONTEXT = 32768
LONG_TOKEN = "=" * 300  # with it, a text's length says little about the number of its tokens


@pytest.fixture
def tokenizer(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.add_tokens([LONG_TOKEN])
    return tokenizer


def prompt_ids(tokenizer, text, cache_tokens=CONTEXT):
    config = SimpleNamespace(vocab_size=len(tokenizer), num_hidden_layers=1)
    capacity = KVCapacity(cache_tokens, bytes_per_token=1, offloaded=False)
    processor = InputProcessor(config, tokenizer, eos_token_ids=set(), max_model_len=CONTEXT, capacity=capacity, seed=0)
    return processor.make_requests([text], [SamplingParams()], [None])[0].prompt


@pytest.mark.parametrize("size", [2**18, 2**20, 2**23])
@pytest.mark.parametrize("unit", ["word ", "a", "好"])
def test_a_prompt_that_cannot_fit_is_not_tokenised_whole(tokenizer, monkeypatch, unit, size):
    encode = tokenizer.encode

    def encode_a_little(text, **options):
        lengths.append(len(text))
        assert sum(lengths) <= cache_tokens + CONTEXT
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", encode_a_little)
    for cache_tokens in (CONTEXT, 1024):
        lengths = []
        with pytest.raises(PromptTooLong, match=r"has at least \d+ tokens"):
            prompt_ids(tokenizer, unit * (size // len(unit)), cache_tokens)


def test_a_long_prompt_that_just_fits_gets_its_exact_tokens(tokenizer):
    text = LONG_TOKEN * 1000 + "a" * (CONTEXT - 1001)  # pieces cut long tokens in two
    assert prompt_ids(tokenizer, text) == tokenizer.encode(text)
    with pytest.raises(PromptTooLong):
        prompt_ids(tokenizer, text + "a")
    with pytest.raises(ValueError, match="not valid Unicode at character 20000"):
        prompt_ids(tokenizer, "a" * 20000 + "\ud83d")


def test_chat_takes_messages_in_other_spellings_and_not_too_many(tiny):
    params = SamplingParams(max_tokens=1)
    plain = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""}]
    spelt = [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": None}]
    with LLM(tiny(), device="cpu", num_kv_blocks=8) as llm:
        first, second = llm.chat([plain, spelt], params, use_tqdm=False)
        assert first.prompt_token_ids == second.prompt_token_ids
        with pytest.raises(ValueError, match="230000 messages, and the limit is"):
            llm.chat(plain * 115_000, params)


def test_the_revision_reaches_the_hub(tiny, monkeypatch):
    revisions = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, **_: revisions.append(revision) or tiny()
    )
    LLM("someone/model", device="cpu", num_kv_blocks=8, revision="v2").close()
    assert revisions[0] == "v2"


def test_an_image_is_refused_by_name(tiny):
    with LLM(tiny(), device="cpu", num_kv_blocks=8) as llm, pytest.raises(ValueError, match="takes no images"):
        llm.generate({"prompt": "Describe it.", "multi_modal_data": {"image": object()}})
