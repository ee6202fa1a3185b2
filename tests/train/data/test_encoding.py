"""The tokens and labels of each shape of record, and the account of what is cut or dropped."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from twinpass.train.data.encoding import byte_tokenizer

HI = {"role": "user", "content": "Hi"}
AHOY = {"role": "assistant", "content": "Ahoy"}
ASKED = "<|turn|>user\nHi<|end|><|turn|>assistant\n"
EXCHANGE = ASKED + "⟦Ahoy<|end|>⟧"
SYSTEM = "<|turn|>system\nArr<|end|>"
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ahoy"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "Hi"}, "⟦Hi<|end|>⟧"),
        ({"Text": "Hi<|end|>"}, "⟦Hi<|end|>⟧"),
        ({"messages": [HI, AHOY]}, EXCHANGE),
        ({"messages": json.dumps([HI, AHOY])}, EXCHANGE),
        ({"messages": [HI, AHOY | {"role": "Assistant"}]}, EXCHANGE),
        ({"messages": [HI, AHOY | {"weight": 0}, HI, AHOY]}, ASKED + "Ahoy<|end|>" + EXCHANGE),
        ({"conversations": SHAREGPT, "system": "Arr"}, SYSTEM + EXCHANGE),
        ({"conversations": [HI, AHOY | {"tool_calls": ""}]}, EXCHANGE),
        ({"conversations": [SHAREGPT[0], SHAREGPT[1] | {"loss": False}, *SHAREGPT]}, ASKED + "Ahoy<|end|>" + EXCHANGE),
        ({"messages": [{"from": "system", "value": "Arr"}, *SHAREGPT]}, SYSTEM + EXCHANGE),
        ({"instruction": "Hi", "input": "", "output": "Ahoy"}, EXCHANGE),
        ({"instruction": "Hi", "input": "you", "output": "Ahoy"}, EXCHANGE.replace("Hi", "Hi\n\nyou")),
        ({"instruction": "Hi", "output": "Ahoy", "history": [["Hi", "Ahoy"]]}, EXCHANGE * 2),
        ({"user": "Hi", "assistant": "Ahoy", "system": "Arr"}, SYSTEM + EXCHANGE),
        ({"prompt": "2+2=", "completion": 4}, "2+2=⟦4<|end|>⟧"),
        ({"prompt": [HI, AHOY, HI], "completion": [AHOY]}, ASKED + "Ahoy<|end|>" + EXCHANGE),
        ({"prompt": json.dumps([HI]), "completion": "Ahoy"}, EXCHANGE),
        ({"input_ids": [32, 33, 34]}, "⟦ABC⟧"),
        ({"input_ids": "[32, 33, 34]", "labels": "[-100, 33, -100]"}, "A⟦B⟧C"),
        ({"input_ids": [32, 33, 34, 0], "completion_mask": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0]}, "AB⟦C⟧"),
    ],
)
def test_each_shape(marked, open_data, record, expected):
    assert marked([record]) == [expected]
    assert "Not used" not in open_data([record]).summary()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 2], "labels": [1]}, "2 'input_ids' and 1 'labels'"),
        ({"input_ids": [1, 258]}, "'input_ids' has 258"),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, "'labels' has -1"),
        ({"input_ids": [[1, 2]]}, "list of integers"),
        ({"messages": [HI, AHOY], "tools": "search"}, "not JSON"),
        ({"messages": [HI, AHOY], "tools": [{"name": "search"}]}, "tools"),
        ({"messages": [HI, {"role": "bot", "content": "Ahoy"}]}, "bot"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "has prompt, chosen, rejected"),
    ],
)
def test_a_wrong_record_is_refused(open_data, record, message):
    with pytest.raises(ValueError, match=f"the list, record 2: .*{message}"):
        open_data([{"text": "fine"}, record])


def test_tools_and_arguments_reach_the_template_once_encoded(marked):
    tokenizer = byte_tokenizer()
    calls = "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    tokenizer.chat_template = "{{ mood }}{{ tools | tojson }}" + tokenizer.chat_template.replace(
        "{{ m.content }}", calls
    )
    function = {"name": "add", "parameters": {"properties": {"a": {"default": None}}}}
    tools = [{"type": "function", "function": function}]
    call = {"name": "add", "arguments": {"a": None}}
    as_string = {"type": "function", "function": {"name": "add", "arguments": '{"a": null}'}}
    records = [
        {"messages": [HI, {"role": "assistant", "tool_calls": [as_string]}], "tools": tools},
        {"messages": [HI, {"role": "assistant", "tool_calls": [as_string]}], "tools": [json.dumps(tools[0])]},
        {"conversations": [SHAREGPT[0], {"from": "function_call", "value": json.dumps(call)}], "tools": [function]},
    ]
    records = [record | {"chat_template_kwargs": {"mood": "glad"}} for record in records]
    assert marked(records, tokenizer=tokenizer) == [f"glad{json.dumps(tools)}{ASKED}⟦{json.dumps(call)}<|end|>⟧"] * 3


def test_a_named_column_chooses_the_shape_and_the_rest_is_counted(marked, open_data):
    records = [{"text": "Whole", "instruction": "Hi", "reply": "Ahoy"}, {"messages": [HI, AHOY | {"score": 3}, HI]}]
    assert marked(records[:1]) == ["⟦Whole<|end|>⟧"]
    assert marked(records, column={"output": "reply"}) == [EXCHANGE, EXCHANGE]
    summary = open_data(records, column={"output": "reply"}).summary()
    assert "Not used, the column 'text': 1 (first at the list, record 1)" in summary
    assert "field 'score': 1 (first at the list, record 2)" in summary
    assert "messages after the last answer: 1" in summary
    with pytest.raises(ValueError, match="no record has the column 'Prompt'"):
        open_data(records, column={"system": "Prompt"})
    with pytest.raises(ValueError, match="write FIELD=COLUMN"):
        open_data(records, column={"reply": "output"})


def test_a_role_that_is_not_standard_is_counted(marked, open_data):
    records = [{"messages": [HI, AHOY]}, {"messages": [HI, AHOY | {"role": "asistant"}, HI, AHOY]}]
    assert marked(records)[1] == ASKED.replace("assistant", "asistant") + "Ahoy<|end|>" + EXCHANGE
    summary = open_data(records).summary()
    assert "Not learnt, messages with the unknown role 'asistant': 1 (first at the list, record 2)" in summary
    speakers = [{"messages": [HI | {"role": f"speaker {number}"}, AHOY]} for number in range(60)]
    assert "further unknown roles: 10" in open_data(speakers).summary()


@pytest.mark.parametrize(
    ("messages", "role"),
    [([HI | {"content": " "}, AHOY], "user"), ([HI, AHOY | {"content": None}], "assistant")],
)
def test_an_empty_message_is_counted(open_data, messages, role):
    summary = open_data([{"messages": [HI, AHOY]}, {"messages": messages}]).summary()
    assert f"Kept, an empty message from the {role}: 1 (first at the list, record 2)" in summary


def test_answers_beyond_a_row_are_counted(open_data, caplog):
    too_late = {"messages": [HI | {"content": "x" * 100}, AHOY]}
    too_long = {"messages": [HI, AHOY | {"content": "y" * 19}]}
    summary = open_data([{"messages": [HI, AHOY]}, *[too_late] * 9, too_long], seq_len=30).summary()
    assert "Dropped, the answer lies beyond seq_len=30: 9 (first at the list, record 2)" in summary
    assert "Cut, an answer ends beyond seq_len=30: 1 (first at the list, record 11)" in summary
    assert "2 examples with 55 tokens, of which 15 are learnt" in summary
    assert "loses 55 tokens of answers; seq_len=123 keeps all" in summary
    assert "seq_len=30: 9" in caplog.text


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>", "$A"])
def test_no_second_bos_or_end_token_and_no_token_spans_a_prompts_end(open_data, template):
    backend = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "a": 2, "b": 3, "ab": 4}, merges=[("a", "b")]))
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    records = [{"text": "<s>ab"}, {"text": "<s>ab</s>"}, {"prompt": "<s>a", "completion": "b"}]
    examples = list(open_data(records, tokenizer=tokenizer).examples())
    assert [example.token_ids.tolist() for example in examples] == [[0, 4, 1], [0, 4, 1], [0, 2, 3, 1]]
    assert examples[2].labels.tolist() == [-100, -100, 3, 1]
