"""The layouts of preference pairs, their tokens, and the account of what is left out."""

import csv
import json

import pytest
from datasets import Dataset

from tests.support.chat import TEMPLATES, TOOLS, assistant, learnt_spans, make_tokenizer, tool_call, user
from twinpass.chat import render_prompt
from twinpass.train import PreviewExample, Settings
from twinpass.train.data.encoding import byte_tokenizer
from twinpass.train.data.preferences import PreferenceData

BYTES = byte_tokenizer()
SYSTEM = {"role": "system", "content": "S"}
QUESTION, GOOD, BAD = user("Q"), assistant("good"), assistant("bad")
TEXTS = {"prompt": "Q:", "chosen": " good", "rejected": " bad"}
CHATS = {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]}
WHOLE = {"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}
STRINGS = {"chosen": "good", "rejected": "bad"}


def open_pairs(data, seq_len=400, tokenizer=BYTES, **options):
    defaults = {"held_out": 0, "steps": None if "epochs" in options else 1}
    settings = Settings("", data, "", objective="dpo", **defaults | options)
    return PreferenceData(settings, tokenizer, seq_len, run_format=2, vocab_size=None)


def shown(pair, tokenizer=BYTES):
    """Return the text of each of a pair's sequences, with the scored tokens in ⟦ and ⟧."""
    return [str(PreviewExample(ids.tolist(), labels.tolist(), tokenizer)) for ids, labels, _ in pair.sequences]


def marked(data, **options):
    return [text for pair in open_pairs(data, **options).examples() for text in shown(pair)]


def chat_sides(*context):
    prompt = "".join(f"<|turn|>{message['role']}\n{message['content']}<|end|>" for message in context)
    return [f"{prompt}<|turn|>assistant\n⟦{answer}<|end|>⟧" for answer in ("good", "bad")]


def sharegpt(speaker, value):
    return {"from": speaker, "value": value}


EARLIER = [user("Hi"), assistant("Ho"), QUESTION]
LAYOUTS = {
    "explicit": (CHATS, [QUESTION]),
    "implicit": (WHOLE, [QUESTION]),
    "UltraFeedback": (WHOLE | {"prompt": "Q", "messages": WHOLE["chosen"]}, [QUESTION]),
    "the prompt repeated as messages": (WHOLE | {"prompt": [QUESTION]}, [QUESTION]),
    "the prompt's end repeated": (WHOLE | {"prompt": [SYSTEM, QUESTION]}, [SYSTEM, QUESTION]),
    "HH-RLHF as chats": ({"prompt": "Hi", "chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]}, EARLIER),
    "several turns": (CHATS | {"prompt": EARLIER}, EARLIER),
    "answers as strings": (STRINGS | {"prompt": [QUESTION]}, [QUESTION]),
    "the prompt as a string": (CHATS | {"prompt": "Q", "system": "S"}, [SYSTEM, QUESTION]),
    "one whole side": ({"chosen": WHOLE["chosen"], "rejected": "bad"}, [QUESTION]),
    "Orca": (STRINGS | {"system": "S", "question": "Q"}, [SYSTEM, QUESTION]),
    "Alpaca": (STRINGS | {"instruction": "Q", "input": "", "history": [["Hi", "Ho"]]}, EARLIER),
    "single messages": ({"messages": EARLIER, "chosen": GOOD, "rejected": BAD}, EARLIER),
    "OpenAI": ({"input": {"messages": EARLIER}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, EARLIER),
    "ShareGPT": (
        {
            "conversations": [sharegpt("human", "Q")],
            "chosen": sharegpt("gpt", "good"),
            "rejected": sharegpt("gpt", "bad"),
        },
        [QUESTION],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_conversations_from_each_format(name, tmp_path):
    record, context = LAYOUTS[name]
    (tmp_path / "a.jsonl").write_text(json.dumps(record), "utf-8")
    Dataset.from_list([record]).to_parquet(tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    sources = [[record], *tmp_path.iterdir()]
    assert marked(sources) == chat_sides(*context) * 4


def test_strings_continue_their_prompt_or_begin_with_it():
    assert marked([TEXTS]) == ["Q:⟦ good<|end|>⟧", "Q:⟦ bad<|end|>⟧"]
    assert "--column user=prompt" in open_pairs([TEXTS]).summary()
    assert marked([STRINGS | {"prompt": "Q"}], column={"user": "prompt"}) == chat_sides(QUESTION)
    start = "\n\nHuman: Q\n\nAssistant:"
    whole = {"chosen": f"{start} good", "rejected": f"{start} bad<|end|>"}
    assert marked([whole]) == [f"{start}⟦ good<|end|>⟧", f"{start}⟦ bad<|end|>⟧"]
    assert marked([STRINGS]) == ["⟦good<|end|>⟧", "⟦bad<|end|>⟧"]


def test_columns_are_named_and_an_answer_in_json_is_a_text():
    record = {"Ask": "Q", "A": '{"role": "admin"}', "B": '[{"value": 3}]', "prompt": "unused"}
    column = {"user": "ask", "chosen": "A", "rejected": "B"}
    chosen, rejected = marked([record], column=column)
    assert chosen.endswith('user\nQ<|end|><|turn|>assistant\n⟦{"role": "admin"}<|end|>⟧')
    assert rejected.endswith('⟦[{"value": 3}]<|end|>⟧')
    assert "Not used, the column 'prompt': 1" in open_pairs([record], column=column).summary()


def test_a_tool_s_result_is_not_scored_and_the_template_s_closing_is():
    tokenizer = make_tokenizer(TEMPLATES["plain"])
    turns = [assistant("", tool_calls=[tool_call({"k": 1})]), {"role": "tool", "content": "R"}, GOOD]
    (pair,) = open_pairs([CHATS | {"chosen": turns, "tools": TOOLS}], tokenizer=tokenizer).examples()
    chosen, rejected = shown(pair, tokenizer)
    assert "look_up" in rejected.partition("⟦")[0]
    assert chosen.endswith('⟦[look_up {"k": 1}]<|end|>⟧\n<|turn|>tool\nR<|end|>\n<|turn|>assistant\n⟦good<|end|>\n⟧')
    assert rejected.endswith("assistant\n⟦bad<|end|>\n⟧")


@pytest.mark.parametrize("name", ["drops earlier reasoning", "opens think", "opens think, drops all reasoning"])
def test_each_turn_with_reasoning_is_scored_after_the_prompt_that_the_engine_would_give(name):
    tokenizer = make_tokenizer(TEMPLATES[name])
    turns = [assistant("one", reasoning_content="first"), user("More"), assistant("two", reasoning_content="second")]
    record = CHATS | {"chosen": turns, "rejected": [assistant("<think>\nthird\n</think>\n\nbad")]}
    (pair,) = open_pairs([record], tokenizer=tokenizer).examples()
    assert (len(pair.chosen), len(pair.rejected)) == (2, 1)
    spans = learnt_spans(PreviewExample(ids.tolist(), labels.tolist(), None) for ids, labels, _ in pair.sequences)
    histories = [[QUESTION], [QUESTION, *turns[:2]], [QUESTION]]
    for (prompt_ids, answer_ids), history, thought in zip(spans, histories, ("first", "second", "third"), strict=True):
        assert prompt_ids == tokenizer.encode(render_prompt(tokenizer, history), add_special_tokens=False)
        assert f"{thought}\n</think>" in tokenizer.decode(answer_ids)


@pytest.mark.parametrize(
    ("record", "line"),
    [
        (TEXTS | {"rejected": " good"}, "Dropped, 'chosen' and 'rejected' are the same"),
        (TEXTS | {"rejected": " good<|end|>"}, "Dropped, 'chosen' and 'rejected' are the same"),
        (CHATS | {"rejected": "good"}, "Dropped, 'chosen' and 'rejected' are the same"),
        (TEXTS | {"rejected": " "}, "Dropped, 'rejected' is empty"),
        (CHATS | {"chosen": []}, "Dropped, 'chosen' is empty"),
        (TEXTS | {"prompt": None}, "Dropped, the prompt is empty"),
        (CHATS | {"prompt": []}, "Dropped, the prompt is empty"),
        (WHOLE | {"chosen": [QUESTION]}, "Dropped, 'chosen' has no answer after the shared messages"),
        (CHATS | {"chosen": [assistant("good", weight=0)]}, "Dropped, a side has no token to learn"),
        (TEXTS | {"prompt": "Q" * 40}, "Dropped, an answer lies beyond seq_len=40"),
        (TEXTS | {"chosen": "a" * 40, "rejected": "a" * 41}, "Dropped, the sides differ only beyond seq_len=40"),
        (TEXTS | {"chosen": "a" * 40}, "Cut, an answer ends beyond seq_len=40"),
        (CHATS | {"prompt": [user("")]}, "Kept, an empty message from the user"),
        (CHATS | {"rejected": [assistant("")]}, "Kept, an empty message from the assistant"),
        (WHOLE | {"rejected": [user("R"), BAD]}, "Kept, the two sides answer different prompts"),
        (TEXTS | {"chosen": "Q: a", "rejected": "Q: b"}, "Kept, both sides begin by repeating the prompt"),
        (STRINGS, "Kept, two texts with no prompt, which begin differently"),
        (WHOLE | {"prompt": "Something else"}, "Not used, the column 'prompt'"),
        (TEXTS | {"score": 3.5}, "Not used, the column 'score'"),
        ({}, "Skipped, blank"),
    ],
)
def test_all_that_is_doubtful_is_counted_once_with_its_place(record, line):
    data = open_pairs([TEXTS, record], seq_len=40)
    counts = [text for text in data.summary().splitlines() if "(first at" in text]
    assert counts == [f"{line}: 1 (first at the list, record 2)"]
    pairs = list(data.examples())
    assert len(pairs) == (1 if line.startswith(("Dropped", "Skipped")) else 2)
    assert max(len(example.token_ids) for pair in pairs for example in pair.sequences) <= 40


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": WHOLE["chosen"]}, "no 'chosen' and 'rejected'.*leave out --objective dpo"),
        ({"prompt": "Q", "chosen": "a", "worse": "b"}, "no 'rejected'.*has prompt, chosen, worse.*--column rejected="),
        (STRINGS | {"Query": "Q"}, "no 'prompt'.*has Query.*--column user="),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no 'prompt'"),
        (CHATS | {"rejected": [{"content": "bad"}]}, "in 'rejected', message 0 must be"),
        (CHATS | {"chosen": ["good"]}, "in 'chosen', message 0 must be"),
        (TEXTS | {"chosen": str([GOOD])}, "'chosen' must be .* write it with json.dumps"),
        (TEXTS | {"chosen": True}, "'chosen' must be a string, not the bool"),
        (CHATS | {"tools": TOOLS}, "the chat template drops the 'tools'"),
    ],
)
def test_a_wrong_record_is_named(record, message):
    with pytest.raises(ValueError, match=f"the list, record 2: .*{message}"):
        open_pairs([TEXTS, record])


def test_a_prompt_that_ends_with_an_answer_is_counted():
    summary = open_pairs([STRINGS | {"messages": WHOLE["chosen"]}]).summary()
    assert "Kept, the prompt already ends with an answer: 1" in summary


def test_pairs_under_the_other_objective_are_refused_with_the_flag_to_pass(open_data):
    with pytest.raises(ValueError, match=r"record 1: .*pass --objective dpo"):
        open_data([TEXTS])
    with pytest.raises(ValueError, match="pass --objective dpo"):
        open_data([LAYOUTS["OpenAI"][0]])
    with pytest.raises(ValueError, match="pass --objective dpo"):
        open_data([TEXTS], column={"chosen": "chosen"})
    assert "Not used, the column 'rejected'" in open_data([TEXTS], column={"completion": "chosen"}).summary()
    assert "pass --objective dpo" in open_data([LAYOUTS["UltraFeedback"][0]]).summary()


def test_an_epoch_has_each_pair_once_and_resumes_anywhere():
    records = [{"prompt": f"{number}:", "chosen": f"a{number}", "rejected": f"b{number}"} for number in range(12)]
    data = open_pairs(records, epochs=2, held_out=0.2)
    assert data.count_steps(2, batch_size=4) == 6
    cursors, batches = [], []
    for _ in range(6):
        cursors.append(data.cursor)
        batches.append([shown(pair) for pair in data.next_batch(4)])
    assert list(map(len, batches)) == [4, 4, 2] * 2
    held_out = [shown(pair) for pair in data.held_out_rows(8)]
    expected = sorted(shown(pair) for pair in open_pairs(records).examples())
    for epoch in (batches[:3], batches[3:]):
        assert sorted([*held_out, *(pair for batch in epoch for pair in batch)]) == expected
    assert batches[:3] != batches[3:]
    for cursor, batch in zip(cursors, batches, strict=True):
        data.seek(cursor)
        assert [shown(pair) for pair in data.next_batch(4)] == batch
    assert len(open_pairs([TEXTS]).next_batch(3)) == 3  # with steps, every batch is full
