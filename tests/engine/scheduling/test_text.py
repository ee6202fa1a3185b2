"""Streaming, stop conditions and chat."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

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


def stopped(text, *stop_strings):
    """Feed the tokens of a text until a stop string matches. Return that, the final text and what could be streamed."""
    tokenizer = byte_tokenizer()
    detokenizer = Detokenizer(tokenizer, [0], stop_strings)
    streamed = ""
    for token in tokenizer.encode(text).ids:
        if stop_string := detokenizer.add(token):
            return stop_string, detokenizer.text, streamed
        streamed = detokenizer.settled_text()
    return None, detokenizer.text, streamed


@pytest.mark.parametrize(
    ("stop_string", "expected"),
    [
        ("<|turn|>", ("<|turn|>", "one\n", "one\n")),
        ("\n<|turn|>user", ("\n<|turn|>user", "one", "one")),
        ("<|end|><|turn|>", ("<|end|><|turn|>", "one\nuser:two", "one\nuser:two")),
        ("<|turn|>other", (None, "one\nuser:two!", "one\nuser:two!")),
        ("turn", (None, "one\nuser:two!", "one\nuser:two!")),  # a part of a special token is no text
        ("\nuser", ("\nuser", "one", "one")),
    ],
)
def test_a_stop_string_may_spell_out_special_tokens(stop_string, expected):
    assert stopped("one\n<|turn|>user:two<|end|><|turn|>!", stop_string) == expected


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_request_stops_at_the_spelling_of_its_end_token(tiny, ignore_eos):
    llm = LLM(tiny(), device="cpu")
    llm.model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(1, torch.tensor(EOS), 1e4))
    answer = llm.generate("a", greedy(stop="<|end|>", ignore_eos=ignore_eos), use_tqdm=False)[0].outputs[0]
    assert (answer.token_ids, answer.text, answer.finish_reason, answer.stop_reason) == ([EOS], "", "stop", "<|end|>")


def straddling_tokenizer():
    """Token 258 is the end of one character and the start of the next, so no token ever completes the text."""
    tokenizer = byte_tokenizer()
    first, second, third = tokenizer.encode("世").tokens
    tokenizer.add_tokens([third + first + second])
    return tokenizer


LONG_RUNS = {
    "special": lambda tokenizer: [EOS] * 3000,
    "unknown": lambda tokenizer: [VOCAB - 1] * 3000,
    "invalid": lambda tokenizer: tokenizer.encode("世").ids[1:2] * 3000,
    "truncated": lambda tokenizer: tokenizer.encode("😀").ids[:3] * 1000 + tokenizer.encode("😀").ids,
    "straddling": lambda tokenizer: [*tokenizer.encode("世").ids[:2], *[258] * 3000, tokenizer.encode("世").ids[2]],
}


@pytest.mark.parametrize("kind", LONG_RUNS)
def test_a_long_run_without_a_whole_character_takes_linear_work(kind, monkeypatch):
    tokenizer = straddling_tokenizer()
    tokens = LONG_RUNS[kind](tokenizer) + tokenizer.encode(" end").ids
    work = []

    class CountedStream:
        """The real one decodes all that it holds at each step."""

        def __init__(self, *args, stream_class=decoders.DecodeStream, **kwargs):
            self.stream = stream_class(*args, **kwargs)
            self.held = 0

        def step(self, _, token):
            self.held += 1
            work.append(self.held)
            piece = self.stream.step(tokenizer, token)
            self.held = self.held if piece is None else 0
            return piece

    def decode(token_ids, **options):
        work.append(len(token_ids))
        return tokenizer.decode(token_ids, **options)

    monkeypatch.setattr(decoders, "DecodeStream", CountedStream)
    counted = SimpleNamespace(decode=decode, id_to_token=tokenizer.id_to_token)
    assert decoded(counted, [0], tokens) == tokenizer.decode(tokens)
    assert sum(work) < 20 * len(tokens)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([*"世😀a".encode(), 0xFF, EOS]), st.integers(1, 40)), max_size=12))
def test_long_runs_of_any_bytes_decode_as_they_do_at_once(runs):
    tokenizer = byte_tokenizer()
    ids_of_bytes = dict(zip("世😀a".encode(), tokenizer.encode("世😀a").ids, strict=True))
    ids_of_bytes |= {0xFF: tokenizer.token_to_id("ÿ"), EOS: EOS}
    tokens = [ids_of_bytes[byte] for byte, count in runs for _ in range(count if count > 20 else 1)]
    assert decoded(tokenizer, [0], tokens) == tokenizer.decode(tokens)


def test_sentencepiece_goes_on_after_a_long_run_of_invalid_bytes():
    assert decoded(sentencepiece(), [256], [*[0xFF] * 100, 257, 258]) == "\ufffd" * 100 + " world!"
