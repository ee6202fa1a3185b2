"""Which tokens of a conversation have labels."""

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOLLM
from twinpass.train.data.documents import Document
from twinpass.train.data.encoding import byte_tokenizer, encode


def labelled_text(chat, tokenizer):
    """Return the text of the conversation's tokens that have labels."""
    (example,) = encode([Document("here", chat, 0)], tokenizer)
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
