"""Which tokens of a conversation are learnt, and in what context."""

import json
import random
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.support.chat import (
    BOS,
    CALL,
    END,
    EOS,
    TEMPLATES,
    TOOLS,
    TURN,
    assistant,
    learnt_spans,
    make_tokenizer,
    template,
    tool_call,
    user,
)
from tests.support.checkpoints import SMOLLM
from twinpass import SamplingParams
from twinpass.chat import encode_conversation, turn_end_token_ids
from twinpass.engine.input_processor import InputProcessor, KVCapacity
from twinpass.models.tokenizer.world import world_tokenizer

TWO_EXCHANGES = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
INLINE = "<think>\nHm.\n</think>\n\nA1"
THINKING = [name for name in TEMPLATES if "reasoning" in name or name.startswith("opens")]


def learnt_texts(chat_template, messages, **options):
    tokenizer = make_tokenizer(TEMPLATES.get(chat_template, chat_template))
    examples = encode_conversation(tokenizer, messages, **options)
    return [tokenizer.decode(labels) for _, labels in learnt_spans(examples)]


def engine_prompt(tokenizer, messages, tools):
    """Return the ids with which `LLM.chat` would prompt a model."""
    config = SimpleNamespace(vocab_size=len(tokenizer), num_hidden_layers=1)
    capacity = KVCapacity(10**6, bytes_per_token=1, offloaded=False)
    processor = InputProcessor(config, tokenizer, eos_token_ids=set(), max_model_len=10**6, capacity=capacity, seed=0)
    text = processor.render_chat(messages, {"tools": tools})
    return processor.make_requests([text], [SamplingParams()], [None], add_special_tokens=False)[0].prompt


def random_conversation(rng, may_reason):
    """Return messages, and for the index of each learnt turn the texts that it must hold, in order."""

    def words():
        return (
            "".join(rng.choices(["A", " ", "\n", "b", "好", "🙂", ">", '"'], k=rng.randrange(4))) + f"#{rng.random()}"
        )

    messages = [{"role": "system", "content": words()}] if rng.random() < 0.3 else []
    messages.append(user(words()))
    wanted = {}
    for _ in range(rng.randint(1, 4)):
        message = assistant(words())
        texts = [message["content"].strip()]
        if may_reason and rng.random() < 0.6:
            texts.insert(0, words().strip())
            if rng.random() < 0.5:
                message["reasoning_content"] = texts[0]
            else:
                message["content"] = f"<think>\n{texts[0]}\n</think>\n\n{message['content']}"
        if rng.random() < 0.3:
            arguments = {"word": words()}
            texts.append(json.dumps(arguments, ensure_ascii=False))
            message["tool_calls"] = [tool_call(rng.choice([arguments, json.dumps(arguments)]))]
        if rng.random() < 0.2:
            message["weight"] = 0
        else:
            wanted[len(messages)] = texts
        messages.append(message)
        if "tool_calls" in message:
            messages.append({"role": "tool", "content": words()})
        elif rng.random() < 0.8:
            messages.append(user(words()))
    return messages, wanted


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_turn_is_learnt_whole_after_the_engines_prompt(name, kind):
    tokenizer = make_tokenizer(TEMPLATES[name], kind)
    end_ids = turn_end_token_ids(tokenizer)
    rng = random.Random(f"{name} {kind}")
    for _ in range(12):
        messages, wanted = random_conversation(rng, may_reason=name in THINKING)
        tools = rng.choice([TOOLS, None])
        spans = learnt_spans(encode_conversation(tokenizer, messages, tools=tools))
        for (index, texts), (context, labels) in zip(wanted.items(), spans, strict=True):
            assert context == engine_prompt(tokenizer, messages[:index], tools)
            assert [label in end_ids for label in labels] == [False] * (len(labels) - 1) + [True]
            learnt = tokenizer.decode(labels)
            assert learnt.count("#") == len(texts)
            positions = [learnt.index(text) for text in texts]
            assert positions == sorted(positions)


@pytest.mark.parametrize("name", ["plain", "eos suffix", "header suffix"])
def test_a_suffix_gives_no_loss_to_the_next_question_and_prefixes_make_one_example(name):
    tokenizer = make_tokenizer(TEMPLATES[name])
    messages = [user("Q1"), assistant("B1"), user("Q2"), assistant("B2")]
    (example,) = encode_conversation(tokenizer, messages)
    whole = tokenizer.apply_chat_template(messages, return_dict=False)
    assert example.token_ids == whole[: len(example.token_ids)]
    assert learnt_texts(name, messages) == [f"B1{END}", f"B2{END}"]


@pytest.mark.parametrize(
    "answer", [assistant(INLINE), assistant("A1", reasoning_content="Hm."), assistant("A1", thinking="Hm.")]
)
@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("opens think", ""),
        ("opens think, drops all reasoning", ""),
        ("opens half a tag", ">\n"),
        ("drops all reasoning", "<think>\n"),
        ("drops earlier reasoning", "<think>\n"),
    ],
)
def test_reasoning_is_learnt_in_every_turn(name, start, answer):
    assert learnt_texts(name, [user("Q1"), answer, user("Q2"), answer]) == [f"{start}Hm.\n</think>\n\nA1{END}"] * 2


@pytest.mark.parametrize("name", ["opens think", "opens think, drops all reasoning"])
def test_a_block_that_the_prompt_opens_is_closed(name):
    assert learnt_texts(name, [user("Q"), assistant("A")]) == [f"\n</think>\n\nA{END}"]
    assert learnt_texts(name, [user("Q"), assistant("Hm.\n</think>\n\nA")]) == [f"Hm.\n</think>\n\nA{END}"]


def test_tags_are_plain_text_to_a_template_that_knows_none():
    for content in (INLINE, "Close it with </think>."):
        assert learnt_texts("plain", [user("Q"), assistant(content)]) == [content + END]


def test_a_switch_of_the_template_makes_room_for_reasoning():
    switched = template(opening="{{ '<think>\n' if enable_thinking else '<think></think>' }}")
    messages = [user("Q"), assistant(INLINE)]
    with pytest.raises(ValueError, match=r"message 1 .*reasoning.*enable_thinking"):
        learnt_texts(switched, messages)
    assert learnt_texts(switched, messages, template_kwargs={"enable_thinking": True}) == [f"Hm.\n</think>\n\nA1{END}"]


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_no_token_spans_the_end_of_the_prompt(kind):
    tokenizer = make_tokenizer(TEMPLATES["ends the prompt in a space"], kind)
    ((context, labels),) = learnt_spans(encode_conversation(tokenizer, TWO_EXCHANGES[:2]))
    assert context == tokenizer.apply_chat_template(TWO_EXCHANGES[:1], add_generation_prompt=True, return_dict=False)
    assert tokenizer.convert_ids_to_tokens(labels) == ["A", "1", END]


def test_the_clock_stands_still_within_a_conversation():
    tokenizer = make_tokenizer(template(start="{{ strftime_now('%S.%f') }}"))
    (example,) = encode_conversation(tokenizer, [user("Q1"), assistant("B1"), user("Q2"), assistant("B2")])
    assert 0 <= float(tokenizer.decode(example.token_ids).partition(TURN)[0]) < 62


def test_the_templates_bos_token_is_the_only_one():
    tokenizer = make_tokenizer(TEMPLATES["plain"])
    for example in encode_conversation(tokenizer, TWO_EXCHANGES):
        assert tokenizer.decode(example.token_ids).count(BOS) == 1


@pytest.mark.parametrize("name", ["plain", "wants JSON"])
@pytest.mark.parametrize("arguments", [{"word": "é"}, '{"word": "\\u00e9"}'])
def test_tools_reach_the_prompt_and_arguments_are_encoded_once(name, arguments):
    tokenizer = make_tokenizer(TEMPLATES[name])
    messages = [user("Q"), assistant(None, tool_calls=[tool_call(arguments)])]
    ((context, labels),) = learnt_spans(encode_conversation(tokenizer, messages, tools=json.dumps(TOOLS)))
    assert json.dumps(TOOLS) in tokenizer.decode(context)
    assert tokenizer.decode(labels) == f'[look_up {{"word": "é"}}]{END}'


def test_weights_roles_in_any_case_parts_and_consecutive_answers():
    parts = [{"type": "text", "text": "A3"}, {"type": "text", "text": "more"}]
    messages = [
        {"role": "USER", "content": "Q1"},
        assistant("A1", weight=0),
        {"role": "Assistant", "content": "A2", "weight": 1, "tool_calls": None},
        assistant(parts),
    ]
    assert learnt_texts("plain", messages) == [f"A2{END}", f"A3\nmore{END}"]
    assert learnt_texts("plain", messages[:2]) == learnt_texts("plain", [assistant("Hello"), user("Q")]) == []


CALLING = assistant("", tool_calls=[tool_call({"word": "a"})])
NO_SYSTEM = template(body="{% if m.role != 'system' %}{{ m.content }}{% endif %}")


@pytest.mark.parametrize(
    ("chat_template", "messages", "options", "cause"),
    [
        (template(calls=""), [user("Q"), CALLING], {}, r"message 1 .*drops its tool_calls"),
        (template(calls=""), [user("Q"), CALLING | {"weight": 0}, assistant("A")], {}, "tool_calls.* of message 1"),
        (
            template(calls="{% if m.tool_calls %}{{ m.tool_calls[0] | tojson }}{% endif %}"),
            [user("Q"), assistant("", tool_calls=[tool_call({}), tool_call({})])],
            {},
            r"drops its tool_calls \(call 1\)",
        ),
        (
            template(body="{% if not m.tool_calls %}{{ m.content }}{% endif %}"),
            [user("Q"), CALLING | {"content": "I will look."}],
            {},
            "drops its content",
        ),
        (template().replace("if tools", "if false"), TWO_EXCHANGES, {"tools": TOOLS}, "drops the 'tools'"),
        (NO_SYSTEM, [{"role": "system", "content": "a"}, *TWO_EXCHANGES], {}, "message 0, whose role is 'system'"),
        ("plain", [user("Q"), assistant("A", reasoning_content="Hm.")], {}, "drops its reasoning"),
        ("adds to the prompt", [user("Q"), assistant("A", reasoning="Hm.")], {}, "drops its reasoning"),
        (
            template().replace("<|turn|>assistant", " <|turn|>assistant"),
            TWO_EXCHANGES,
            {},
            r"the prompt has ' <\|turn.* where the rendering has '<\|turn",
        ),
        ("plain", [user("Q"), assistant("A", weight=0.5)], {}, "'weight' of message 1 must be 0 or 1"),
        ("plain", [user("Q"), assistant("", tool_calls=[tool_call("{oops")])], {}, "not a JSON object"),
        ("plain", [user("\ud83d"), assistant("A")], {}, "not valid Unicode"),
        ("plain", TWO_EXCHANGES, {"template_kwargs": {"continue_final_message": True}}, "whole turns"),
        ("{{ raise_exception('no system') }}", TWO_EXCHANGES, {}, "refused the conversation: no system"),
        ("{% for m in messages %}", TWO_EXCHANGES, {}, "refused the conversation: Unexpected end"),
        (None, TWO_EXCHANGES, {}, "need a chat template"),
    ],
)
def test_what_would_be_lost_is_refused_with_its_cause(chat_template, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        learnt_texts(chat_template, messages, **options)


@pytest.mark.parametrize(
    ("chat_template", "tokens"),
    [
        (TEMPLATES["plain"], [END]),
        (TEMPLATES["eos suffix"], [END]),
        (TEMPLATES["header suffix"], [END]),
        (TEMPLATES["another end for calls"], [END, CALL]),
        (TEMPLATES["no end token"], [TURN]),
        (template(end="<|call|><|end|>"), [END]),
        (template(end="{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>' }}"), [EOS]),
        (None, []),
    ],
)
def test_the_tokens_that_end_a_turn(chat_template, tokens):
    tokenizer = make_tokenizer(chat_template)
    assert tokenizer.convert_ids_to_tokens(turn_end_token_ids(tokenizer)) == tokens


def test_the_tokenizers_end_token_stands_in_for_a_marker_that_is_no_token(caplog):
    foreign = template(end="<|im_end|>\n")
    assert learnt_texts(foreign, TWO_EXCHANGES) == [f"A1{EOS}", f"A2{EOS}"]
    assert caplog.text.count("has no special token") == 1


def test_a_blank_line_ends_a_turn_of_rwkv(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + [b"\n\n", b".\n"]
    lines = [f"{token_id} {token!r} {len(token)}\n" for token_id, token in enumerate(tokens, 1)]
    (tmp_path / "vocabulary.txt").write_text("".join(lines))
    chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content + '\n\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: <think{% endif %}"
    )
    tokenizer = world_tokenizer(tmp_path / "vocabulary.txt", chat_template, "\n\n")
    ((_, labels),) = learnt_spans(encode_conversation(tokenizer, [user("Q"), assistant("A.", reasoning="Hm")]))
    assert tokenizer.decode(labels) == ">\nHm\n</think>\nA.\n\n"
    assert turn_end_token_ids(tokenizer) == labels[-1:] == [257]


def test_a_long_conversation_is_tokenised_in_linear_time_and_rendered_twice_a_turn(monkeypatch):
    tokenizer = make_tokenizer(TEMPLATES["eos suffix"])
    encode, render = tokenizer.encode, tokenizer.apply_chat_template
    lengths, renderings = [], []
    monkeypatch.setattr(tokenizer, "encode", lambda text, **kwargs: lengths.append(len(text)) or encode(text, **kwargs))
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: renderings.append(1) or render(*a, **k))
    messages = [user("Why?"), assistant("Because.")] * 60
    (example,) = encode_conversation(tokenizer, messages)
    assert len(renderings) < 2 * 60 + 20
    assert sum(lengths) < 3 * len(tokenizer.decode(example.token_ids))


@pytest.mark.hub
def test_smollm2_learns_the_tokens_that_transformers_renders():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    (example,) = encode_conversation(tokenizer, TWO_EXCHANGES)
    assert example.token_ids == tokenizer.apply_chat_template(TWO_EXCHANGES, return_dict=False)[:-1]
    assert [tokenizer.decode(labels) for _, labels in learnt_spans([example])] == ["A1<|im_end|>", "A2<|im_end|>"]
