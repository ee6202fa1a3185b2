"""Packing, shuffling, holding out and resuming."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from twinpass.train.data import loader as loader_module
from twinpass.train.data.documents import Document
from twinpass.train.data.encoding import byte_tokenizer, encode
from twinpass.train.data.loader import PackedDataLoader


def as_documents(contents):
    return (Document("", content, len(content)) for content in contents)


def make_loader(contents, seq_len=16, held_out_share=0, seed=0):
    return PackedDataLoader(
        lambda: as_documents(contents), byte_tokenizer(), seq_len=seq_len, held_out_share=held_out_share, seed=seed
    )


def test_an_epoch_predicts_every_token_once_and_from_its_own_document():
    texts = [chr(65 + index) * (1 + 7 * index % 40) for index in range(26)]
    loader = make_loader(texts)
    examples = encode(list(as_documents(texts)), byte_tokenizer())
    expected_pairs = Counter(pair for example in examples for pair in pairwise(example.token_ids))
    pairs = []  # each target with the token that predicts it
    while len(pairs) < expected_pairs.total():
        (row,) = loader.next_batch(1)
        assert 15 <= len(row.token_ids) <= 16
        pairs += [(row.token_ids[index - 1], row.labels[index]) for index in np.flatnonzero(row.positions)]
    assert Counter(pairs[: expected_pairs.total()]) == expected_pairs


def test_conversations_stay_whole_or_lose_their_end(chat):
    short = chat[1:3]
    long = [chat[1], {"role": "assistant", "content": "x" * 500}]
    (short_example,) = encode([Document("", short, 0)], byte_tokenizer())
    lengths = set()
    for row in make_loader([short, long, short], seq_len=100).next_batch(9):
        sequence_starts = np.flatnonzero(row.positions == 0)
        lengths.update(np.diff([*sequence_starts, len(row.token_ids)]))
    assert lengths == {len(short_example.token_ids), 100}
    with pytest.raises(ValueError, match="raise seq_len"):
        make_loader([short], seq_len=8).next_batch(1)


@pytest.mark.parametrize("block", [700, 1 << 26])
def test_the_stream_continues_from_any_cursor_and_never_holds_the_held_out(monkeypatch, block):
    monkeypatch.setattr(loader_module, "BLOCK_CHARACTERS", block)
    texts = [chr(48 + index) * (1 + 11 * index % 50) for index in range(40)]
    loader = make_loader(texts, held_out_share=0.3)
    rows = []
    cursors = []  # each after the row of the same index
    for _ in range(150):
        rows += loader.next_batch(1)
        cursors.append(loader.cursor)
    assert cursors[-1].epoch >= 2

    token_ids = np.concatenate([row.token_ids for row in rows])
    seen = set(byte_tokenizer().decode(token_ids, skip_special_tokens=True))
    assert loader.held_out
    assert seen == {text[0] for text in texts} - {document.content[0] for document in loader.held_out}

    for index in range(0, 140, 9):
        loader.seek(cursors[index])
        resumed = loader.next_batch(9)
        assert all(np.array_equal(row, expected) for row, expected in zip(resumed, rows[index + 1 :], strict=False))

    reseeded = make_loader(texts, held_out_share=0.3, seed=1)
    assert not np.array_equal(reseeded.next_batch(1)[0], rows[0])
    changed = make_loader([text + "!" for text in texts], held_out_share=0.3)
    changed.seek(cursors[40])
    with pytest.raises(ValueError, match="data has changed"):
        changed.next_batch(1)


@pytest.mark.parametrize(("num_records", "num_held_out"), [(9, 0), (10, 1), (49, 1), (100, 2)])
def test_a_small_share_holds_one_record_out_unless_the_data_is_tiny(num_records, num_held_out):
    texts = [f"record {number}" for number in range(num_records)]
    assert len(make_loader(texts, held_out_share=0.02).held_out) == num_held_out
