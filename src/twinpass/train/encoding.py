"""From documents to token ids and labels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..models.batches import IGNORED_LABEL
from .documents import Document

END, TURN = "<|end|>", "<|turn|>"
BYTE_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_PROBE = "\ue000"


class Encoded(NamedTuple):
    ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    divisible: bool  # a text may continue in another row, and a conversation may not


def byte_tokenizer() -> Any:
    """For a new model that is given none: a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({own: i for i, own in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    backend.add_special_tokens([END, TURN])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=BYTE_TEMPLATE)


def encode(documents: Sequence[Document], tokenizer: Any) -> list[Encoded]:
    """A text ends with the end token. In a conversation only the assistant's turns have labels."""
    texts = [own.content for own in documents if isinstance(own.content, str)]
    plain, encoded = iter(tokenizer(texts, verbose=False).input_ids if texts else ()), []
    for document in documents:
        if isinstance(document.content, str):
            ids, end = next(plain), tokenizer.eos_token_id
            ids = np.array(ids if end is None or ids[-1:] == [end] else [*ids, end], np.int64)
            encoded.append(Encoded(ids, ids, True))
        else:
            encoded.append(_conversation(document.content, document.where, tokenizer))
    return encoded


def _conversation(messages: list[dict[str, Any]], where: str, tokenizer: Any) -> Encoded:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise ValueError(f"{where}: 'messages' need a chat template, and the tokenizer has none; name another")
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        answers = list(_answers(messages, text, tokenizer))
    except (TemplateError, TypeError, ValueError) as error:
        raise ValueError(f"{where}: the chat template does not suit the conversation: {error}") from None
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (begins, ends) = np.array(found.input_ids, np.int64), np.array(found.offset_mapping).T
    # Some tokenizers trim a token of blanks to no characters.
    labelled = np.any([((ends > start) | (begins >= start)) & (begins < end) for start, end in answers], 0)
    return Encoded(ids, np.where(labelled, ids, IGNORED_LABEL), False)


def _answers(messages: list[dict[str, Any]], text: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """The characters that the model would write: from the end of each generation prompt to the end of that turn."""

    def render(some: list[dict[str, Any]], prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(some, tokenize=False, add_generation_prompt=prompt)

    for number, message in enumerate(messages):
        if message["role"] != "assistant" or not number:
            continue
        before, through = render(messages[:number], True), render(messages[: number + 1])
        if not text.startswith(before):
            raise ValueError(f"its generation prompt before message {number + 1} is not the start of the whole text")
        if text.startswith(through):
            yield len(before), len(through)
        else:  # Qwen3's writes the last turn differently, so this one ends at the mark that follows every answer
            mark = render([*messages[:number], {"role": "assistant", "content": _PROBE}]).rpartition(_PROBE)[2]
            if not mark or (end := text.find(mark, len(before))) < 0:
                raise ValueError(f"it does not mark the end of message {number + 1}")
            yield len(before), end + len(mark)
