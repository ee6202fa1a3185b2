"""Finds the prompt in a record, and the columns that go to the reward functions."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...chat import MEDIA_FIELDS, NO_MEDIA, STANDARD_ROLES, normalise_messages
from ...train.data.conversations import (
    from_sharegpt,
    is_sharegpt,
    read_template_kwargs,
    read_tools,
    respell,
    wrap_bare_tools,
)
from ...train.data.files import DELIMITERS, RawRecord, format_suffix
from ...train.data.report import BLANK, HAS_OWN_SYSTEM, DataReport
from ...train.data.shapes import MESSAGES_IN_A_STRING, RecordFields, is_blank, read_alpaca_prompt
from ..episodes import Messages
from ..rewards.function import RESERVED_ARGUMENTS

logger = logging.getLogger(__name__)

_MAX_LISTED_COLUMNS = 30


class PromptRecord(NamedTuple):
    """A checked record, before its prompt is tokenised."""

    content: str | Messages
    template_kwargs: dict[str, Any] | None
    columns: dict[str, Any]


class _Question(NamedTuple):
    """What a shape makes of a record."""

    content: str | Messages
    answer: Any = None  # that a record for supervised training has
    has_bare_tools: bool = False  # as ShareGPT's are


def _read_prompt(fields: RecordFields) -> _Question:
    value = fields.take("prompt")
    if isinstance(value, list | tuple) or (isinstance(value, str) and MESSAGES_IN_A_STRING.match(value)):
        return _Question(_take_messages(fields, "prompt"), fields.take("completion"))
    return _Question(fields.take_string("prompt"), fields.take("completion"))


def _read_conversation(fields: RecordFields, field: str) -> _Question:
    """Read a whole conversation. If it ends with an answer, the prompt ends with the user's last message."""
    messages = _take_messages(fields, field)
    has_bare_tools = is_sharegpt(fields.take_messages(field))
    normalised = normalise_messages(messages)
    roles = [message["role"] for message in normalised]
    if roles[-1] != "assistant":
        return _Question(messages, has_bare_tools=has_bare_tools)
    if "user" not in roles:
        raise ValueError(f"no message has the role 'user', so there is no prompt; the roles are {', '.join(roles)}")
    fields.report.count("Not shown to the model, the answer that ends a conversation", fields.record.location)
    prompt_length = len(roles) - roles[::-1].index("user")
    return _Question(messages[:prompt_length], normalised[-1]["content"], has_bare_tools)


def _read_alpaca(fields: RecordFields) -> _Question:
    return _Question(read_alpaca_prompt(fields), fields.take("output"))


def _read_user(fields: RecordFields) -> _Question:
    return _Question([{"role": "user", "content": fields.take_string("user")}], fields.take("assistant"))


def _take_messages(fields: RecordFields, field: str) -> Messages:
    """Return a field's messages as they were written, unless that was in ShareGPT's spelling."""
    messages = fields.take_messages(field)
    if is_sharegpt(messages):
        messages = from_sharegpt(messages)
    return [respell(message) for message in messages]


class _PromptShape(NamedTuple):
    name: str
    fields: tuple[str, ...]  # of which a record needs one
    read: Callable[[RecordFields], _Question]


_SHAPES_OF_MESSAGES = (
    _PromptShape("prompt", ("prompt",), _read_prompt),
    _PromptShape("messages", ("messages",), lambda fields: _read_conversation(fields, "messages")),
    _PromptShape("ShareGPT", ("conversations",), lambda fields: _read_conversation(fields, "conversations")),
)
# A record that has several shapes is read as the first, unless a column of another was named.
_SHAPES = (
    *_SHAPES_OF_MESSAGES,
    _PromptShape("Alpaca", ("instruction", "input"), _read_alpaca),
    _PromptShape("user", ("user",), _read_user),
    _PromptShape("text", ("text",), lambda fields: _Question(fields.take_string("text"))),
)
_PROMPT_FIELDS = {field for shape in _SHAPES for field in shape.fields}


def _find_shape(fields: RecordFields) -> _PromptShape | None:
    """Return the shape that has a record's prompt, or None if the record has none."""
    shapes = [shape for shape in _SHAPES if fields.named.intersection(shape.fields)]
    if not shapes:
        # Beside an empty 'prompt' or 'messages', a column such as 'text' is no prompt. It may well hold the solution.
        shapes = [shape for shape in _SHAPES if fields.columns.keys() & set(shape.fields)]
        shapes = [shape for shape in shapes if shape in _SHAPES_OF_MESSAGES] or shapes[:1]
    return next((shape for shape in shapes if any(map(fields.has, shape.fields))), None)


class PromptRecordReader:
    """Checks records, and counts all that it leaves out in `report`.

    `named_columns` has the data's name for a field of a prompt, or for any argument of a reward function. `system` is
    the system prompt of each conversation that has none.
    """

    def __init__(self, named_columns: Mapping[str, str], report: DataReport, system: str | None) -> None:
        for field, column in named_columns.items():
            if field in RESERVED_ARGUMENTS:
                raise ValueError(
                    f"{field}={column}: every reward function gets its own {field!r}; name the prompt's column with "
                    "prompt=COLUMN for plain text or messages, or with user=COLUMN for a question in a chat"
                )
        self._named_columns = named_columns
        self._report = report
        self._system = system
        self._has_warned_of_media = False
        self.fields_found: set[str] = set()  # of those that were named

    def read(self, record: RawRecord) -> PromptRecord | None:
        """Return a record's prompt and columns, or None if it is empty. Raise `ValueError` if it is wrong."""
        self._report.records_by_origin[record.origin] += 1
        if not isinstance(record.fields, Mapping):
            raise ValueError(
                f"a record must be an object with named fields, such as 'prompt', not {type(record.fields).__name__}"
            )
        fields = RecordFields(record, self._named_columns, self._report)
        self.fields_found |= fields.named
        shape = _find_shape(fields)
        if shape is None:
            self._count_record_without_prompt(fields)
            return None

        question = shape.read(fields)
        content = self._with_system(question.content, fields, shape)
        if not isinstance(content, str) and not self._check_messages(content, record.location):
            self._report.count("Dropped, the prompt is empty", record.location)
            return None
        self._report.records_by_shape[shape.name] += 1
        return PromptRecord(content, self._template_kwargs(question, fields, shape), self._columns(question, fields))

    def _is_shown(self, field: str, fields: RecordFields, shape: _PromptShape) -> bool:
        """Return whether the model sees a record's system prompt or tools. As in TRL, a 'prompt' stands alone."""
        if not fields.has(field):
            return False
        if shape.name in ("prompt", "text") and field not in fields.named:
            omission = f"Not shown to the model without --column {field}={fields.columns[field]}, that column"
            self._report.count(omission, fields.record.location)
            return False
        return True

    def _with_system(self, content: str | Messages, fields: RecordFields, shape: _PromptShape) -> str | Messages:
        """Give a prompt its system message: its own, or else that of the record's column, or else the run's."""
        location = fields.record.location
        first_message = None if isinstance(content, str) else normalise_messages(content)[0]
        if first_message is not None and first_message["role"] == "system":
            if fields.has("system") and str(fields.peek("system")).strip() != first_message["content"].strip():
                omission = f"Not shown to the model, the column {fields.columns['system']!r} beside a system message"
                self._report.count(omission, location)
            if self._system is not None:
                self._report.count(HAS_OWN_SYSTEM, location)
            return content
        system = self._system
        if self._is_shown("system", fields, shape):
            system = fields.take_string("system")
            if self._system is not None:
                self._report.count(HAS_OWN_SYSTEM, location)
        if system is None:
            return content
        if isinstance(content, str):
            raise ValueError("a system prompt needs a conversation; name the question with --column user=COLUMN")
        return [{"role": "system", "content": system}, *content]

    def _check_messages(self, messages: Messages, location: str) -> bool:
        """Count what is often a mistake in a conversation, and return whether it asks anything."""
        normalised = normalise_messages(messages)
        for role in dict.fromkeys(message["role"] for message in normalised):
            if role not in STANDARD_ROLES:
                self._report.count(f"Kept, messages with the unknown role {role!r:.40}", location)
        if normalised[-1]["role"] == "assistant":
            self._report.count("Kept, a prompt that ends with the assistant's message", location)
        questions = [message for message in normalised if message["role"] == "user"] or normalised
        return any(message["content"].strip() for message in questions)

    def _template_kwargs(self, question: _Question, fields: RecordFields, shape: _PromptShape) -> dict[str, Any] | None:
        template_kwargs = read_template_kwargs(fields.take("chat_template_kwargs")) or {}
        if self._is_shown("tools", fields, shape):
            tools = read_tools(fields.take("tools"), fields.record.from_arrow)
            template_kwargs["tools"] = wrap_bare_tools(tools) if question.has_bare_tools else tools
        return template_kwargs or None

    def _columns(self, question: _Question, fields: RecordFields) -> dict[str, Any]:
        """Return what the reward functions get by name: the record's columns, the named ones, and its answer."""
        record = fields.record
        is_table = format_suffix(record.origin) in DELIMITERS  # which cannot tell an empty cell from a missing one
        values = {column: None if is_table and value == "" else value for column, value in record.fields.items()}
        renamed = {field: fields.columns[field] for field in sorted(fields.named - _PROMPT_FIELDS)}
        columns = {}
        for column, value in values.items():
            if column in MEDIA_FIELDS and not is_blank(value):
                self._warn_of_media(column, record.location)
            if column in RESERVED_ARGUMENTS:
                if column not in renamed.values():
                    omission = f"Not used without --column NAME={column}, a column named as a reward's own argument"
                    self._report.count(omission, record.location)
            elif column in renamed and column not in renamed.values():
                self._report.count(f"Not used, the column {column!r}, since another is named for it", record.location)
            elif column != "prompt":
                columns[str(column)] = value
        columns |= {field: values[column] for field, column in renamed.items()}

        if columns.get("answer") is None and "answer" not in renamed:
            spellings = [value for column, value in columns.items() if column.strip().casefold() == "answer"]
            answer = next((value for value in spellings if value is not None), question.answer)
            if spellings or answer is not None:
                columns["answer"] = answer
        return columns

    def _warn_of_media(self, column: str, location: str) -> None:
        if not self._has_warned_of_media:
            self._has_warned_of_media = True
            logger.warning("%s has the column %r, and %s. Only the rewards get it.", location, column, NO_MEDIA)

    def _count_record_without_prompt(self, fields: RecordFields) -> None:
        """Count a record whose prompt is empty. Raise `ValueError` if it has no column for one."""
        record = fields.record
        if all(map(is_blank, record.fields.values())):
            self._report.count(BLANK, record.location)
            return
        if fields.columns.keys() & _PROMPT_FIELDS:
            self._report.count("Dropped, the prompt is empty", record.location)
            for field in filter(fields.has, sorted(_PROMPT_FIELDS)):
                column = fields.columns[field]
                self._report.note(
                    f"An empty prompt is not replaced by {column!r}; to read that, give --column {field}={column}"
                )
            return
        columns = ", ".join(f"{column!s:.60}" for column in list(record.fields)[:_MAX_LISTED_COLUMNS])
        is_table = format_suffix(record.origin) in DELIMITERS
        table_hint = "; the first row must name the columns, so remove any title above it" if is_table else ""
        for field, column in self._named_columns.items():
            if field in _PROMPT_FIELDS:
                raise ValueError(f"no column {column!r}; the record has {columns}{table_hint}")
        raise ValueError(
            f"no 'prompt', 'messages', 'conversations', 'instruction' or 'text'; the record has {columns}; name the "
            f"prompt's column, with --column user=COLUMN for a question in a chat, or --column prompt=COLUMN for "
            f"messages or a text to continue{table_hint}"
        )
