"""A run of format 1 keeps its order of rows and its labels. tests/release resumes runs that the release stored."""

import hashlib

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOLLM
from twinpass.train.data import format_1
from twinpass.train.data.encoding import byte_tokenizer
from twinpass.train.data.format_1 import _conversation_example


def labelled_text(chat, tokenizer):
    """Return the text of the conversation's tokens that have labels."""
    example = _conversation_example(chat, "here", tokenizer)
    assert example.token_ids.tolist() == tokenizer.apply_chat_template(chat, return_dict=False)
    return tokenizer.decode(example.token_ids[example.labels == example.token_ids])


@pytest.mark.hub
def test_only_the_assistants_turns_have_labels(chat):
    assert labelled_text(chat, AutoTokenizer.from_pretrained(SMOLLM)) == "Yes or no?<|im_end|>\n好<|im_end|>\n"


def test_a_template_that_writes_the_last_turn_differently_and_one_that_refuses(chat):
    tokenizer = byte_tokenizer()
    thinking = "{% if loop.last and m.role == 'assistant' %}<think>{% endif %}{{ m.content }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", thinking)
    assert labelled_text(chat, tokenizer) == "Yes or no?<|end|><think>好<|end|>"
    tokenizer.chat_template = "{{ raise_exception('no system') }}"
    with pytest.raises(ValueError, match=r"here: .*no system"):
        labelled_text(chat, tokenizer)


@pytest.mark.parametrize(
    ("block", "rows_digest", "cursor"),
    [
        (
            2000,
            "5a375563de173c53",
            {
                "epoch": 1,
                "block": 0,
                "document": 7,
                "offset": 0,
                "digest": "629fb8d85c2fa6d1c7dbe7a198e39d23a4c43b0bca94480bdba818b6f2dc4832",
            },
        ),
        (
            67108864,
            "78d13582bd099854",
            {
                "epoch": 1,
                "block": 0,
                "document": 15,
                "offset": 38,
                "digest": "65b37c2ddbf49906ce18be109cef15b7ca90bd77f81a047285aa57fdb58f4926",
            },
        ),
    ],
)
def test_rows_and_cursors_are_those_of_the_release(monkeypatch, open_data, chat, block, rows_digest, cursor):
    """The expected values come from release 215acac."""
    monkeypatch.setattr(format_1, "BLOCK_CHARACTERS", block)
    records = [{"text": f"{index} " * index} if index % 3 else {"messages": chat[index % 2 :]} for index in range(40)]
    data = open_data(records, seq_len=64, held_out=0.2, seed=3, run_format=1)
    rows = [*data.held_out_rows(99), *data.next_batch(50)]
    assert data.cursor == cursor
    data.seek(cursor)
    rows += data.next_batch(50)
    assert (
        hashlib.sha256(repr([[part.tolist() for part in row] for row in rows]).encode()).hexdigest()[:16] == rows_digest
    )
