"""The run's system prompt."""

import pytest

from twinpass.train.data import TrainingData
from twinpass.train.data.encoding import byte_tokenizer
from twinpass.train.data.preferences.batches import PreferenceData
from twinpass.train.settings import Settings

EXCHANGE = {"user": "Hi", "assistant": "Ahoy"}
PAIR = {"user": "Hi", "chosen": "Ahoy", "rejected": "No"}


def open_data(data_class, records, **options):
    settings = Settings(model="unused", data=records, out="", steps=1, held_out=0, **options)
    return data_class(settings, byte_tokenizer(), seq_len=64, run_format=2, vocab_size=None)


@pytest.mark.parametrize(
    ("data_class", "conversation", "text"),
    [
        (TrainingData, EXCHANGE, {"text": "Hi"}),
        (PreferenceData, PAIR, {"prompt": "Hi", "chosen": " a", "rejected": " b"}),
    ],
)
def test_it_is_as_a_column_in_each_conversation_that_has_none(data_class, conversation, text):
    others = [conversation | {"system": "Own"}, text]
    data = open_data(data_class, [conversation, *others], system="Arr")
    with_column = open_data(data_class, [conversation | {"system": "Arr"}, *others])
    assert repr(list(data.examples())) == repr(list(with_column.examples()))
    assert data.fingerprint == with_column.fingerprint != open_data(data_class, [conversation, *others]).fingerprint
    assert "--system beside a record's own system prompt: 1 (first at the list, record 2)" in data.summary()
    assert "--system beside a record that is no conversation: 1 (first at the list, record 3)" in data.summary()
