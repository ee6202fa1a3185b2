"""Reading records from files, and naming the bad ones."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from twinpass.train.data import documents
from twinpass.train.data.documents import read_documents

TEXTS = ["First line", "  你好，世界 🧑‍🚀", "مرحبا\u2028بالعالم", "a\x0cb\x85c", 'say "hi"\\n']  # noqa: RUF001


def contents(data):
    return [document.content for document in read_documents(data, subset=None, split="train")]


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
        (b'["a"]', "must be an object"),
        (b'{"prompt": "a"}', "the record has prompt"),
        (b'{"text": 3}', "no string 'text'"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "' + b"a" * 101 + b'"}', "101 characters exceed"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"messages": [{"role": "user"}]}', "'content' of message 1"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line, message, monkeypatch):
    monkeypatch.setattr(documents, "MAX_CHARACTERS", 100)
    (tmp_path / "data.jsonl").write_bytes(b'{"text": "fine"}\r\n\r\n' + line + b'\r\n{"text": "fine"}')
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 3: .*{message}"):
        contents(tmp_path / "data.jsonl")
