"""The prompts of a run, as the RL loop sees them."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any

from ...train.data.loader import shuffle_epoch
from ...train.data.packing import DataCursor
from ...train.data.report import DataReport, counted, listed
from ...train.data.run_data import RunData
from ...train.data.sources import Source
from ...train.settings import Settings
from ..episodes import Prompt
from ..sampling.conversations import PromptRenderer
from .prompt_blocks import PromptBlock, PromptBlockReader, PromptLimits

logger = logging.getLogger(__name__)

_MIN_STREAM_LIMIT = 1024  # the tokens that a later prompt of a stream may have, however short the first ones are


class PromptData(RunData[PromptBlock]):
    """Batches of prompts in an order that depends on the seed alone, and the prompts to evaluate on.

    `render` gives the token ids of a prompt. One with more than `max_prompt_tokens` is dropped, since a prompt that is
    cut asks something else. `vocab_size` is the model's, which may lack some of the tokenizer's added tokens.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        render: PromptRenderer,
        *,
        max_prompt_tokens: int,
        vocab_size: int | None = None,
    ) -> None:
        super().__init__(settings)
        self._render = render
        self._limits = PromptLimits(max_prompt_tokens, vocab_size)
        block = self._read_first_blocks()
        self._first_block = block
        self._held_out = block.held_out if self._eval_block is None else self._eval_block.examples
        self.num_held_out = len(block.held_out)  # which is 0 if there is evaluation data
        if not block.is_last and settings.seq_len is None:
            self._limit_later_prompts()

        eval_columns = self._eval_block.column_names if self._eval_block else []
        self.column_names = list(dict.fromkeys([*block.column_names, *eval_columns]))  # that the rewards get
        contents = (prompt.record.content for prompt in (*block.examples, *block.held_out))
        self.has_conversations = any(not isinstance(content, str) for content in contents)
        # The same records have the same fingerprint in every file format. Of a stream it covers the first block.
        self.fingerprint = block.digest
        self.eval_fingerprint = self._eval_block.digest if self._eval_block else ""
        # In tokens. Any later prompt of a stream may reach the limit.
        longest_read = max(len(prompt.token_ids) for prompt in (*block.examples, *self._held_out))
        self.longest_prompt = longest_read if block.is_last else max(longest_read, self._limits.max_tokens)
        self._note_likely_mistakes(tokenizer)
        self._warn_if_summary_is_unseen()
        self._cursor = DataCursor()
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
        self._cursor = DataCursor(**cursor)
        self._order = self._prompts_from(self._cursor)

    @property
    def epoch(self) -> float:
        """The passes over the data so far. Of a stream, whose length is not known, only whole ones count."""
        share = self._cursor.document / len(self._first_block.examples) if self._first_block.is_last else 0
        return self._cursor.epoch + share

    def count_steps(self, epochs: float, batch_size: int) -> int:
        """Return how many batches the first `epochs` passes over the data come to."""
        steps_per_epoch = math.ceil(len(self._first_block.examples) / batch_size)
        return max(math.ceil(round(epochs * steps_per_epoch, 9)), 1)  # 1.1 * 10 exceeds 11

    def prompts(self) -> Iterator[Prompt]:
        """Yield the prompts to train on, in the data's order. Of a stream these are the first block's."""
        return (prompt.to_prompt(self.column_names) for prompt in self._first_block.examples)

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
        held_out = counted(len(self._held_out), "prompt")
        return "\n".join([*lines, *self._evaluation_lines(held_out, _report_lines)])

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
            system=self._settings.system,
            is_streamed=self._is_streamed(sources),
        )

    def _check_block(self, block: PromptBlock, report: DataReport, name: str) -> None:
        """Note what would keep the prompts that are too long, and raise `ValueError` if no prompt is left."""
        excess = report.longest - self._limits.max_tokens
        if excess > 0:
            report.note(
                f"The longest prompt has {counted(report.longest, 'token')}; to keep it, raise seq_len or lower "
                f"max_tokens by {excess:,}."
            )
        if not block.examples:
            raise ValueError(" ".join([f"{name} has no prompts to use.", *report.omissions(), *report.notes]))

    def _limit_later_prompts(self) -> None:
        """Bound a stream's prompts by the first ones. The sampler is sized by the bound, and a context may be vast."""
        block = self._first_block
        longest = max(len(prompt.token_ids) for prompt in (*block.examples, *block.held_out))
        max_tokens = max(2 * longest, _MIN_STREAM_LIMIT)
        if max_tokens < self._limits.max_tokens:
            self._limits = self._limits._replace(max_tokens=max_tokens)
            self._report.note(
                f"A later prompt of more than {max_tokens:,} tokens will be dropped; seq_len sets another limit."
            )

    def _note_likely_mistakes(self, tokenizer: Any) -> None:
        prompts = self._first_block.examples
        texts = [prompt.record.content for prompt in prompts if isinstance(prompt.record.content, str)]
        # A text with special tokens has been through the template already.
        if texts and tokenizer.chat_template and not any(token in texts[0] for token in tokenizer.get_added_vocab()):
            field = "text" if "text" in self._report.records_by_shape else "prompt"
            self._report.note(
                "A prompt that is a string is continued without the chat template. To ask it in a chat, name its "
                f"column: --column user={self._settings.column.get(field, field)}"
            )
        if self._eval_block is not None:
            missing = [name for name in self.column_names if name not in self._eval_block.column_names]
            if missing:
                self._eval_report.note(f"The rewards get None for the columns that it lacks: {listed(missing)}.")
        held_out_tokens = {prompt.token_ids.tobytes() for prompt in self._held_out}
        repeated_tokens = held_out_tokens.intersection(prompt.token_ids.tobytes() for prompt in prompts)
        if repeated_tokens:
            self._report.note(
                f"The run also trains on {len(repeated_tokens):,} of the {len(held_out_tokens):,} different prompts "
                "that it evaluates on."
            )

    def _prompts_from(self, start: DataCursor) -> Iterator[tuple[Prompt, DataCursor]]:
        """Return the prompts from `start` on, epoch after epoch, each with the place of the one after it."""
        later_starts = (DataCursor(epoch) for epoch in count(start.epoch + 1))
        return chain.from_iterable(map(self._epoch_prompts, chain([start], later_starts)))

    def _epoch_prompts(self, start: DataCursor) -> Iterator[tuple[Prompt, DataCursor]]:
        later_blocks = () if self._first_block.is_last else self._read_later_blocks()
        for place, block, prompt in shuffle_epoch(chain([self._first_block], later_blocks), start, self._settings.seed):
            following = place._replace(document=place.document + 1)
            if block.is_last and following.document == len(block.examples):
                following = DataCursor(start.epoch + 1, digest=self._first_block.digest)
            yield prompt.to_prompt([*self.column_names, *block.column_names]), following


def _report_lines(report: DataReport) -> list[str]:
    prompts = f"{counted(report.num_examples, 'prompt')} with {counted(report.num_tokens, 'token')}."
    return [report.records_line(), prompts, *report.omissions(), *report.notes]
