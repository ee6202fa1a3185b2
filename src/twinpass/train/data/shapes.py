"""The shapes that a record can have, and the document that each stands for."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, islice
from numbers import Integral
from typing import Any, NamedTuple

from ...chat import MEDIA_FIELDS, NO_MEDIA
from ...models.batches import IGNORED_LABEL
from .conversations import (
    Conversation,
    from_history,
    from_sharegpt,
    is_sharegpt,
    parse_cell,
    read_conversation,
    read_tools,
    to_message_list,
    wrap_bare_tools,
)
from .files import DELIMITERS, RawRecord, format_suffix, has_surrogate
from .report import BLANK, HAS_OWN_SYSTEM, DataReport, listed

logger = logging.getLogger(__name__)

MAX_CHARACTERS = 1 << 24  # of one record
SIDES = ("chosen", "rejected")  # the fields of a preference pair
OPENAI_SIDES = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
MESSAGES_IN_A_STRING = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class Text(NamedTuple):
    """A text that is learnt whole."""

    text: str


class Completion(NamedTuple):
    """A prompt and its continuation, with no chat template. Only the continuation is learnt."""

    prompt: str
    completion: str


class Tokens(NamedTuple):
    """A record that is already tokenised. Without labels, all its tokens are learnt."""

    token_ids: list[int]
    labels: list[int] | None


class TextPair(NamedTuple):
    """A prompt and its two continuations, of which the first is preferred, with no chat template."""

    prompt: str
    chosen: str
    rejected: str
    is_prompt_implicit: bool = False  # it is what two whole texts begin with, so it may end within a word


class ConversationPair(NamedTuple):
    """Two whole conversations, of which the first is preferred. The turns that they share have a weight of 0."""

    chosen: Conversation
    rejected: Conversation


Content = Text | Completion | Tokens | Conversation | TextPair | ConversationPair


class Document(NamedTuple):
    """One checked record."""

    location: str  # for messages, as in "data.jsonl, line 3"
    content: Content
    serialised: str  # the content as JSON, which is the same from every file format


class RecordFields:
    """A record's values by the names that shapes have for them. It remembers which columns were asked for.

    `known_fields` are those names, by default `FIELDS`.
    """

    def __init__(
        self,
        record: RawRecord,
        named_columns: Mapping[str, str],
        report: DataReport,
        known_fields: Sequence[str] | None = None,
    ) -> None:
        self.record = record
        self.report = report
        self._used: set[Any] = set()
        by_spelling = {_spelling(column): column for column in record.fields}
        self.columns: dict[str, Any] = {}  # the record's column for each field that it has
        for field, column in named_columns.items():
            if _spelling(column) in by_spelling:
                self.columns[field] = column if column in record.fields else by_spelling[_spelling(column)]
        self.named = set(self.columns)
        taken = set(self.columns.values())
        for field in known_fields or FIELDS:
            found = field if field in record.fields else by_spelling.get(field)
            if found is not None and found not in taken:
                self.columns.setdefault(field, found)

    def has(self, field: str) -> bool:
        """Return whether the field has a value. A table cannot tell an empty cell from a missing one."""
        return field in self.columns and not is_blank(self.record.fields[self.columns[field]])

    def take(self, field: str) -> Any:
        """Return a field's value, or None if it has none."""
        if not self.has(field):
            return None
        self._used.add(self.columns[field])
        return self.record.fields[self.columns[field]]

    def take_string(self, field: str) -> str:
        """Return a field's text. An integer has one spelling, while 1.10 or a date has lost its own."""
        value = self.take(field)
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, Integral) and not isinstance(value, bool):
            return str(value)
        raise ValueError(f"{self.columns[field]!r} must be a string, not the {type(value).__name__} {value!r:.60}")

    def take_messages(self, field: str) -> list[Any]:
        """Return a field's list of messages, unchecked."""
        return to_message_list(self.take(field), self.columns[field], self.record, self.report)

    def peek(self, field: str) -> Any:
        """Return a field's value, or None if it has none, and do not count its column as used."""
        return self.record.fields[self.columns[field]] if self.has(field) else None

    def unused_columns(self) -> Iterator[Any]:
        """Yield the columns that hold something and were not asked for."""
        return (
            column for column, value in self.record.fields.items() if column not in self._used and not is_blank(value)
        )


def _spelling(column: Any) -> str:
    return str(column).strip().casefold()


def is_blank(value: Any) -> bool:
    """Return whether a value is what some format has for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)  # pandas has NaN for an empty cell
    return value is None or (isinstance(value, list | tuple) and not value)


def has_role(message: Any, role: str) -> bool:
    """Return whether an unchecked message has this role, in any spelling."""
    return isinstance(message, Mapping) and _spelling(message.get("role")) == role


def _conversation(fields: RecordFields, messages: list[Any], *, has_bare_tools: bool = False) -> Conversation:
    """Return the messages as a conversation, with the record's system prompt, tools and template arguments."""
    if fields.has("system") and not any(has_role(message, "system") for message in messages[:1]):
        messages = [{"role": "system", "content": fields.take_string("system")}, *messages]
    tools = read_tools(fields.take("tools"), fields.record.from_arrow)
    return read_conversation(
        messages,
        tools=wrap_bare_tools(tools) if has_bare_tools else tools,
        template_kwargs=fields.take("chat_template_kwargs"),
        record=fields.record,
        report=fields.report,
    )


def _read_messages(fields: RecordFields, field: str) -> Content:
    """Read a list of messages, whether in OpenAI's spelling or in ShareGPT's. Both are found under both names."""
    messages = fields.take_messages(field)
    if not is_sharegpt(messages):
        return _conversation(fields, messages)
    return _conversation(fields, from_sharegpt(messages), has_bare_tools=True)


def _read_text(fields: RecordFields) -> Content:
    text = fields.take("text")
    if not isinstance(text, str):
        raise ValueError(f"no string {fields.columns['text']!r}, but the {type(text).__name__} {text!r:.60}")
    return Text(text)


def _read_tokens(fields: RecordFields) -> Content:
    """Read ids and labels. A mask of zeros takes tokens out of the loss, and padding is taken out altogether."""
    token_ids = _integers(fields, "input_ids")
    lists = {
        field: _integers(fields, field) for field in ("labels", *_LOSS_MASKS, "attention_mask") if fields.has(field)
    }
    for field, values in lists.items():
        if len(values) != len(token_ids):
            raise ValueError(f"{len(token_ids)} 'input_ids' and {len(values)} {field!r}; they must be as many")
    labels = lists.get("labels")
    for mask in (lists[field] for field in _LOSS_MASKS if field in lists):
        labels = [label if keep else IGNORED_LABEL for label, keep in zip(labels or token_ids, mask, strict=True)]
    if "attention_mask" in lists:
        token_ids = list(compress(token_ids, lists["attention_mask"]))
        labels = labels and list(compress(labels, lists["attention_mask"]))
    return Tokens(token_ids, labels)


def _integers(fields: RecordFields, field: str) -> list[int]:
    values = parse_cell(fields.take(field), field)
    if hasattr(values, "tolist"):  # an array or a tensor
        values = values.tolist()
    if not isinstance(values, list | tuple) or not all(isinstance(value, int | Integral) for value in values):
        raise ValueError(f"{field!r} must be a list of integers")
    return [int(value) for value in values]


def _read_completion(fields: RecordFields) -> Content:
    """Read a prompt and a completion. If either is a list of messages, they make a conversation."""
    values = {field: fields.take(field) for field in ("prompt", "completion")}
    message_lists = {
        field: fields.take_messages(field)
        for field, value in values.items()
        if isinstance(value, list | tuple) or (isinstance(value, str) and MESSAGES_IN_A_STRING.match(value))
    }
    if not message_lists:
        return Completion(fields.take_string("prompt"), fields.take_string("completion"))
    prompt = message_lists.get("prompt") or [{"role": "user", "content": fields.take_string("prompt")}]
    completion = message_lists.get("completion") or [{"role": "assistant", "content": fields.take_string("completion")}]
    context = [{**message, "weight": 0} if has_role(message, "assistant") else message for message in prompt]
    return _conversation(fields, [*context, *completion])


def read_alpaca_prompt(fields: RecordFields) -> list[dict[str, Any]]:
    """Return the earlier exchanges of an Alpaca record, and then its question."""
    question = "\n\n".join(fields.take_string(field) for field in ("instruction", "input") if fields.has(field))
    return [*from_history(fields.take("history")), {"role": "user", "content": question}]


def _read_alpaca(fields: RecordFields) -> Content:
    answer = {"role": "assistant", "content": fields.take_string("output")}
    return _conversation(fields, [*read_alpaca_prompt(fields), answer])


def _read_exchange(fields: RecordFields) -> Content:
    return _conversation(
        fields, [{"role": role, "content": fields.take_string(role)} for role in ("user", "assistant")]
    )


class _Shape(NamedTuple):
    name: str
    learnt: str  # the field with what is learnt
    context: tuple[str, ...]  # the fields that it answers, of which a record needs one
    read: Callable[[RecordFields], Content]


# A record that has several shapes is read as the first, unless a column of another was named.
_SHAPES = (
    _Shape("messages", "messages", (), lambda fields: _read_messages(fields, "messages")),
    _Shape("text", "text", (), _read_text),
    _Shape("input_ids", "input_ids", (), _read_tokens),
    _Shape("ShareGPT", "conversations", (), lambda fields: _read_messages(fields, "conversations")),
    _Shape("prompt and completion", "completion", ("prompt",), _read_completion),
    _Shape("Alpaca", "output", ("instruction", "input"), _read_alpaca),
    _Shape("user and assistant", "assistant", ("user",), _read_exchange),
)
_LOSS_MASKS = ("completion_mask", "assistant_masks")
FIELDS = (
    *(field for shape in _SHAPES for field in (*shape.context, shape.learnt)),
    *("system", "history", "tools", "chat_template_kwargs", "labels", "attention_mask", *_LOSS_MASKS),
)


class DocumentReader:
    """Makes documents of records, and counts all that it leaves out in `report`.

    `named_columns` has the data's name for any of `known_fields`. It applies to the records that have such a column.
    `system` is the system prompt of each conversation that has none.
    """

    known_fields: Sequence[str] = FIELDS

    def __init__(self, named_columns: Mapping[str, str], report: DataReport, system: str | None = None) -> None:
        for field, column in named_columns.items():
            if field in SIDES and field not in self.known_fields:
                raise ValueError(f"{field}={column} names a side of a preference pair; pass --objective dpo")
            if field not in self.known_fields:
                raise ValueError(
                    f"{field}={column} names no field; write FIELD=COLUMN, where FIELD is one of "
                    + ", ".join(self.known_fields)
                )
        self._named_columns = named_columns
        self._report = report
        self._system = system
        self._has_warned_of_media = False
        self.fields_found: set[str] = set()  # of those that were named

    def read(self, record: RawRecord) -> Document | None:
        """Return a record's document, or None if it is blank or half empty. Raise `ValueError` if it is wrong."""
        self._report.records_by_origin[record.origin] += 1
        try:
            content = self._read_content(record)
            if content is None:
                return None
            if self._system is not None:
                content = self._with_run_system(content, record.location)
            serialised = json.dumps(content, ensure_ascii=False)
            num_characters = len(content.text if isinstance(content, Text) else serialised)
            if num_characters > MAX_CHARACTERS:
                raise ValueError(f"{num_characters:,} characters exceed a record's {MAX_CHARACTERS:,}; split it")
            if has_surrogate(serialised):
                raise ValueError("it holds half of a surrogate pair, which is no character")
        except (ValueError, TypeError, RecursionError) as error:  # the last two for what JSON cannot hold
            raise ValueError(f"{record.location}: {error}") from None
        return Document(record.location, content, serialised)

    def _with_run_system(self, content: Content, location: str) -> Content:
        """Begin a conversation, or both of a pair, with the run's system prompt. Count a record that cannot take it."""

        def has_system(conversation: Conversation) -> bool:
            return conversation.messages[0]["role"] == "system"

        def with_system(conversation: Conversation) -> Conversation:
            return conversation._replace(messages=[{"role": "system", "content": self._system}, *conversation.messages])

        if not isinstance(content, Conversation | ConversationPair):
            self._report.count("Not used, --system beside a record that is no conversation", location)
        elif isinstance(content, Conversation) and not has_system(content):
            return with_system(content)
        elif isinstance(content, ConversationPair) and not any(map(has_system, content)):
            return ConversationPair(*map(with_system, content))
        else:
            self._report.count(HAS_OWN_SYSTEM, location)
        return content

    def _read_content(self, record: RawRecord) -> Content | None:
        if not isinstance(record.fields, Mapping):
            raise ValueError(f"a record must be an object with named fields, not {type(record.fields).__name__}")
        fields = RecordFields(record, self._named_columns, self._report, self.known_fields)
        self.fields_found |= fields.named
        content = self._read_fields(fields)
        if content is not None:
            for column in fields.unused_columns():
                self._report.count(f"Not used, the column {column!r}", record.location)
                if column in MEDIA_FIELDS:
                    self._warn_of_media(column, record.location)
        return content

    def _read_fields(self, fields: RecordFields) -> Content | None:
        """Return the content of the first shape that the record fills, or count why it has none."""
        shapes = [shape for shape in _SHAPES if fields.named & {shape.learnt, *shape.context}] or _SHAPES
        for shape in shapes:
            if fields.has(shape.learnt) and (not shape.context or any(map(fields.has, shape.context))):
                content = shape.read(fields)
                self._report.records_by_shape[shape.name] += 1
                if not fields.named and _has_both_sides(fields.record):
                    self._report.note("The data has 'chosen' and 'rejected'. To learn from those, pass --objective dpo")
                return content
        self._report.count(self._reason_to_skip(fields, shapes), fields.record.location)
        return None

    def _warn_of_media(self, column: str, location: str) -> None:
        if not self._has_warned_of_media:
            self._has_warned_of_media = True
            logger.warning(
                "%s has the column %r, and %s. The model would learn to answer about what it is not shown, so leave "
                "out such records unless their text stands alone.",
                location,
                column,
                NO_MEDIA,
            )

    def _reason_to_skip(self, fields: RecordFields, shapes: Sequence[_Shape]) -> str:
        """Say why a record that fills no shape is left out. Raise `ValueError` if it has the columns of none."""
        for shape in shapes:
            if shape.learnt in fields.columns and any(map(fields.has, shape.context)):
                return f"Dropped, {fields.columns[shape.learnt]!r} is empty"
            if fields.has(shape.learnt) and fields.columns.keys() & set(shape.context):
                return "Dropped, the prompt is empty"
        if all(map(is_blank, fields.record.fields.values())):
            return BLANK
        for shape in shapes:
            if shape.learnt in fields.columns and not fields.has(shape.learnt):
                return f"Dropped, {fields.columns[shape.learnt]!r} is empty"
        remedy = "name its columns, as in --column user=Question --column assistant=Answer, or --column text=Body"
        if _has_both_sides(fields.record):
            remedy = (
                "for preference pairs pass --objective dpo, or to learn the chosen side alone, --column "
                "completion=chosen, or --column messages=chosen if it is a whole conversation"
            )
        lacked = (
            "'text', 'messages', 'conversations', 'prompt' and 'completion', 'instruction' and 'output', or 'input_ids'"
        )
        raise self._columns_error(fields, lacked=lacked, remedy=remedy)

    def _columns_error(self, fields: RecordFields, *, lacked: str, remedy: str) -> ValueError:
        """Return the error for a record that lacks the columns that were named, or else those of `lacked`."""
        columns = ", ".join(f"{column!s:.60}" for column in islice(fields.record.fields, 30))
        missing = [repr(column) for field, column in self._named_columns.items() if field not in fields.named]
        is_table = format_suffix(fields.record.origin) in DELIMITERS
        table_hint = "; the first row must name the columns, so remove any title above it" if is_table else ""
        if missing:
            return ValueError(f"no column {listed(missing)}; the record has {columns}{table_hint}")
        return ValueError(f"no {lacked}; the record has {columns}; {remedy}{table_hint}")


def _has_both_sides(record: RawRecord) -> bool:
    columns = set(map(_spelling, record.fields))
    return columns.issuperset(SIDES) or columns.issuperset(OPENAI_SIDES)
