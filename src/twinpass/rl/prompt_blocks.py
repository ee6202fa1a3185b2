"""One pass over the sources of prompts: each record is checked and tokenised, and a stream is cut into blocks."""

import hashlib
import json
import logging
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from itertools import chain, zip_longest
from numbers import Number
from typing import Any, NamedTuple

from ..train.data.files import RawRecord, has_surrogate
from ..train.data.report import DataReport
from ..train.data.shapes import MAX_CHARACTERS
from ..train.data.sources import Source
from .episodes import Prompt
from .prompt_records import PromptRecord, PromptRecordReader

logger = logging.getLogger(__name__)

# A stream's block ends at the first of these.
BLOCK_PROMPTS = 1 << 16
BLOCK_CHARACTERS = 1 << 26
_MAX_BAD_RECORDS = 100  # that are counted before the data is refused
_PROGRESS_EVERY = 50_000  # prompts

Render = Callable[[Any, Mapping[str, Any] | None], list[int]]  # from a prompt's content and template arguments


class StoredPrompt(NamedTuple):
    """A tokenised record. An array holds the ids in a ninth of a list's memory."""

    record: PromptRecord
    token_ids: "array[int]"
    location: str

    def to_prompt(self, column_names: Sequence[str]) -> Prompt:
        """Return the prompt, with None for each of the data's columns that its record lacks."""
        return Prompt(
            content=self.record.content,
            token_ids=self.token_ids.tolist(),
            columns=dict.fromkeys(column_names) | self.record.columns,
            location=self.location,
            template_kwargs=self.record.template_kwargs,
        )


class PromptBlock(NamedTuple):
    """Prompts that are shuffled together. All the data is one block, unless it is streamed."""

    prompts: list[StoredPrompt]
    column_names: list[str]
    digest: str  # of the prompts and their columns
    is_last: bool


class PromptLimits(NamedTuple):
    """What the model can take."""

    max_tokens: int  # of a prompt
    vocab_size: int | None


class PromptBlockReader:
    """Reads the sources once, and counts in `report` all that it leaves out."""

    def __init__(
        self,
        sources: Sequence[Source],
        render: Render,
        report: DataReport,
        *,
        limits: PromptLimits,
        named_columns: Mapping[str, str],
        may_stream: bool,
    ) -> None:
        self._render = render
        self._report = report
        self._limits = limits
        self._reader = PromptRecordReader(named_columns, report)
        self._is_streamed = may_stream and any(source.is_streamed for source in sources)
        passes = [source.read() for source in sources]
        if self._is_streamed:  # a stream may never end, so the sources take turns
            passes = [filter(None, chain.from_iterable(zip_longest(*passes)))]
        self._records: Iterator[RawRecord] = chain.from_iterable(passes)
        self._next_record = next(self._records, None)

    @property
    def fields_found(self) -> set[str]:
        """The fields whose named column some record has had."""
        return self._reader.fields_found

    def read_block(self) -> PromptBlock:
        """Return the next block, or raise a `ValueError` that counts and names its bad records."""
        prompts: list[StoredPrompt] = []
        problems: list[tuple[str, str]] = []  # each a location and what is wrong there
        digest = hashlib.sha256()
        num_records = 0
        num_characters = 0
        while (raw_record := self._next_record) is not None and len(problems) < _MAX_BAD_RECORDS:
            if self._is_streamed and (num_records >= BLOCK_PROMPTS or num_characters >= BLOCK_CHARACTERS):
                break
            try:
                prompt = self._read_prompt(raw_record)
                serialised = json.dumps(_canonical(prompt.record)) if prompt else ""
            except (ValueError, TypeError, RecursionError) as error:
                problems.append((raw_record.location, str(error)))
            else:
                prompts += [prompt] if prompt else []
                digest.update(serialised.encode())
                num_characters += len(serialised)
            num_records += 1
            if num_records % _PROGRESS_EVERY == 0:
                logger.info("Tokenised up to %s", raw_record.location)
            self._next_record = next(self._records, None)
        if problems:
            raise ValueError(_describe_problems(problems))
        column_names = list(dict.fromkeys(name for prompt in prompts for name in prompt.record.columns))
        return PromptBlock(prompts, column_names, digest.hexdigest(), is_last=self._next_record is None)

    def _read_prompt(self, raw_record: RawRecord) -> StoredPrompt | None:
        """Return a record's prompt with its tokens, or None if it is empty or too long."""
        record = self._reader.read(raw_record)
        if record is None:
            return None
        text = record.content
        if not isinstance(text, str):
            text = json.dumps(_canonical(text), ensure_ascii=False)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"{len(text):,} characters exceed a prompt's {MAX_CHARACTERS:,}; shorten it")
        if has_surrogate(text):
            raise ValueError("the prompt holds half of a surrogate pair, which is no character")

        token_ids = self._render(record.content, record.template_kwargs)
        report = self._report
        max_tokens, vocab_size = self._limits
        report.longest = max(report.longest, len(token_ids))
        if not token_ids:
            report.count("Dropped, the prompt is empty", raw_record.location)
            return None
        if len(token_ids) > max_tokens:
            report.count(f"Dropped, the prompt has more than {max_tokens:,} tokens", raw_record.location)
            return None
        if vocab_size is not None and max(token_ids) >= vocab_size:
            raise ValueError(
                f"the prompt has a token with the id {max(token_ids)}, and the model's ids end at {vocab_size - 1}; "
                "remove it, or name a tokenizer that fits"
            )
        report.num_examples += 1
        report.num_tokens += len(token_ids)
        return StoredPrompt(record, array("i", token_ids), raw_record.location)


def _describe_problems(problems: list[tuple[str, str]]) -> str:
    (location, reason), *others = problems
    if not others:
        return f"{location}: {reason}"
    count = f"At least {len(problems)}" if len(problems) == _MAX_BAD_RECORDS else len(problems)
    return f"{location}: {reason}. {count} records are bad, and the next is at {others[0][0]}"


def _canonical(value: Any) -> Any:
    """Return a value in a form that JSON can hold, and that is the same in every process and from every format.

    Keys are sorted and nulls left out, since Arrow changes the order of keys and adds nulls.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        items = [(str(key), _canonical(item)) for key, item in value.items() if item is not None]
        return dict(sorted(items, key=lambda item: item[0]))
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if hasattr(value, "tolist"):
        return _canonical(value.tolist())
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, Number | date | time | timedelta):
        return str(value)
    return type(value).__name__  # another object's text may hold its address
