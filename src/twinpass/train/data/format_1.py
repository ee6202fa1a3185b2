"""The data of a run of format 1, in the order and with the labels that the run began with.

Nothing here may change, since such a run must resume to the losses that it would have had. It reads only `text` and
`messages`, shuffles within blocks, and learns a conversation as one example.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from ...models.batches import IGNORED_LABEL
from ..settings import Settings
from .encoding import Encoder, Example, make_example
from .files import RawRecord
from .loader import Block, choose_held_out
from .report import DataReport
from .shapes import Document, DocumentReader, Text
from .sources import Source

BLOCK_CHARACTERS = 1 << 26
_RECORD_OVERHEAD = 100  # characters
_PLACEHOLDER = "\ue000"  # a private-use character, which no template writes

_Messages = list[dict[str, Any]]
_Record = tuple[str, str | _Messages]  # a location, and a text or a conversation


def read_blocks(
    sources: Sequence[Source], settings: Settings, tokenizer: Any, seq_len: int, report: DataReport
) -> Iterator[Block]:
    """Yield the blocks of one epoch. The first has the held-out records."""
    encoder = Encoder(tokenizer, seq_len, DataReport())
    held_out_share = settings.held_out
    records = _read_records(sources, report)
    while block := _take_block(records):
        following = list(islice(records, 1))
        records = chain(following, records)
        held_out = choose_held_out(len(block), held_out_share, settings.seed)
        held_out_share = 0
        kept = [record for index, record in enumerate(block) if index not in held_out]
        contents = json.dumps([content for _, content in kept], default=str)
        yield Block(
            examples=_LazyExamples(kept, encoder, tokenizer),
            held_out=_LazyExamples([block[index] for index in sorted(held_out)], encoder, tokenizer),
            num_held_out=len(held_out),
            digest=hashlib.sha256(contents.encode()).hexdigest(),
            has_conversations=any(not isinstance(content, str) for _, content in block),
            is_last=not following,
        )


def _read_records(sources: Sequence[Source], report: DataReport) -> Iterator[_Record]:
    reader = DocumentReader({}, report)
    for record in (record for source in sources for record in source.read()):
        if reader.read(record) is not None:
            yield record.location, _stored_content(record)


def _stored_content(record: RawRecord) -> str | _Messages:
    """Return a record's text or messages, spelled as they were when the run took their digest."""
    if isinstance(record.fields.get("messages"), list):
        messages = record.fields["messages"]
        return [{"content": ""} | {key: value for key, value in m.items() if value is not None} for m in messages]
    if not isinstance(record.fields.get("text"), str):
        raise ValueError(f"{record.location}: the run is of format 1, and can go on only with 'text' or 'messages'")
    return record.fields["text"]


def _take_block(records: Iterator[_Record]) -> list[_Record]:
    block = []
    num_characters = 0
    for location, content in records:
        block.append((location, content))
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
        num_characters += len(text) + _RECORD_OVERHEAD
        if num_characters >= BLOCK_CHARACTERS:
            break
    return block


class _LazyExamples:
    """One example for each record, even if it has nothing to learn, since the order depends on their number."""

    def __init__(self, records: list[_Record], encoder: Encoder, tokenizer: Any) -> None:
        self._records = records
        self._encoder = encoder
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Example:
        location, content = self._records[index]
        if not isinstance(content, str):
            return _conversation_example(content, location, self._tokenizer)
        (examples,) = self._encoder.encode([Document(location, Text(content), serialised="")])
        return examples[0] if examples else make_example([], labels=None)


def _conversation_example(messages: _Messages, location: str, tokenizer: Any) -> Example:
    """Render a conversation with the chat template, and label the tokens that overlap an assistant's turn."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise ValueError(f"{location}: 'messages' need a chat template, and the tokenizer has none; name another")
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        spans = list(_assistant_spans(messages, text, tokenizer))
    except (TemplateError, TypeError, ValueError) as error:
        raise ValueError(f"{location}: the chat template does not suit the conversation: {error}") from None

    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    token_ids = np.array(encoding.input_ids, np.int64)
    token_starts, token_ends = np.array(encoding.offset_mapping).T  # in characters
    has_label = np.zeros(len(token_ids), bool)
    for span_start, span_end in spans:
        # Some tokenizers trim a token of blanks to no characters, so that it may both start and end at `span_start`.
        reaches_span = (token_ends > span_start) | (token_starts >= span_start)
        has_label |= reaches_span & (token_starts < span_end)
    return Example(token_ids, labels=np.where(has_label, token_ids, IGNORED_LABEL), splittable=False)


def _assistant_spans(messages: _Messages, text: str, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each range of characters in `text`, the rendered messages, that the model would write.

    A range goes from the end of a generation prompt to the end of that turn. A first message answers nothing, so it has
    no range.
    """

    def render(conversation: _Messages, add_generation_prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=add_generation_prompt)

    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        history = messages[:index]
        prompt = render(history, add_generation_prompt=True)
        prompt_and_answer = render([*history, message])
        if not text.startswith(prompt):
            raise ValueError(f"its generation prompt before message {index + 1} is not the start of the whole text")
        if text.startswith(prompt_and_answer):
            yield len(prompt), len(prompt_and_answer)
            continue
        # Some templates, such as Qwen3's, write a turn differently when it is the last. The turn then ends at the
        # marker that follows every answer, which a placeholder answer reveals.
        with_placeholder = render([*history, {"role": "assistant", "content": _PLACEHOLDER}])
        end_marker = with_placeholder.rpartition(_PLACEHOLDER)[2]
        marker_start = text.find(end_marker, len(prompt))
        if not end_marker or marker_start < 0:
            raise ValueError(f"it does not mark the end of message {index + 1}")
        yield len(prompt), marker_start + len(end_marker)
