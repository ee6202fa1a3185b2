"""Packing, shuffling, holding out and resuming."""

import json
import tempfile
from collections import Counter
from itertools import count, pairwise

import datasets
import numpy as np
import pytest

from twinpass.train.data import blocks
from twinpass.train.data.encoding import byte_tokenizer


def as_records(contents):
    return [{"text" if isinstance(content, str) else "messages": content} for content in contents]


def as_stream(contents):
    return datasets.Dataset.from_list(as_records(contents)).to_iterable_dataset()


def decoded(rows):
    return byte_tokenizer().decode(np.concatenate([row.token_ids for row in rows]), skip_special_tokens=True)


def test_an_epoch_predicts_every_token_once_and_from_its_own_document(open_data):
    texts = [chr(65 + index) * (1 + 7 * index % 40) for index in range(26)]
    loader = open_data(as_records(texts), seq_len=16)
    tokenizer = byte_tokenizer()
    expected_pairs = Counter(pair for text in texts for pair in pairwise(tokenizer.encode(text + "<|end|>")))
    pairs = []  # each target with the token that predicts it
    while len(pairs) < expected_pairs.total():
        (row,) = loader.next_batch(1)
        assert 15 <= len(row.token_ids) <= 16
        pairs += [(row.token_ids[index - 1], row.labels[index]) for index in np.flatnonzero(row.positions)]
    assert Counter(pairs[: expected_pairs.total()]) == expected_pairs


def test_conversations_stay_whole_or_lose_their_end(open_data, chat):
    short = chat[1:3]
    long = [chat[1], {"role": "assistant", "content": "x" * 500}]
    (short_example,) = open_data(as_records([short])).examples()
    lengths = set()
    for row in open_data(as_records([short, long, short]), seq_len=100).next_batch(9):
        sequence_starts = np.flatnonzero(row.positions == 0)
        lengths.update(np.diff([*sequence_starts, len(row.token_ids)]))
    assert lengths == {len(short_example.token_ids), 100}
    with pytest.raises(ValueError, match="raise seq_len"):
        open_data(as_records([short]), seq_len=8).next_batch(1)


@pytest.mark.parametrize("block", [200, 1 << 26])
def test_the_stream_continues_from_any_cursor_and_never_holds_the_held_out(monkeypatch, open_data, block):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", block)
    texts = [chr(48 + index) * (1 + 11 * index % 50) for index in range(40)]
    options = {"seq_len": 16, "held_out": 0.3}
    loader = open_data(as_stream(texts), **options)
    rows = []
    cursors = []  # each after the row of the same index
    for _ in range(150):
        rows += loader.next_batch(1)
        cursors.append(json.loads(json.dumps(loader.cursor)))
    assert cursors[-1]["epoch"] >= 2
    assert any(cursor["block"] for cursor in cursors) == (block == 200)

    seen = set(decoded(rows))
    assert loader.held_out_rows(99)
    assert seen == {text[0] for text in texts} - set(decoded(loader.held_out_rows(99)))

    for index in range(0, 140, 9):
        loader.seek(cursors[index])
        resumed = loader.next_batch(9)
        assert all(np.array_equal(row, expected) for row, expected in zip(resumed, rows[index + 1 :], strict=False))

    reseeded = open_data(as_stream(texts), seed=1, **options)
    assert not np.array_equal(reseeded.next_batch(1)[0], rows[0])
    changed = open_data(as_stream([text + "!" for text in texts]), **options)
    changed.seek(cursors[40])
    with pytest.raises(ValueError, match="data has changed"):
        changed.next_batch(1)


@pytest.mark.parametrize(("num_records", "num_held_out"), [(9, 0), (10, 1), (49, 1), (100, 2)])
def test_a_small_share_holds_one_record_out_unless_the_data_is_tiny(open_data, num_records, num_held_out):
    texts = [f"record {number}" for number in range(num_records)]
    rows = open_data(as_records(texts), held_out=0.02).held_out_rows(9)
    assert sum(decoded([row]).count("record") for row in rows) == num_held_out


@pytest.mark.parametrize("share", [0.02, 0.5])
def test_every_count_of_records_is_divided_between_training_and_evaluation(open_data, share):
    for num_records in range(1, 121):
        records = [{"input_ids": [0, number]} for number in range(num_records)]
        data = open_data(records, held_out=share, epochs=1)
        trained, held_out = (
            [row.token_ids[1::2] for row in rows] for rows in (data.next_batch(9), data.held_out_rows(9))
        )
        assert trained
        assert held_out or num_records < 10
        assert sorted(np.concatenate(trained + held_out)) == list(range(num_records))


def test_each_epoch_sees_each_record_once_and_ends_its_batch(open_data):
    lengths = np.random.default_rng(0).integers(2, 16, 60)
    records = [
        {"input_ids": [0] * size + [index], "labels": [-100] * size + [index]} for index, size in enumerate(lengths)
    ]
    data = open_data(records, seq_len=16, epochs=3)
    batches = []
    cursors = []
    orders = set()
    for epochs in (1, 2, 3):
        order = []
        while len(batches) < data.count_steps(epochs, batch_size=7):
            cursors.append(data.cursor)
            batches.append([row.labels[row.labels >= 0].tolist() for row in data.next_batch(7)])
            order += [label for row in batches[-1] for label in row]
        assert sorted(order) == list(range(60))
        orders.add(tuple(order))
    assert len(orders) == 3
    assert min(map(len, batches)) < 7
    assert data.count_steps(1, 7) < data.count_steps(1.5, 7) < data.count_steps(2, 7)
    for cursor, batch in zip(cursors, batches, strict=True):
        data.seek(cursor)
        assert [row.labels[row.labels >= 0].tolist() for row in data.next_batch(7)] == batch


def test_the_shuffle_covers_the_whole_set_and_leaves_no_file(monkeypatch, open_data, tmp_path):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    texts = ["a"] * 500 + ["b"] * 500
    for data in (open_data(as_records(texts)), open_data(as_stream(texts), epochs=1)):
        assert 44 < decoded(data.next_batch(1)).count("b") < 84  # of 128
    assert not list(tmp_path.glob("twinpass*"))


def test_a_stream_without_end_is_usable_with_steps_beside_a_file(monkeypatch, open_data):
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 100)
    endless = datasets.IterableDataset.from_generator(lambda: ({"text": "a"} for _ in count()))
    data = open_data([endless, as_records(["b"])], seq_len=16)
    assert set(decoded(data.next_batch(30))) == {"a", "b"}
    assert "these counts are of the first" in data.summary()
