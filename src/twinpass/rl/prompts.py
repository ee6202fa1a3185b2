"""The prompts of a run, as the RL loop sees them."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..train.data.loader import choose_held_out
from ..train.data.report import DataReport, counted, listed
from ..train.data.sources import Source, open_sources
from ..train.data.training_data import open_eval_sources, training_options
from ..train.settings import Settings
from .episodes import Prompt
from .prompt_blocks import PromptBlock, PromptBlockReader, PromptLimits, Render, StoredPrompt

logger = logging.getLogger(__name__)


class _PromptCursor(NamedTuple):
    """The place of a prompt in the endless order."""

    epoch: int = 0
    block: int = 0
    position: int = 0  # in the block's shuffled order
    digest: str = ""  # of the block, once a prompt has been taken from it


class PromptData:
    """Batches of prompts in an order that depends on the seed alone, and the prompts to evaluate on.

    `render` gives the token ids of a prompt. One with more than `max_prompt_tokens` is dropped, since a prompt that is
    cut asks something else. `vocab_size` is the model's, which may lack some of the tokenizer's added tokens.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        render: Render,
        *,
        max_prompt_tokens: int,
        vocab_size: int | None = None,
    ) -> None:
        self._settings = settings
        self._render = render
        self._limits = PromptLimits(max_prompt_tokens, vocab_size)
        self._report = DataReport()
        self._eval_report = DataReport()
        self._sources = open_sources(settings.data, training_options(settings), self._report)
        block, self._eval_block = self._read_first_blocks()
        self._first_block, self._held_out = self._hold_out(block)

        eval_columns = self._eval_block.column_names if self._eval_block else []
        self.column_names = list(dict.fromkeys([*block.column_names, *eval_columns]))  # that the rewards get
        self.has_conversations = any(not isinstance(prompt.record.content, str) for prompt in block.prompts)
        # The same records have the same fingerprint in every file format. Of a stream it covers the first block.
        self.fingerprint = block.digest
        self.eval_fingerprint = self._eval_block.digest if self._eval_block else ""
        # In tokens. Any later prompt of a stream may reach the limit.
        longest_read = max(len(prompt.token_ids) for prompt in (*block.prompts, *self._held_out))
        self.longest_prompt = longest_read if block.is_last else max_prompt_tokens
        self._note_likely_mistakes(tokenizer)
        if settings.quiet or not logger.isEnabledFor(logging.INFO):  # nobody will see the summary
            for line in (*self._report.warnings(), *self._eval_report.warnings()):
                logger.warning("%s", line)
        self._cursor = _PromptCursor()
        self._order = self._prompts_from(self._cursor)

    def next_batch(self, batch_size: int) -> list[Prompt]:
        """Return the next prompts. In a run with `epochs`, the last batch of each epoch may have as few as one."""
        batch: list[Prompt] = []
        epoch = self._cursor.epoch
        while len(batch) < batch_size and (self._settings.epochs is None or self._cursor.epoch == epoch):
            prompt, self._cursor = next(self._order)
            batch.append(prompt)
        return batch

    @property
    def cursor(self) -> dict[str, Any]:
        """Where the next batch begins, ready for JSON."""
        return self._cursor._asdict()

    def seek(self, cursor: dict[str, Any]) -> None:
        """Make the next batch begin at a place that `cursor` has given."""
        self._cursor = _PromptCursor(**cursor)
        self._order = self._prompts_from(self._cursor)

    @property
    def epoch(self) -> float:
        """The passes over the data so far. Of a stream, whose length is not known, only whole ones count."""
        share = self._cursor.position / len(self._first_block.prompts) if self._first_block.is_last else 0
        return self._cursor.epoch + share

    def count_steps(self, epochs: float, batch_size: int) -> int:
        """Return how many batches the first `epochs` passes over the data come to."""
        steps_per_epoch = math.ceil(len(self._first_block.prompts) / batch_size)
        return max(math.ceil(round(epochs * steps_per_epoch, 9)), 1)  # 1.1 * 10 exceeds 11

    def prompts(self) -> Iterator[Prompt]:
        """Yield the prompts to train on, in the data's order. Of a stream these are the first block's."""
        return (prompt.to_prompt(self.column_names) for prompt in self._first_block.prompts)

    def held_out_prompts(self, max_prompts: int | None = None) -> list[Prompt]:
        """Return the prompts to evaluate on: all the evaluation data, or up to `max_prompts` of the held-out share."""
        prompts = self._held_out
        if self._eval_block is None and max_prompts is not None and len(prompts) > max_prompts:
            logger.info("An evaluation reads %d of the %d held-out prompts.", max_prompts, len(prompts))
            # They are spread out, since data is often sorted by subject or difficulty.
            prompts = [prompts[index * len(prompts) // max_prompts] for index in range(max_prompts)]
        return [prompt.to_prompt(self.column_names) for prompt in prompts]

    def summary(self) -> str:
        """Return a few lines on what was read, and on all that is dropped or not used."""
        lines = _report_lines(self._report)
        if self.column_names:
            lines.append(f"Columns for the rewards: {listed(self.column_names)}.")
        if self._eval_block is None:
            lines.append(f"Held out: {counted(len(self._held_out), 'prompt')}.")
        else:
            lines += ["For evaluation:", *(f"  {line}" for line in _report_lines(self._eval_report))]
        return "\n".join(lines)

    def close(self) -> None:
        """Free the prompts, and close a stream that is being read."""
        del self._order, self._first_block, self._eval_block, self._held_out

    def _block_reader(self, sources: Sequence[Source], report: DataReport) -> PromptBlockReader:
        return PromptBlockReader(
            sources,
            self._render,
            report,
            limits=self._limits,
            named_columns=self._settings.column,
            may_stream=self._settings.epochs is None,
        )

    def _read_first_blocks(self) -> tuple[PromptBlock, PromptBlock | None]:
        """Return the first block of the training data, and that of the evaluation data if there is any."""
        eval_sources = open_eval_sources(self._settings, self._eval_report)
        reader = self._block_reader(self._sources, self._report)
        block = reader.read_block()
        self._check_lengths(block, self._report, "the data")
        if not block.is_last:
            self._report.note(
                "The data is streamed and shuffled in blocks, and these counts are of the first. With epochs in place "
                "of steps it is read whole."
            )
        fields_found = set(reader.fields_found)
        eval_block = None
        if eval_sources:
            reader = self._block_reader(eval_sources, self._eval_report)
            eval_block = reader.read_block()
            self._check_lengths(eval_block, self._eval_report, "the evaluation data")
            fields_found |= reader.fields_found
            if not eval_block.is_last:
                self._eval_report.note("Left out: the rest of the stream.")
            if missing := [name for name in block.column_names if name not in eval_block.column_names]:
                self._eval_report.note(f"The rewards get None for the columns that it lacks: {listed(missing)}.")
        for field, column in self._settings.column.items():
            if field not in fields_found:
                raise ValueError(f"no record has the column {column!r}, which was named for {field!r}")
        return block, eval_block

    def _check_lengths(self, block: PromptBlock, report: DataReport, name: str) -> None:
        """Note what would keep the prompts that are too long, and raise `ValueError` if no prompt is left."""
        excess = report.longest - self._limits.max_tokens
        if excess > 0:
            report.note(
                f"The longest prompt has {counted(report.longest, 'token')}; to keep it, raise seq_len or lower "
                f"max_tokens by {excess:,}."
            )
        if not block.prompts:
            raise ValueError(" ".join([f"{name} has no prompts to use.", *report.omissions(), *report.notes]))

    def _hold_out(self, block: PromptBlock) -> tuple[PromptBlock, list[StoredPrompt]]:
        """Return the first block without its held-out prompts, and the prompts to evaluate on."""
        if self._eval_block is not None:
            return block, self._eval_block.prompts
        indices = choose_held_out(len(block.prompts), self._settings.held_out, self._settings.seed)
        kept = [prompt for index, prompt in enumerate(block.prompts) if index not in indices]
        return block._replace(prompts=kept), [block.prompts[index] for index in sorted(indices)]

    def _note_likely_mistakes(self, tokenizer: Any) -> None:
        prompts = self._first_block.prompts
        texts = [prompt.record.content for prompt in prompts if isinstance(prompt.record.content, str)]
        # A text with special tokens has been through the template already.
        if texts and tokenizer.chat_template and not any(token in texts[0] for token in tokenizer.get_added_vocab()):
            field = "text" if "text" in self._report.records_by_shape else "prompt"
            self._report.note(
                "A prompt that is a string is continued without the chat template. To ask it in a chat, name its "
                f"column: --column user={self._settings.column.get(field, field)}"
            )
        held_out_tokens = {prompt.token_ids.tobytes() for prompt in self._held_out}
        repeated_tokens = held_out_tokens.intersection(prompt.token_ids.tobytes() for prompt in prompts)
        if repeated_tokens:
            self._report.note(
                f"The run also trains on {len(repeated_tokens):,} of the {len(held_out_tokens):,} different prompts "
                "that it evaluates on."
            )

    def _prompts_from(self, start: _PromptCursor) -> Iterator[tuple[Prompt, _PromptCursor]]:
        """Yield the prompts from `start` on, epoch after epoch, each with the place of the one after it."""
        for epoch in count(start.epoch):
            for block_index, block in enumerate(self._blocks()):
                if block_index < start.block:
                    continue
                if start.digest not in ("", block.digest):
                    break
                column_names = list(dict.fromkeys([*self.column_names, *block.column_names]))
                order = np.random.default_rng([self._settings.seed, epoch, block_index]).permutation(len(block.prompts))
                for position in range(start.position, len(order)):
                    following = _PromptCursor(epoch, block_index, position + 1, block.digest)
                    if block.is_last and following.position == len(order):
                        following = _PromptCursor(epoch + 1, digest=self._first_block.digest)
                    yield block.prompts[order[position]].to_prompt(column_names), following
                start = _PromptCursor()  # so every later block begins at its start
            if start.digest:  # its block is gone or has changed
                raise ValueError("the data has changed since the checkpoint; restore it, or start another run")

    def _blocks(self) -> Iterator[PromptBlock]:
        """Yield the blocks of one epoch. Those after the first are read anew, and their omissions logged."""
        block = self._first_block
        yield block
        if block.is_last:
            return
        report = DataReport()
        reader = self._block_reader(self._sources, report)
        reader.read_block()
        while not block.is_last:
            block = reader.read_block()
            for line in report.warnings():
                logger.warning("Further on in the stream: %s", line)
            yield block


def _report_lines(report: DataReport) -> list[str]:
    prompts = f"{counted(report.num_examples, 'prompt')} with {counted(report.num_tokens, 'token')}."
    return [report.records_line(), prompts, *report.omissions(), *report.notes]
