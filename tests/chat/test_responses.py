"""A model's turn is read as the message that a chat template would write in that way."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat import assistant, learnt_spans, template, user
from tests.support.checkpoints import edit_json
from tests.support.tool_templates import HERMES_CALLS, SCHEMA, TOOL_TEMPLATES, call, tool_tokenizer
from twinpass import load_model
from twinpass.chat import ChatTemplate, TurnReader, encode_conversation, parse_response, render_prompt
from twinpass.models.tokenizer import load_tokenizer

ARGUMENTS = {"text": '  if a < "b":\n    é \\ 007', "count": 7, "tags": [1, "two", None], "is_exact": False}
ONE_CALL_A_TURN = ("Llama 3", "gpt-oss")
TOKENIZERS = {name: tool_tokenizer(source) for name, source in TOOL_TEMPLATES.items()}
HERMES_CALL = '<tool_call>\n{"name": "look_up", "arguments": {"count": 7}}\n</tool_call>'


def read(family, text, prompt="", tools=(SCHEMA,)):
    return parse_response(TOKENIZERS[family], text, prompt=prompt, tools=tools)


def functions(message):
    return [entry["function"] for entry in message.get("tool_calls", ())]


@pytest.mark.parametrize("family", TOOL_TEMPLATES)
def test_what_training_teaches_is_read_back(family):
    tokenizer = TOKENIZERS[family]
    assert TurnReader(ChatTemplate(tokenizer, tools=[SCHEMA])).format_name == family
    messages = [assistant("Just an answer.")] + [assistant("", tool_calls=[call(**some)]) for some in (ARGUMENTS, {})]
    if family not in ONE_CALL_A_TURN:
        messages.append(assistant("Let me see.", tool_calls=[call(text="007"), call("other.tool", name="x")]))
    for message in messages:
        with_ids = [{**entry, "id": "abcdefghi"} for entry in message.get("tool_calls", ())]
        examples = encode_conversation(tokenizer, [user("Hi"), {**message, "tool_calls": with_ids}], tools=[SCHEMA])
        ((prompt_ids, turn_ids),) = learnt_spans(examples)
        assert "Find things." in tokenizer.decode(prompt_ids)
        read_back = read(family, tokenizer.decode(turn_ids[:-1]), tokenizer.decode(prompt_ids))
        assert (read_back["content"], functions(read_back)) == (message["content"], functions(message))


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("Hermes", '<tool_call>{"arguments": "{\\"count\\": 7}", "name": "look_up"}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "look_up", "arguments": {"count": "7"}}'),
        ("Qwen3.5", "<tool_call><function=look_up><parameter=count>7</parameter></function></tool_call>"),
        ("GLM-4.5", "<tool_call>look_up<arg_key>count</arg_key><arg_value>7</arg_value></tool_call>"),
        ("Llama 3", '<|python_tag|>{"type": "function", "name": "look_up", "parameters": {"count": "7"}}'),
        ("Ministral 3", '[TOOL_CALLS]look_up[CALL_ID]a1b2c3d4e[ARGS]{"count": 7}'),
        ("Granite 3", '<tool_call>[{"arguments": {"count": 7}, "name": "look_up"}]'),
        ("Phi-4-mini", 'functools[{"name": "look_up", "arguments": {"count": 7}}]'),
        ("OLMo 3", "<function_calls>\nlook_up(count='7')\n</function_calls>"),
        ("gpt-oss", '<|channel|>commentary to=functions.look_up<|channel|>commentary<|message|>{"count": 7}'),
        ("gpt-oss", '<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{"count": 7}'),
    ],
)
def test_calls_as_models_write_them(family, text):
    message = read(family, text)
    assert (message["content"], functions(message)) == ("", [{"name": "look_up", "arguments": {"count": 7}}])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("Hermes", 'So: <tool_call>{"name": "look_up", "arguments": {"count": 7}</tool_call> Done.'),
        ("Hermes", HERMES_CALL + '\n<tool_call>{"name": "look_'),
        ("Hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "look_up", "count": 7}</tool_call>'),
        ("Hermes", '<tool_call>{"name": ["look_up"], "arguments": {}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "look_up", "arguments": [7]}</tool_call>'),
        ("Hermes", "<tool_call>" + "[" * 5000),
        ("Hermes", '<tool_call>{"name": "look_up", "arguments": {"text": "\\ud83d"}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "look_up", "arguments": {"count": NaN}}</tool_call>'),
        ("Hermes", "Calls begin with <tool_call>"),
        ("Qwen3.5", "<tool_call><function=look_up><parameter=count>7</function></tool_call>"),
        ("Qwen3.5", "<tool_call><function=look_up>7<parameter=text>a</parameter></function></tool_call>"),
        ("GLM-4.5", "<tool_call>look_up</tool_call><tool_call>look_up<arg_key>count</arg_key></tool_call>"),
        ("Llama 3", '{"name": "Ada", "age": 36}'),
        ("Llama 3", 'A call looks like {"name": "look_up", "parameters": {}}'),
        ("gpt-oss", "<|channel|>commentary??<|message|>Yes."),
        ("Mistral", "[TOOL_CALLS] []"),
        ("Ministral 3", "[TOOL_CALLS]look_up[ARGS]"),
        ("OLMo 3", "<function_calls>look_up(7)</function_calls>"),
        ("OLMo 3", "<function_calls>look_up(count=len('a'))</function_calls>"),
        ("OLMo 3", "<function_calls>look_up(tags={1})</function_calls>"),
        ("gpt-oss", "<|channel|>commentary to=functions.look_up<|message|>count is 7"),
    ],
    ids=lambda value: value[:50],
)
def test_a_malformed_call_comes_back_as_text(family, text):
    assert read(family, text) == assistant(text)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("Llama 3", '{"name": "f", "parameters": ARGUMENTS} ; {"name": "f", "parameters": {}}'),
        ("Mistral", '[TOOL_CALLS][{"name": "f", "arguments": ARGUMENTS}, {"name": "f", "arguments": {}}]'),
        ("Ministral 3", "[TOOL_CALLS]f[ARGS]ARGUMENTS[TOOL_CALLS]f[ARGS]{}"),
        ("Granite 3", '<|tool_call|>[{"name": "f", "arguments": ARGUMENTS}, {"name": "f", "arguments": {}}]'),
    ],
)
@pytest.mark.parametrize("prose", ["\n\nLet me see [1].", '"Soon."'])
def test_text_may_follow_calls_that_have_no_closing_tag(family, text, prose):
    arguments = {"code": 'a[0] = {"b": "\\"}; c', "grid": [[1], {"d": []}]}
    message = read(family, text.replace("ARGUMENTS", json.dumps(arguments, indent=1)) + prose)
    assert message == assistant(prose.strip(), tool_calls=[call("f", **arguments), call("f")])


def test_an_argument_may_quote_the_closing_tag():
    text = HERMES_CALL.replace('"count": 7', '"text": "{a}</tool_call> b"')
    assert functions(read("Hermes", text))[0]["arguments"] == {"text": "{a}</tool_call> b"}


def test_the_id_that_the_model_wrote_is_kept():
    assert read("Mistral", '[TOOL_CALLS][{"name": "f", "id": "a1b2c3d4e"}]')["tool_calls"] == [
        {**call("f"), "id": "a1b2c3d4e"}
    ]


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>\nHm.\n</think>\n\nYes.", assistant("Yes.", reasoning_content="Hm.")),
        ("<think>\n", "Hm.\n</think>\n\nYes.", assistant("Yes.", reasoning_content="Hm.")),
        ("<think", ">Hm.</think>Yes.", assistant("Yes.", reasoning_content="Hm.")),
        ("<think>\n\n</think>\n\n", "Yes.", assistant("Yes.")),
        ("</think>", "Yes.", assistant("Yes.")),
        ("<think>\n", "Cut sho", assistant("", reasoning_content="Cut sho")),
        ("", "Write <think>a</think>.", assistant("Write <think>a</think>.")),
        ("<think>", HERMES_CALL + "</think>No.", assistant("No.", reasoning_content=HERMES_CALL)),
        ("<think>", "Hm.</think><tool_call>{", assistant("<tool_call>{", reasoning_content="Hm.")),
        (
            "<think>",
            f"Hm.</think>A{HERMES_CALL}\nB",
            assistant("A\nB", reasoning_content="Hm.", tool_calls=[call(count=7)]),
        ),
    ],
)
def test_reasoning_comes_apart(prompt, text, expected):
    assert read("Hermes", text, "<|turn|>user\nWhat is <think>?<|end|>\n<|turn|>assistant\n" + prompt) == expected


def test_the_reasoning_of_mistral_and_gpt_oss():
    tokenizer = tool_tokenizer("{# [THINK] [/THINK] #}" + TOOL_TEMPLATES["Ministral 3"])
    assert parse_response(tokenizer, "[THINK]Hm.[/THINK]Yes.", prompt="") == assistant("Yes.", reasoning_content="Hm.")

    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    assert read("gpt-oss", text) == assistant("Yes.", reasoning_content="Hm.", thinking="Hm.")
    tokenizer = tool_tokenizer(template(body="<|channel|>final<|message|>{{ m.content }}"))
    assert parse_response(tokenizer, text, prompt="")["content"] == "Yes."


def test_without_tools_a_call_is_text():
    assert read("Hermes", HERMES_CALL, tools=None) == assistant(HERMES_CALL)


PIECES = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=k>", "</parameter>", "<think>"]
PIECES += ["</think>", "[TOOL_CALLS]", "[ARGS]", "<function_calls>", "f(", ")", '{"name": "f"', "}", "[", "]", "\n"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(TOOL_TEMPLATES)), st.lists(st.sampled_from([*PIECES, "word", "word"]), max_size=9))
def test_no_text_raises_or_is_lost(family, pieces):
    assert json.dumps(read(family, "".join(pieces))).count("word") == pieces.count("word")


OWN_TEMPLATE = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "content": {"close": "<|end|>"},
        "tool_calls": {
            "open_pattern": r"\[(?P<name>\w+) ",
            "close": "]",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def test_a_checkpoint_s_own_template_is_used_if_it_fits_the_chat_template():
    tokenizer = tool_tokenizer(template())
    with pytest.raises(ValueError, match=r"writes a tool call as '\[NAME .*response_template.*chat_template="):
        parse_response(tokenizer, "", prompt="", tools=[SCHEMA])

    tokenizer.response_template = OWN_TEMPLATE
    options = {"prompt": render_prompt(tokenizer, [user("Hi")], tools=[SCHEMA]), "tools": [SCHEMA]}
    assert parse_response(tokenizer, 'A [f {"k": 1}] B', **options) == assistant("A\nB", tool_calls=[call("f", k=1)])
    assert parse_response(tokenizer, "A [f oops] B", **options) == assistant("A [f oops] B")

    tokenizer.chat_template = template(calls=HERMES_CALLS)
    assert parse_response(tokenizer, HERMES_CALL, **options)["tool_calls"] == [call(count=7)]

    tokenizer.response_template = {"fields": []}
    with pytest.raises(ValueError, match=r"cannot use the response_template in tokenizer_config\.json"):
        parse_response(tokenizer, "", **options)


def test_a_checkpoint_keeps_its_response_template(copy, tmp_path):
    folder = copy()
    edit_json(folder / "tokenizer_config.json", response_template=OWN_TEMPLATE)
    model = load_model(folder, device="cpu")
    model.save_pretrained(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved", model.config).response_template == OWN_TEMPLATE
