"""Two tools, and a tokenizer with which a random model calls them."""

import json
import string

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.support.chat import END, TURN
from tests.support.checkpoints import VOCAB
from tests.support.tool_templates import TOOL_TEMPLATES


def repeat(text: str, times: int = 1) -> str:
    """Repeat.

    Args:
        text: What.
        times: How often.
    """
    return text * times


def ping() -> str:
    """Ping."""
    return "pong"


def written(name="repeat", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def calling_tokenizer():
    """Return a tokenizer with which a random model calls tools, and its end tokens: many tokens are a whole call."""
    tokens = [*string.printable, *(written(text=str(number)) for number in range(30))]
    end_ids = range(len(tokens), len(tokens) + 30)
    tokens += [f"filler{token_id}" for token_id in range(len(tokens), VOCAB - 2)]
    backend = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([END, TURN])
    source = TOOL_TEMPLATES["Hermes"].replace("tools | tojson", "tools[0].function.name")
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=source), end_ids
