"""Reading records from every format, and naming the bad ones."""

import csv
import json
import lzma
import zipfile

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from twinpass.train.data import shapes
from twinpass.train.data.encoding import byte_tokenizer
from twinpass.train.data.report import DataReport
from twinpass.train.data.sources import SourceOptions, open_sources

TEXTS = ["First line", "  你好，世界 🧑‍🚀", "مرحبا\u2028بالعالم", "a\x0cb\x85c", 'say "hi"\\n']  # noqa: RUF001


def contents(data):
    """Return the text or the messages of each record."""
    reader = shapes.DocumentReader({}, DataReport())
    (source,) = open_sources(data, SourceOptions(), DataReport())
    return [document.content[0] for document in map(reader.read, source.read()) if document]


@pytest.mark.parametrize("suffix", [".txt", ".JSONL"])
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\n \n\n"), ("utf-8", "\r")]
)
def test_files_as_people_save_them(tmp_path, suffix, encoding, end):
    if suffix == ".txt":
        lines = TEXTS
    else:  # with a column whose type varies, which a reader of tables would refuse
        lines = [json.dumps({"id": index or "x", "text": text}, ensure_ascii=False) for index, text in enumerate(TEXTS)]
    file = tmp_path / f"my [data] *{suffix}"
    file.write_bytes(end.join(lines).encode(encoding))
    assert contents(file) == TEXTS


def test_parquet_and_a_dataset_that_is_streamed_by_name(tmp_path, chat):
    named = [*chat[:-1], chat[-1] | {"name": "me"}]
    pq.write_table(pa.table({"text": ["a", None, " "], "messages": [None, named, None]}), tmp_path / "train.parquet")
    assert contents(tmp_path / "train.parquet") == contents(tmp_path) == ["a", named]
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "train.parquet").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cut\.parquet is not a whole"):
        contents(tmp_path / "cut.parquet")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"text": "a", "text": "b"}', "'text' comes twice"),
        (b'{"prompt": "a", "completion": 1.10}', "must be a string, not the float"),
        (b'{"conversations": [{"from": "narrator", "value": "a"}]}', "from 'narrator'"),
        (b'["a"]', "must be an object"),
        (b'{"prompt": "a"}', "the record has prompt"),
        (b'{"text": 3}', "no string 'text'"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "' + b"a" * 101 + b'"}', "101 characters exceed"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"messages": [{"role": "user"}]}', "'content' of message 0 is missing or null"),
        (b'{"conversations": [{"from": "human", "text": "a"}]}', "'value' of message 0 is missing or null"),
        (b"```json", "not JSON .Expecting value, at '```json'"),
        (b'{"text": "a",}', "not JSON .a comma before '}'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line, message, monkeypatch):
    monkeypatch.setattr(shapes, "MAX_CHARACTERS", 100)
    (tmp_path / "data.jsonl").write_bytes(b'{"text": "fine"}\r\n\r\n' + line + b'\r\n{"text": "fine"}')
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 3: .*{message}"):
        contents(tmp_path / "data.jsonl")


# Values that a reader of tables would take for numbers, dates or nothing, and cells that need quotes.
AWKWARD = ["007", "NA", "1.10", "2024-01-02", "null", "True", ' a, "b"\r\nc\td ', "好"]


def write_table(records, file):
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        columns = dict.fromkeys(column for record in records for column in record)
        writer = csv.DictWriter(stream, columns, dialect="excel-tab" if file.suffix == ".tsv" else "excel")
        writer.writeheader()
        for record in records:
            writer.writerow({key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in record.items()})


def every_form(records, folder):
    """Yield the records in each form that data can have."""
    table = pa.Table.from_struct_array(pa.array(records))  # with the keys of all records in each
    write_table(records, folder / "a.csv")
    write_table(records, folder / "a.tsv")
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "a.json").write_text(json.dumps(records, indent=2), "utf-8-sig")
    pq.write_table(table, folder / "a.parquet")
    with pa.ipc.new_file(str(folder / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    for name in ("a.csv.gz", "a.json.bz2", "a.jsonl.zst", "a.tsv.lz4", "a.parquet.gz"):
        with pa.output_stream(folder / name) as stream:
            stream.write((folder / name).with_suffix("").read_bytes())
    (folder / "a.jsonl.xz").write_bytes(lzma.compress((folder / "a.jsonl").read_bytes()))
    with zipfile.ZipFile(folder / "a.csv.zip", "w") as archive:
        archive.write(folder / "a.csv", "a.csv")
    yield from sorted(folder.iterdir())
    dataset = datasets.Dataset(table)
    dataset.save_to_disk(folder / "saved")
    yield from (folder / "saved", *(folder / "saved").glob("*.arrow"))
    yield from (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset())
    yield datasets.DatasetDict(train=dataset)


def tool_record(name, argument, value):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
    return {
        "messages": [{"role": "user", "content": "2024-01-02"}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def test_the_same_records_give_the_same_tokens_from_every_format(tmp_path, open_data, marked):
    tokenizer = byte_tokenizer()
    calls = "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    tokenizer.chat_template = "{{ tools | tojson }}" + tokenizer.chat_template.replace("{{ m.content }}", calls)
    records = [{"prompt": value, "completion": value} for value in AWKWARD]
    records += [tool_record("weather", "city", "007"), tool_record("clock", "zone", "2024-01-02")]
    options = {"tokenizer": tokenizer, "seq_len": 400}
    expected = marked(records, **options)
    assert expected[:7] == [f"{value}⟦{value}<|end|>⟧".replace("\r", "\\r") for value in AWKWARD[:7]]
    assert expected[-2].startswith(json.dumps(records[-2]["tools"]))
    assert "an empty message" not in open_data(records, **options).summary()  # a tool call needs no content
    assert expected[-2].endswith('⟦{"name": "weather", "arguments": {"city": "007"}}<|end|>⟧')
    fingerprint = open_data(records, **options).fingerprint
    for data in every_form(records, tmp_path):
        assert marked(data, **options) == expected, data
        assert open_data(data, **options).fingerprint == fingerprint, data


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'text,id\n"a\nb",1\nc,d,2\n', "line 4: 3 cells, and the header has 2"),
        ("a.csv", b'text\nfine\n"open\nb\n', "line 3: a quoted cell is not closed"),
        ("a.csv", b"text;id\na;1\n", "line 1: .*--delimiter ';'"),
        ("a.csv", b"text,text\na,b\n", "line 1: 2 columns are called 'text'"),
        ("a.csv", b"text,id\na,1\ntext,id\n", "line 3: the header comes again"),
        ("a.csv", b"Question,Answer\na,b\n", "line 2: .*has Question, Answer; .*--column user="),
        ("a.csv", b"Report,\ntext,id\na,1\n", "line 2: .*has Report, column 2; .*remove any title"),
        ("a.json", b'[\n{"text": "a"},\n]', "line 3: not JSON .a comma before ']'"),
        ("a.csv", b"text\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("a.csv", b"prompt,completion\n\"[{'role': 'user'}]\",b\n", "line 2: .*json.dumps"),
        ("a.txt", "plain".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.json", b'\n[\n{"text": "a"},\n\n{"body": "b"}]', "line 5, record 2: .*has body"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: not JSON"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "line 2: not JSON .Extra data"),
        ("a.json", b'[{"text": "a"},', "line 1: not JSON"),
        ("a.jsonl.xz", lzma.compress(b'{"text": "a"}\n')[:-9], "cannot be read to its end"),
        ("a.arrow", b"no table", "not a whole Arrow file"),
        ("a.xlsx", b"PK", "save a spreadsheet as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=rf"{name}.*{message}"):
        contents(tmp_path / name)


def test_a_cell_may_be_longer_than_the_csv_module_allows_by_default(tmp_path):
    write_table([{"text": "x" * 140_000}], tmp_path / "a.csv")
    assert contents(tmp_path / "a.csv") == ["x" * 140_000]


def test_a_blank_after_a_comma_is_part_of_the_cell_unless_the_header_has_one_too(tmp_path, marked):
    (tmp_path / "a.csv").write_text("prompt,completion\nIt is, Paris\n")
    (tmp_path / "b.csv").write_text('prompt, completion\n2+2=, "4, of course"\n')
    assert marked(tmp_path) == ["It is⟦ Paris<|end|>⟧", "2+2=⟦4, of course<|end|>⟧"]


def test_a_spreadsheet_with_its_own_names_and_semicolons(tmp_path, open_data, marked):
    table = pd.DataFrame(
        {"Question ": ["Hi; you?", "", "Unanswered"], "Answer": ["Ahoy", "", ""], "Note": ["x", "", ""]}
    )
    table.to_csv(tmp_path / "a.csv", sep=";", index=False, encoding="utf-8-sig")
    options = {"column": {"user": "question", "assistant": "Answer"}, "delimiter": ";"}
    assert marked(tmp_path / "a.csv", **options) == ["<|turn|>user\nHi; you?<|end|><|turn|>assistant\n⟦Ahoy<|end|>⟧"]
    summary = open_data(tmp_path / "a.csv", **options).summary()
    for line, omission in enumerate(["Not used, the column 'Note'", "Skipped, blank", "Dropped, 'Answer' is empty"], 2):
        assert f"{omission}: 1 (first at {tmp_path / 'a.csv'}, line {line})" in summary
