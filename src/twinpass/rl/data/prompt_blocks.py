"""One pass over the sources of prompts: each record is checked and tokenised, and a stream is cut into blocks."""

import hashlib
import json
import logging
from array import array
from collections.abc import Mapping, Sequence
from datetime import date, time, timedelta
from numbers import Number
from typing import Any, NamedTuple

from ...train.data.blocks import BLOCK_CHARACTERS, read_records
from ...train.data.files import RawRecord, has_surrogate
from ...train.data.loader import choose_held_out
from ...train.data.report import DataReport
from ...train.data.shapes import MAX_CHARACTERS
from ...train.data.sources import Source
from ..episodes import Prompt
from ..sampling.conversations import PromptRenderer
from .prompt_records import PromptRecord, PromptRecordReader

logger = logging.getLogger(__name__)

BLOCK_PROMPTS = 1 << 16  # a stream's block ends at these, or at `BLOCK_CHARACTERS`
_MAX_BAD_RECORDS = 100  # that are counted before the data is refused
_PROGRESS_EVERY = 50_000  # prompts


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

    examples: list[StoredPrompt]
    held_out: list[StoredPrompt]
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
        render: PromptRenderer,
        report: DataReport,
        *,
        limits: PromptLimits,
        named_columns: Mapping[str, str],
        system: str | None,
        is_streamed: bool,
    ) -> None:
        self._render = render
        self._report = report
        self._limits = limits
        self._reader = PromptRecordReader(named_columns, report, system)
        self._is_streamed = is_streamed
        self._records = read_records(sources, is_streamed)
        self._next_record = next(self._records, None)

    @property
    def fields_found(self) -> set[str]:
        """The fields whose named column some record has had."""
        return self._reader.fields_found

    def skip_block(self) -> None:
        """Pass over a block. It is read all the same, since where it ends depends on the prompts that are dropped."""
        self.read_block()

    def read_block(self, held_out_share: float = 0, seed: int = 0) -> PromptBlock:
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
        held_out_indices = choose_held_out(len(prompts), held_out_share, seed)
        return PromptBlock(
            examples=[prompt for index, prompt in enumerate(prompts) if index not in held_out_indices],
            held_out=[prompts[index] for index in sorted(held_out_indices)],
            column_names=list(dict.fromkeys(name for prompt in prompts for name in prompt.record.columns)),
            digest=digest.hexdigest(),
            is_last=self._next_record is None,
        )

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
        for omission in self._render.omissions(record.content, record.template_kwargs):
            report.count(omission, raw_record.location)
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
