import json
from collections import Counter
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOLLM
from twinpass.train import documents, packing
from twinpass.train.documents import Document, read_documents
from twinpass.train.encoding import byte_tokenizer, encode
from twinpass.train.packing import Rows

TEXTS = ["First line", "  你好，世界 🧑‍🚀", "مرحبا\u2028بالعالم", "a\x0cb\x85c", 'say "hi"\\n']  # noqa: RUF001
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Yes or no?"},
    {"role": "assistant", "content": "Yes or no?"},
    {"role": "user", "content": "好吗"},
    {"role": "assistant", "content": "好"},
]


def contents(data):
    return [own.content for own in read_documents(data, None, "train")]


def rows(texts, length=16, share=0, seed=0):
    return Rows(lambda: (Document("", own, len(own)) for own in texts), byte_tokenizer(), length, share, seed)


@pytest.mark.parametrize("suffix", [".txt", ".JSONL"])
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\n \n\n"), ("utf-8", "\r")]
)
def test_files_as_people_save_them(tmp_path, suffix, encoding, end):
    lines = (
        TEXTS
        if suffix == ".txt"
        else [json.dumps({"id": i or "x", "text": t}, ensure_ascii=False) for i, t in enumerate(TEXTS)]
    )
    (file := tmp_path / f"my [data] *{suffix}").write_bytes(end.join(lines).encode(encoding))
    assert contents(file) == TEXTS


def test_parquet_and_a_dataset_that_is_streamed_by_name(tmp_path):
    named = [*CHAT[:-1], CHAT[-1] | {"name": "me"}]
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


def labelled(tokenizer):
    ids, labels, _ = encode([Document("here", CHAT, 0)], tokenizer)[0]
    assert ids.tolist() == tokenizer.apply_chat_template(CHAT, return_dict=False)
    return tokenizer.decode(ids[labels == ids])


@pytest.mark.hub
def test_only_the_assistants_turns_have_labels():
    assert labelled(AutoTokenizer.from_pretrained(SMOLLM)) == "Yes or no?<|im_end|>\n好<|im_end|>\n"


def test_a_template_that_writes_the_last_turn_differently_and_one_that_refuses():
    tokenizer = byte_tokenizer()
    thinking = "{% if loop.last and m.role == 'assistant' %}<think>{% endif %}{{ m.content }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", thinking)
    assert labelled(tokenizer) == "Yes or no?<|end|><think>好<|end|>"
    tokenizer.chat_template = "{{ raise_exception('no system') }}"
    with pytest.raises(ValueError, match=r"here: .*no system"):
        labelled(tokenizer)


def test_an_epoch_predicts_every_token_once_and_from_its_own_document():
    texts = ["".join(chr(65 + i) * (1 + 7 * i % 40)) for i in range(26)]
    stream, pairs = rows(texts), Counter()
    expected = Counter(
        pair for own in encode([Document("", t, 0) for t in texts], byte_tokenizer()) for pair in pairwise(own.ids)
    )
    taken = []
    while len(taken) < expected.total():
        (row,) = stream.take(1)
        assert 15 <= len(row.ids) <= 16
        taken += [(row.ids[i - 1], row.labels[i]) for i in np.flatnonzero(row.positions)]
    pairs.update(taken[: expected.total()])
    assert pairs == expected


def test_conversations_stay_whole_or_lose_their_end():
    short, long = CHAT[1:3], [CHAT[1], {"role": "assistant", "content": "x" * 500}]
    whole = len(encode([Document("", short, 0)], byte_tokenizer())[0].ids)
    lengths = {
        n
        for row in rows([short, long, short], 100).take(9)
        for n in np.diff([*np.flatnonzero(row.positions == 0), len(row.ids)])
    }
    assert lengths == {whole, 100}
    with pytest.raises(ValueError, match="raise seq_len"):
        rows([short], 8).take(1)


@pytest.mark.parametrize("block", [700, 1 << 26])
def test_the_stream_continues_from_any_cursor_and_never_holds_the_held_out(monkeypatch, block):
    monkeypatch.setattr(packing, "BLOCK", block)
    texts = [chr(48 + i) * (1 + 11 * i % 50) for i in range(40)]
    start = partial(rows, share=0.3)
    stream = start(texts)
    history = [(stream.take(1)[0], stream.cursor) for _ in range(150)]
    assert history[-1][1].epoch >= 2
    seen = set(byte_tokenizer().decode(np.concatenate([row.ids for row, _ in history]), True))
    assert stream.held_out
    assert seen == {text[0] for text in texts} - {own.content[0] for own in stream.held_out}
    for at in range(0, 140, 9):
        stream.seek(history[at][1])
        assert all(np.array_equal(row, own[0]) for row, own in zip(stream.take(9), history[at + 1 :], strict=False))
    assert not np.array_equal(start(texts, seed=1).take(1)[0], history[0][0])
    (other := start([own + "!" for own in texts])).seek(history[40][1])
    with pytest.raises(ValueError, match="data has changed"):
        other.take(1)
