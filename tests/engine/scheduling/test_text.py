"""Streaming, stop conditions and chat."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import EOS, VOCAB, byte_tokenizer, edit_json, sentencepiece
from tests.support.oracle import assert_idle, greedy, ids
from twinpass import LLM, SamplingParams
from twinpass.engine.scheduling.detokenizer import Detokenizer

GREEDY = {"temperature": 0, "max_tokens": 100}


def speak(llm, script):
    """Make the model's head say `script`, text or ids, and then end."""
    tokens = iter(llm.tokenizer.encode(script) if isinstance(script, str) else script)
    return llm.model.lm_head.register_forward_hook(lambda *_: torch.eye(VOCAB)[[next(tokens, EOS)]])


@pytest.mark.parametrize(
    ("script", "stop", "text"),
    [
        ("你好, 世界 👩‍👩‍👧 ok", (), "你好, 世界 👩‍👩‍👧 ok"),
        ("one 世 世界END two", ["世界E", "two"], "one 世 "),
        ("aaab", "aab", "a"),
        ("almost EN", "END", "almost EN"),
        ("END", "END", ""),
        ("a<|turn|>b", (), "ab"),
    ],
)
def test_streamed_pieces_join_to_the_final_text(make, script, stop, text):
    llm, params = make(), SamplingParams(stop=stop, **GREEDY)
    with speak(llm, script):
        pieces = list(llm.stream("x", params))
    with speak(llm, script):
        sample = llm.generate("x", params, use_tqdm=False)[0].outputs[0]
    assert "".join(pieces) == sample.text == text
    assert all(pieces)
    assert len(pieces) > 1 or len(text) < 2
    assert sample.finish_reason == "stop"
    assert_idle(llm)


def test_stop_reasons(make):
    llm = make()
    b = llm.tokenizer.encode("b")[0]
    cases = [
        ({}, "abc", 4, "stop", None),
        ({"stop": "bc"}, "a", 3, "stop", "bc"),
        ({"stop_token_ids": [b]}, "a", 2, "stop", b),
        ({"max_tokens": 2}, "ab", 2, "length", None),
        ({"max_tokens": 4}, "abc", 4, "stop", None),
        ({"max_tokens": 6, "ignore_eos": True}, "abc", 6, "length", None),
    ]
    for params, *expected in cases:
        with speak(llm, "abc"):
            sample = llm.generate("x", SamplingParams(**GREEDY | params), use_tqdm=False)[0].outputs[0]
        assert [sample.text, len(sample.token_ids), sample.finish_reason, sample.stop_reason] == expected


def test_a_character_cut_off_by_the_length(make):
    llm = make()
    with speak(llm, "a世"):
        assert "".join(llm.stream("x", SamplingParams(temperature=0, max_tokens=3))) == "a\ufffd"


def test_end_ids_of_the_generation_config(copy):
    folder = copy()
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, 7])
    llm = LLM(folder, device="cpu")
    with speak(llm, [3, 7, 4]):
        assert ids(llm.generate("x", SamplingParams(**GREEDY), use_tqdm=False)) == [[3, 7]]


def test_closing_a_stream_cancels_it(make):
    llm = make()
    stream = llm.stream("Hello", greedy(400))
    next(stream)
    other = llm.generate("Bye", greedy(), use_tqdm=False)
    stream.close()
    assert_idle(llm)
    assert ids(other) == ids(llm.generate("Bye", greedy(), use_tqdm=False))


def test_chat_goes_through_the_template(make):
    llm, messages = make(), [{"role": "user", "content": "{{ 7 * 7 }} 你好"}]
    (output,) = llm.chat(messages, greedy(), use_tqdm=False)
    assert output.prompt == "<|turn|>user:{{ 7 * 7 }} 你好<|end|><|turn|>assistant:"
    assert output.prompt_token_ids == llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert "".join(llm.stream(messages, greedy())) == output.outputs[0].text
    both = llm.chat([messages, messages], greedy(), use_tqdm=False, chat_template_kwargs={"speaker": "bot"})
    assert [output.prompt[-4:] for output in both] == ["bot:"] * 2


@pytest.mark.parametrize("messages", [[], "hi", [{"content": "hi"}], [{"role": "user"}], [["hi"]]], ids=repr)
def test_bad_conversations(tiny, messages):
    with pytest.raises(ValueError, match=r"conversation must be|message 0"):
        LLM(tiny(), device="cpu").chat(messages)


def test_without_a_tokenizer(tiny):
    for llm in (LLM(tiny(), device="cpu", skip_tokenizer_init=True), LLM(tiny(tokenizer=False), device="cpu")):
        sample = llm.generate([1, 2], greedy(3), use_tqdm=False)[0].outputs[0]
        assert (sample.text, len(sample.token_ids)) == ("", 3)
        calls = (llm.generate, "text"), (llm.generate, [1], greedy(stop="a")), (llm.stream, [1]), (llm.chat, [{}])
        for call, *arguments in calls:
            with pytest.raises(ValueError, match="needs a tokenizer"):
                call(*arguments)


def test_the_progress_bar_goes_to_standard_error(tiny, capsys):
    llm = LLM(tiny(), device="cpu")
    capsys.readouterr()
    llm.generate(["a", "b"], greedy(), use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b"], greedy())
    out, err = capsys.readouterr()
    assert (out, "2/2" in err) == ("", True)


def decoded(tokenizer, prompt, tokens):
    text = Detokenizer(tokenizer, prompt, ())
    for token in tokens:
        text.add(token)
    text.flush()
    return text.text


def test_sentencepiece_keeps_the_space_after_the_prompt():
    assert decoded(sentencepiece(), [256], [257, *"世界".encode(), 258]) == " world世界!"
    assert decoded(sentencepiece(), [256, *"😀世".encode()], [*"界".encode(), 257]) == "界 world"


def test_sentencepiece_survives_invalid_bytes():
    assert decoded(sentencepiece(), [256], [*"世".encode(), 0xFF, 257, 258]) == "世\ufffd world!"


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.integers(0, VOCAB - 1), max_size=12), st.text(max_size=4))
def test_any_bytes_decode_as_they_do_at_once(tokens, text):
    tokenizer = byte_tokenizer()
    tokens += tokenizer.encode(text).ids
    assert decoded(tokenizer, [0], tokens) == tokenizer.decode(tokens)
