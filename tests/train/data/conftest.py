import pytest

from twinpass.train import PreviewExample, Settings
from twinpass.train.data import open_training_data
from twinpass.train.data.encoding import byte_tokenizer

BYTES = byte_tokenizer()


@pytest.fixture
def chat():
    """A conversation with two answers, of which the first repeats its question."""
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Yes or no?"},
        {"role": "assistant", "content": "Yes or no?"},
        {"role": "user", "content": "好吗"},
        {"role": "assistant", "content": "好"},
    ]


@pytest.fixture
def open_data():
    """Return a function that opens data as a run does, by default with the byte tokenizer and nothing held out."""

    def open_it(data, seq_len=256, tokenizer=None, run_format=2, **options):
        defaults = {"held_out": 0, "steps": None if "epochs" in options else 1}
        settings = Settings("", data, **{"out": ""} | defaults | options)
        return open_training_data(settings, tokenizer or BYTES, seq_len, run_format=run_format)

    return open_it


@pytest.fixture
def marked(open_data):
    """Return a function that gives the text of each example, with the learnt tokens in ⟦ and ⟧."""

    def mark(data, **options):
        tokenizer = options.get("tokenizer") or BYTES
        return [
            str(PreviewExample(example.token_ids.tolist(), example.labels.tolist(), tokenizer))
            for example in open_data(data, **options).examples()
        ]

    return mark
