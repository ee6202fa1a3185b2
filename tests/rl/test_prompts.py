import csv
import datetime
import itertools
import json

import pytest

from twinpass.rl.data import prompt_blocks
from twinpass.rl.data.prompts import PromptData
from twinpass.rl.sampling.conversations import PromptRenderer
from twinpass.rl.sampling.rollout_settings import RolloutSettings
from twinpass.train.data.encoding import byte_tokenizer
from twinpass.train.settings import Settings

TOKENIZER = byte_tokenizer()
TOKENIZER.chat_template = "{{ mood }}{{ tools | tojson if tools }}" + TOKENIZER.chat_template
TOOL = {"type": "function", "function": {"name": "add"}}


def message(role, content):
    return {"role": role, "content": content}


QUESTION = message("user", "2+2?")
SYSTEM = message("system", "Be brief.")


def open_prompts(data, max_prompt_tokens=200, vocab_size=None, chat_template_kwargs=None, **options):
    length = {} if "epochs" in options else {"steps": 1}
    settings = Settings(model="unused", data=data, out="", **{"held_out": 0, **length, **options})
    render = PromptRenderer(TOKENIZER, RolloutSettings(chat_template_kwargs=chat_template_kwargs))
    return PromptData(settings, TOKENIZER, render, max_prompt_tokens=max_prompt_tokens, vocab_size=vocab_size)


def only_prompt(record, **options):
    (prompt,) = open_prompts([record], **options).prompts()
    return prompt


def numbered(count):
    return [{"prompt": f"question {number}", "number": number} for number in range(count)]


def numbers(prompts):
    return [prompt.columns["number"] for prompt in prompts]


@pytest.mark.parametrize(
    ("record", "column", "content", "answer"),
    [
        ({"prompt": " 2+2= ", "answer": "4"}, {}, " 2+2= ", "4"),
        ({"prompt": [SYSTEM, QUESTION], "Answer": 4}, {}, [SYSTEM, QUESTION], 4),
        ({"prompt": json.dumps([QUESTION])}, {}, [QUESTION], None),
        ({"prompt": "2+2=", "completion": "4", "text": "2+2=4"}, {}, "2+2=", "4"),
        ({"prompt": "2+2=", "completion": "four", "answer": "4"}, {}, "2+2=", "4"),
        ({"text": "2+2="}, {}, "2+2=", None),
        ({"messages": [QUESTION]}, {}, [QUESTION], None),
        ({"messages": [QUESTION, message("assistant", "4")], "system": "Be brief."}, {}, [SYSTEM, QUESTION], "4"),
        (
            {"messages": [QUESTION, message("assistant", "add"), message("tool", "4"), message("assistant", "4.")]},
            {},
            [QUESTION],
            "4.",
        ),
        ({"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]}, {}, [QUESTION], "4"),
        ({"instruction": "Add.", "input": "2+2", "output": "4"}, {}, [message("user", "Add.\n\n2+2")], "4"),
        ({"Q": "2+2?", "A": "4", "answer": "long"}, {"user": "q", "answer": "a"}, [QUESTION], "4"),
        ({"Q": "2+2?", "prompt": "other"}, {"prompt": "Q"}, "2+2?", None),
        ({"prompt": "2+2?", "system": "Be brief."}, {"user": "prompt"}, [SYSTEM, QUESTION], None),
        ({"prompt": [QUESTION], "system": "Be brief."}, {}, [QUESTION], None),
        ({"prompt": [QUESTION], "system": "Be brief."}, {"system": "system"}, [SYSTEM, QUESTION], None),
    ],
)
def test_each_shape_gives_its_prompt_and_its_answer(record, column, content, answer):
    prompt = only_prompt(record, column=column)
    assert prompt.content == content
    assert prompt.columns.get("answer") == answer
    assert prompt.columns.keys() >= record.keys() - {"prompt"}
    if isinstance(content, str):
        assert prompt.token_ids == TOKENIZER.encode(content)
    else:
        assert prompt.token_ids == TOKENIZER.apply_chat_template(content, add_generation_prompt=True)["input_ids"]


def test_a_records_template_arguments_and_tools_reach_the_template():
    def rendered(record, **options):
        return TOKENIZER.decode(only_prompt(record, **options).token_ids)

    assert rendered({"prompt": [QUESTION], "chat_template_kwargs": '{"mood": "Glad"}'}).startswith("Glad")
    assert '"add"' in rendered({"messages": [QUESTION], "tools": [TOOL]})
    assert '"add"' in rendered({"prompt": [QUESTION], "tools": [TOOL]}, column={"tools": "tools"})
    record = {"prompt": [QUESTION], "tools": [TOOL]}
    assert '"add"' not in rendered(record)
    assert "Not shown to the model without --column tools=tools" in open_prompts([record]).summary()


def test_the_runs_system_prompt_begins_each_conversation_that_has_none():
    assert only_prompt({"Q": "2+2?"}, column={"user": "Q"}, system="Be brief.").content == [SYSTEM, QUESTION]
    assert only_prompt({"prompt": [SYSTEM, QUESTION]}, system="Be long.").content == [SYSTEM, QUESTION]
    assert only_prompt({"user": "2+2?", "system": "Be brief."}, system="Be long.").content == [SYSTEM, QUESTION]
    with pytest.raises(ValueError, match="needs a conversation"):
        only_prompt({"prompt": "2+2="}, system="Be brief.")
    with pytest.raises(ValueError, match="system must be a text"):
        only_prompt({"prompt": [QUESTION]}, system=" ")


def test_columns_keep_their_values_and_a_missing_one_is_none():
    values = {"id": "007", "nested": {"a": [1, None, {"b": 1.0}]}, "day": datetime.date(2024, 1, 2), "any": object()}
    first, second = open_prompts([{"prompt": "a", **values}, {"prompt": "b", 5: ""}]).prompts()
    assert first.columns == {**values, "5": None}
    assert second.columns == {**dict.fromkeys(values), "5": ""}


def test_every_format_gives_the_same_prompts(tmp_path):
    from datasets import Dataset

    records = [
        {"prompt": [SYSTEM, QUESTION], "answer": "007", "note": "NA"},
        {"prompt": [message("user", 'Sagt "größer",\nbitte')], "answer": "1.10", "note": None},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        rows = [[json.dumps(record["prompt"]), record["answer"], record["note"]] for record in records]
        csv.writer(file).writerows([list(records[0]), *rows])
    dataset = Dataset.from_list(records)
    dataset.to_parquet(tmp_path / "a.parquet")

    fingerprints = set()
    for source in (records, dataset, dataset.to_iterable_dataset(), *tmp_path.iterdir()):
        data = open_prompts(source)
        assert [{"prompt": prompt.content, **prompt.columns} for prompt in data.prompts()] == records
        fingerprints.add(data.fingerprint)
    assert len(fingerprints) == 1
    assert open_prompts([records[0], {**records[1], "answer": "1.1"}]).fingerprint not in fingerprints


def test_a_column_with_the_name_of_a_rewards_argument_needs_another():
    record = {"prompt": "a", "completions": ["old"]}
    assert only_prompt(record).columns == {}
    assert "Not used without --column NAME=completions" in open_prompts([record]).summary()
    assert only_prompt(record, column={"drafts": "completions"}).columns == {"drafts": ["old"]}
    with pytest.raises(ValueError, match="gets its own 'prompts'"):
        open_prompts([record], column={"prompts": "prompt"})


def test_what_is_dropped_is_counted_and_named(caplog):
    prompts = ["ok", "x" * 31, " ", [SYSTEM, message("user", "")], "x" * 40, "x" * 30]
    data = open_prompts(
        [*({"prompt": prompt, "input": "1"} for prompt in prompts), {}], max_prompt_tokens=30, quiet=True
    )
    assert [len(prompt.token_ids) for prompt in data.prompts()] == [2, 30]
    assert data.longest_prompt == 30
    for line in (
        "Dropped, the prompt has more than 30 tokens: 2 (first at the list, record 2)",
        "Dropped, the prompt is empty: 2 (first at the list, record 3)",
        "The longest prompt has 40 tokens; to keep it, raise seq_len or lower max_tokens by 10.",
        "A prompt that is a string is continued without the chat template.",
    ):
        assert line in data.summary()
        assert line in caplog.text


@pytest.mark.parametrize("empty", [{"messages": []}, {"conversations": None}, {"instruction": ""}, {"user": " "}])
def test_a_solution_does_not_stand_in_for_an_empty_prompt(empty):
    records = [{"messages": [QUESTION]}, {**empty, "text": "SOLUTION"}]
    data = open_prompts(records)
    assert [prompt.content for prompt in data.prompts()] == [[QUESTION]]
    assert "Dropped, the prompt is empty: 1 (first at the list, record 2)" in data.summary()
    assert "--column text=text" in data.summary()
    assert only_prompt(records[1], column={"text": "text"}).content == "SOLUTION"


@pytest.mark.parametrize(
    ("record", "options", "omission"),
    [
        ({"prompt": [SYSTEM, QUESTION], "sys": "Be long."}, {"column": {"system": "sys"}}, "'sys' beside a system"),
        ({"messages": [SYSTEM, QUESTION], "system": "Be long."}, {}, "'system' beside a system"),
        ({"messages": [SYSTEM, QUESTION], "system": "Be brief."}, {}, None),
        ({"messages": [SYSTEM, QUESTION]}, {"system": "Be long."}, "--system beside a record's own"),
        ({"user": "2+2?", "system": "Be brief."}, {"system": "Be long."}, "--system beside a record's own"),
        ({"prompt": "a"}, {"chat_template_kwargs": {"mood": "Glad"}}, "chat template beside plain text"),
        ({"prompt": "a", "chat_template_kwargs": {"mood": "Glad"}}, {}, "chat template beside plain text"),
        ({"prompt": [QUESTION]}, {"chat_template_kwargs": {"humour": "Glad"}}, "the argument 'humour'"),
        ({"prompt": [QUESTION], "chat_template_kwargs": {"humour": "Glad"}}, {}, "the argument 'humour'"),
        ({"prompt": [QUESTION]}, {"chat_template_kwargs": {"mood": "Glad", "continue_final_message": False}}, None),
    ],
)
def test_a_system_prompt_or_an_argument_that_does_nothing_is_counted(record, options, omission):
    lines = [line for line in open_prompts([record], **options).summary().splitlines() if line.startswith("Not ")]
    assert [omission in line for line in lines] == ([True] if omission else [])


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"question": "a"}], {}, "record 1: no 'prompt'.*has question.*--column user=COLUMN"),
        ([{"question": "a"}], {"column": {"user": "q"}}, "no column 'q'; the record has question"),
        ([{"prompt": "a"}], {"column": {"answer": "gold"}}, "no record has the column 'gold'"),
        ([{"prompt": "a"}, {"prompt": 1.5}, "b"], {}, "record 2: .*float.* 2 records are bad.*record 3"),
        ([{"prompt": [{"role": "user"}]}], {}, "record 1: the 'content' of message 0 is missing"),
        ([{"prompt": "[{'role': 'user', 'content': 'a'}]"}], {}, "write it with json.dumps"),
        ([{"prompt": [message("user", [{"type": "image"}])]}], {}, "takes no images"),
        ([{"messages": [message("assistant", "a")]}], {}, "no message has the role 'user'"),
        ([{"prompt": "\ud800"}], {}, "surrogate"),
        ([{"prompt": "x" * (2**24 + 1)}], {}, "characters exceed"),
        ([{"prompt": "z"}], {"vocab_size": 10}, "the model's ids end at 9"),
        ([{"prompt": "abc"}], {"max_prompt_tokens": 2}, "no prompts to use.*raise seq_len"),
    ],
)
def test_bad_data_is_refused_with_its_place(records, options, message):
    with pytest.raises(ValueError, match=message):
        open_prompts(records, **options)


def test_the_order_and_the_held_out_prompts_depend_on_the_seed_alone():
    def split(seed, batch_size):
        data = open_prompts(numbered(20), held_out=0.2, seed=seed)
        batches = [data.next_batch(batch_size) for _ in range(32 // batch_size)]
        return numbers(itertools.chain(*batches)), numbers(data.held_out_prompts())

    order, held_out = split(seed=1, batch_size=32)
    assert sorted(order[:16] + held_out) == sorted(order[16:] + held_out) == list(range(20))
    assert order[:16] != order[16:]
    assert split(seed=1, batch_size=2) == (order, held_out)
    assert split(seed=2, batch_size=32)[1] != held_out


def test_an_epoch_ends_with_a_short_batch():
    data = open_prompts(numbered(10), epochs=2)
    assert [data.count_steps(epochs, 4) for epochs in (2, 0.5, 0.01)] == [6, 2, 1]
    assert [(len(data.next_batch(4)), data.epoch) for _ in range(4)] == [(4, 0.4), (4, 0.8), (2, 1), (4, 1.4)]


def test_evaluation_data_is_read_whole_and_an_overlap_is_noted():
    data = open_prompts(numbered(20), eval_data=[*numbered(2), {"prompt": "new" * 9, "hint": 1}], held_out=0.5)
    assert len(list(data.prompts())) == 20
    assert numbers(data.held_out_prompts(max_prompts=1)) == [0, 1, None]
    assert data.longest_prompt == 27
    assert data.eval_fingerprint != open_prompts(numbered(20), eval_data=numbered(2)).eval_fingerprint
    assert "also trains on 2 of the 3 different prompts" in data.summary()


@pytest.mark.parametrize("stream_length", [None, 8, 10, 10**9])
def test_the_cursor_resumes_anywhere(stream_length, monkeypatch):
    from datasets import IterableDataset

    def stream():
        return ({"prompt": f"question {number}", "number": number} for number in range(stream_length))

    monkeypatch.setattr(prompt_blocks, "BLOCK_PROMPTS", 4)
    source = numbered(10) if stream_length is None else IterableDataset.from_generator(stream)
    data = open_prompts(source)
    cursors = []
    order = []
    for _ in range(25):
        cursors.append(json.dumps(data.cursor))
        order += numbers(data.next_batch(1))
    assert sorted(order[:8]) == list(range(8)) or stream_length is None
    resumed = open_prompts(source)
    for start, cursor in enumerate(cursors):
        resumed.seek(json.loads(cursor))
        assert numbers(resumed.next_batch(25 - start)) == order[start:]

    other = open_prompts(numbered(9))
    other.seek(json.loads(cursors[5]))
    with pytest.raises(ValueError, match="the data has changed"):
        other.next_batch(1)
