"""Which files a folder, a pattern or a dataset's name stands for."""

from pathlib import Path

import datasets
import pytest

CARD = """---
configs:
- config_name: first
  data_files: first/*.csv
- config_name: second
  data_files:
  - {split: train, path: second/a.csv}
  - {split: extra, path: second/b.csv}
---
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8-sig")


@pytest.fixture
def texts(marked):
    return lambda data, **options: [text[1:].removesuffix("<|end|>⟧") for text in marked(data, **options)]


def test_every_file_of_a_folder_is_read_or_named(tmp_path, texts, open_data):
    folder = tmp_path / "my [data]"
    write(folder, {"train.txt": "one", "more.txt": "two", "sub/x.csv": "text\n007", "test.txt": "kept back"})
    write(
        folder,
        {"README.md": "About", "photo.png": "", "empty.csv": "", "run/log.jsonl": "{}", "mine.txt": "for evaluation"},
    )
    options = {"out": folder / "run", "eval_data": folder / "mine.txt"}
    assert texts(folder, **options) == ["two", "007", "one"]
    summary = open_data(folder, **options).summary()
    assert all(file.name in summary for file in folder.rglob("*.*"))
    assert texts(folder, split="test") == ["kept back"]
    with pytest.raises(ValueError, match="no split 'dev'; name one of train, test"):
        texts(folder, split="dev")


def test_several_sources_and_patterns(tmp_path, texts):
    write(tmp_path, {"a.txt": "one", "b.txt": "two", "deep/test.jsonl": '{"text": "three"}'})
    dataset = datasets.Dataset.from_list([{"text": "four"}])
    sources = [tmp_path / "*.txt", f"{tmp_path}/**/*.jsonl", dataset, [{"text": "five"}]]
    assert texts(sources) == ["one", "two", "three", "four", "five"]
    for missing in ("*.csv", "c.txt", "folder"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            texts([tmp_path / "a.txt", tmp_path / missing])


def test_a_dataset_with_subsets_and_splits(tmp_path, texts, open_data, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    write(Path("me/set"), {"first/a.csv": "text\n007", "second/a.csv": "text\n1.10", "second/b.csv": "text\nNA"})
    Path("me/set/README.md").write_text(CARD)
    assert texts("me/set", subset="first") == ["007"]
    assert texts("me/set", subset="second", split="extra") == ["NA"]
    data = open_data("me/set", subset="second", eval_split="extra")
    assert [len(row.token_ids) for row in (*data.examples(), *data.held_out_rows(1))] == [5, 3]
    assert "first/a.csv" in data.summary()
    with pytest.raises(FileNotFoundError, match=r"first.*second"):
        texts("me/set")


def test_evaluation_data_is_read_whole_and_nothing_is_held_out(open_data):
    records = [{"text": f"record {number:02}"} for number in range(50)]
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(records), test=datasets.Dataset.from_list([{"text": "x" * 9}] * 20)
    )
    data = open_data(splits, eval_data=splits, held_out=0.5, seq_len=10)
    assert len(list(data.examples())) == 50
    assert sum(row.num_targets for row in data.held_out_rows(max_rows=2)) == 20 * 9
