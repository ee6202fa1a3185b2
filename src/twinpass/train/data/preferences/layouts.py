"""The layouts in which datasets keep a preference pair, and the document that each stands for."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ....chat import STANDARD_ROLES, normalise_messages
from ....chat.messages import Message
from ..conversations import (
    SHAREGPT_ROLES,
    Conversation,
    find_doubts,
    from_sharegpt,
    is_sharegpt,
    parse_cell,
    read_template_kwargs,
    read_tools,
    respell,
    to_message_list,
    wrap_bare_tools,
)
from ..files import RawRecord, parse_json
from ..prefixes import common_prefix_length
from ..report import BLANK, listed
from ..shapes import (
    MESSAGES_IN_A_STRING,
    OPENAI_SIDES,
    SIDES,
    Content,
    ConversationPair,
    DocumentReader,
    RecordFields,
    TextPair,
    is_blank,
    read_alpaca_prompt,
)

SAME_SIDES = "Dropped, 'chosen' and 'rejected' are the same"
_EMPTY_PROMPT = "Dropped, the prompt is empty"
# The fields that can hold the prompt. A record that has several is read by the first, unless another was named.
_PROMPT_FIELDS = ("prompt", "question", "instruction", "input", "messages", "conversations", "user")
_ALPACA_FIELDS = ("instruction", "input")
_LIST_FIELDS = ("messages", "conversations")
_PYTHON_MESSAGE = re.compile(r"\s*\[?\s*\{'(role|content|from)': '")  # as pandas writes a list or a dict into a cell
_OBJECT_START = re.compile(r"\s*\[?\s*\{")


class _PairDropped(Exception):
    """A record is sound, and can teach nothing. The message is the report's words for it."""


class PairReader(DocumentReader):
    """Makes a preference pair of each record, and counts all that it leaves out."""

    known_fields = (*SIDES, *_PROMPT_FIELDS, "system", "history", "tools", "chat_template_kwargs")

    def _read_content(self, record: RawRecord) -> Content | None:
        is_openai = isinstance(record.fields, Mapping) and OPENAI_SIDES.keys() <= record.fields.keys()
        if is_openai and self._named_columns.keys().isdisjoint(SIDES):
            record = _from_openai(record)
        return super()._read_content(record)

    def _read_fields(self, fields: RecordFields) -> Content | None:
        try:
            return self._read_pair(fields)
        except _PairDropped as dropped:
            self._report.count(str(dropped), fields.record.location)
            return None

    def _read_pair(self, fields: RecordFields) -> TextPair | ConversationPair:
        if not all(map(fields.has, SIDES)):
            raise _PairDropped(self._explain_missing_side(fields))
        prompt_fields = _find_prompt_fields(fields)
        prompt_field = next(filter(fields.has, prompt_fields), None)
        has_messages = any(_holds_messages(fields.peek(field)) for field in ("prompt", *SIDES))
        if has_messages or prompt_field not in (None, "prompt"):
            return self._read_conversations(fields, prompt_field)
        return self._read_texts(fields, prompt_field)

    def _read_texts(self, fields: RecordFields, prompt_field: str | None) -> TextPair:
        """Read two strings that continue the prompt, or that begin with it if the record has none."""
        chosen = fields.take_string("chosen")
        rejected = fields.take_string("rejected")
        if chosen == rejected:
            raise _PairDropped(SAME_SIDES)
        if prompt_field is not None:
            prompt = fields.take_string(prompt_field)
            if chosen.startswith(prompt) and rejected.startswith(prompt):
                self._report.count("Kept, both sides begin by repeating the prompt", fields.record.location)
            self._report.records_by_shape["text pairs"] += 1
            return TextPair(prompt, chosen, rejected)
        if _find_prompt_fields(fields):
            raise _PairDropped(_EMPTY_PROMPT)

        # Most tokenizers join a space to the word after it.
        prompt = chosen[: common_prefix_length([chosen, rejected])].removesuffix(" ")
        if not prompt:
            if any(isinstance(fields.record.fields[column], str) for column in fields.unused_columns()):
                raise _missing_prompt_error(fields)
            self._report.count("Kept, two texts with no prompt, which begin differently", fields.record.location)
        self._report.records_by_shape["text pairs with the prompt in both"] += 1
        return TextPair(prompt, chosen.removeprefix(prompt), rejected.removeprefix(prompt), is_prompt_implicit=True)

    def _read_conversations(self, fields: RecordFields, prompt_field: str | None) -> ConversationPair:
        """Read two conversations, each of which is given whole or as what follows the prompt."""
        sides = [_take_messages(fields, side, role="assistant") for side in SIDES]
        prompt = _take_prompt(fields, prompt_field, sides)
        if not prompt and any(side[0]["role"] == "assistant" and not _has_question(side) for side in sides):
            if _find_prompt_fields(fields):
                raise _PairDropped(_EMPTY_PROMPT)
            raise _missing_prompt_error(fields)
        chosen, rejected = (_with_system_prompt(fields, _join(prompt, side)) for side in sides)
        if chosen == rejected:
            raise _PairDropped(SAME_SIDES)

        num_shared = common_prefix_length([chosen, rejected])
        endings = [chosen[num_shared:], rejected[num_shared:]]
        for side, ending in zip(SIDES, endings, strict=True):
            if not any(message["role"] == "assistant" for message in ending):
                raise _PairDropped(f"Dropped, {fields.columns[side]!r} has no answer after the shared messages")
        if any(ending[0]["role"] != "assistant" for ending in endings):
            self._report.count("Kept, the two sides answer different prompts", fields.record.location)
        elif num_shared and chosen[num_shared - 1]["role"] == "assistant":
            self._report.count("Kept, the prompt already ends with an answer", fields.record.location)
        for doubt in dict.fromkeys([*find_doubts(chosen), *find_doubts(rejected)]):
            self._report.count(doubt, fields.record.location)

        tools = read_tools(fields.take("tools"), fields.record.from_arrow)
        if prompt_field == "conversations":
            tools = wrap_bare_tools(tools)
        template_kwargs = read_template_kwargs(fields.take("chat_template_kwargs"))
        shared = [
            {**message, "weight": 0} if message["role"] == "assistant" else message for message in chosen[:num_shared]
        ]
        self._report.records_by_shape["conversation pairs"] += 1
        return ConversationPair(*(Conversation(shared + ending, tools or None, template_kwargs) for ending in endings))

    def _explain_missing_side(self, fields: RecordFields) -> str:
        """Say why a record without both sides is left out. Raise `ValueError` if it lacks the column of one."""
        if all(map(is_blank, fields.record.fields.values())):
            return BLANK
        if all(side in fields.columns for side in SIDES):
            empty_side = next(side for side in SIDES if not fields.has(side))
            return f"Dropped, {fields.columns[empty_side]!r} is empty"
        raise self._columns_error(
            fields,
            lacked=" and ".join(repr(side) for side in SIDES if side not in fields.columns) + ", which DPO compares",
            remedy="name the columns, as in --column chosen=Better --column rejected=Worse, or if the data has one "
            "answer to each prompt, leave out --objective dpo",
        )


def _from_openai(record: RawRecord) -> RawRecord:
    """Return a record of OpenAI's fine-tuning API with its sides renamed, and its "input" unpacked."""
    entries = [
        (OPENAI_SIDES.get(column, column), value) for column, value in record.fields.items() if column != "input"
    ]
    if not is_blank(record.fields.get("input")):
        request = parse_cell(record.fields["input"], "input")
        entries += request.items() if isinstance(request, Mapping) else [("messages", request)]
    fields = dict(entries)
    if len(fields) < len(entries):
        raise ValueError("it has a side or a prompt both under OpenAI's name and under another; keep one of the two")
    return record._replace(fields=fields)


def _find_prompt_fields(fields: RecordFields) -> list[str]:
    """Return the fields in which to look for the record's prompt, in order. Their cells may be empty."""
    named = [field for field in _PROMPT_FIELDS if field in fields.named]
    return named or [field for field in _PROMPT_FIELDS if field in fields.columns]


def _missing_prompt_error(fields: RecordFields) -> ValueError:
    others = listed([f"{column!s:.60}" for column in fields.unused_columns()])
    return ValueError(
        f"no 'prompt', and 'chosen' and 'rejected' do not begin with one; beside them the record has {others}; name "
        "the prompt's column, as in --column user=Query for a chat, or --column prompt=Query for a text to continue"
    )


def _holds_messages(value: Any) -> bool:
    """Return whether a cell has one message or a list of them, and not a text. A text may well be other JSON."""
    if not isinstance(value, str):
        return isinstance(value, list | tuple | Mapping)
    if MESSAGES_IN_A_STRING.match(value) or _PYTHON_MESSAGE.match(value):
        return True
    if _OBJECT_START.match(value):
        with suppress(ValueError):
            parsed = parse_json(value)
            first = parsed[0] if isinstance(parsed, list) else parsed
            is_sharegpt_turn = str(first.get("from")) in SHAREGPT_ROLES and "value" in first
            is_message = first.get("role") in STANDARD_ROLES and ("content" in first or "tool_calls" in first)
            return is_sharegpt_turn or is_message
    return False


def _take_messages(fields: RecordFields, field: str, *, role: str) -> list[Message]:
    """Return a field's checked messages. A text is one message with this `role`."""
    column = fields.columns[field]
    if field not in _LIST_FIELDS and not _holds_messages(fields.peek(field)):
        return [{"role": role, "content": fields.take_string(field)}]
    value = fields.take(field)
    if isinstance(parsed := parse_cell(value, column), Mapping):
        value = [parsed]
    messages = to_message_list(value, column, fields.record, fields.report)
    try:
        return normalise_messages(list(map(respell, from_sharegpt(messages) if is_sharegpt(messages) else messages)))
    except ValueError as error:
        raise ValueError(f"in {column!r}, {error}") from None


def _take_prompt(fields: RecordFields, field: str | None, sides: list[list[Message]]) -> list[Message]:
    """Return the messages that precede the sides, which may repeat them. There are none if both sides are whole."""
    whole_sides = [side for side in sides if _has_question(side) and side[0]["role"] != "assistant"]
    if field is None:
        return whole_sides[0][:-1] if len(whole_sides) == 1 else []
    value = fields.peek(field)
    if len(whole_sides) == len(sides) and not (field == "prompt" and _holds_messages(value)):
        # UltraFeedback repeats the question as a string. One that says something else is counted as not used.
        if isinstance(value, str) and any(message["content"].strip() == value.strip() for message in sides[0]):
            fields.take(field)
        return []
    if field in _ALPACA_FIELDS:
        return normalise_messages(read_alpaca_prompt(fields))
    return _take_messages(fields, field, role="user")


def _has_question(messages: list[Message]) -> bool:
    return any(message["role"] == "user" for message in messages)


def _join(prompt: list[Message], side: list[Message]) -> list[Message]:
    """Return a side's whole conversation, with no message of the prompt in it twice."""
    if side[0]["role"] == "assistant" and side[: len(prompt)] != prompt:
        return prompt + side
    if all(message in side for message in prompt):
        return side
    overlaps = range(min(len(prompt), len(side)), -1, -1)
    num_repeated = next(size for size in overlaps if prompt[len(prompt) - size :] == side[:size])
    return prompt + side[num_repeated:]


def _with_system_prompt(fields: RecordFields, messages: list[Message]) -> list[Message]:
    if not fields.has("system") or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": fields.take_string("system")}, *messages]
