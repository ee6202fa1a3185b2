import pytest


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
