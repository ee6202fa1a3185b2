"""What a step returns beside tokens: logprobs of sampled tokens, logprobs of prompts, and hidden states.

Each readout names the rows that it needs before the step, starts their copy to the host after the step's kernels, and
delivers them to their sequences once the step is done.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ...models import CausalLM
from ..execution.input_buffer import Arrays, InputBuffer
from ..scheduling.request import Logprobs, Request
from ..scheduling.scheduler import Chunk, Step


def start_copy_to_host(tensor: Tensor) -> Tensor:
    """Start a copy into pinned memory, which is ready when the step is."""
    return tensor.to("cpu", non_blocking=True)


class LogprobTensors(NamedTuple):
    """The logprobs of some rows' tokens, and of the k likeliest ids in each row."""

    values: Tensor  # [rows]
    top_values: Tensor  # [rows, k]
    top_ids: Tensor  # [rows, k]

    @classmethod
    def compute(
        cls, model: CausalLM, logits: Tensor, token_ids: Tensor, temperatures: Tensor, k: int
    ) -> "LogprobTensors":
        """Score `token_ids[rows]` under `logits[rows, vocabulary]`."""
        # How topk orders equal logits depends on k and on the number of rows.
        ranked = logits.sort(dim=1, descending=True, stable=True) if model.exact and k else logits.topk(k)
        ids = torch.cat([token_ids.long()[:, None], ranked.indices[:, :k]], 1)
        logprobs = ops.logprobs(logits, ids, temperatures, backend=model.backend)
        return cls(logprobs[:, 0].contiguous(), logprobs[:, 1:].contiguous(), ids[:, 1:].contiguous())

    def append_to(self, logprobs: Logprobs, rows: slice, k: int) -> None:
        """Add these rows, with their first k alternatives, to a prompt's logprobs."""
        logprobs.values += self.values[rows].tolist()
        alternatives = zip(self.top_ids[rows, :k].tolist(), self.top_values[rows, :k].tolist(), strict=True)
        logprobs.top += [dict(zip(ids, values, strict=True)) for ids, values in alternatives]


class HiddenStatesToHost(dict[int, Tensor]):
    """Hidden states by layer. Storing `[T, ...]` starts a copy of the wanted `rows` to the host, and keeps that alone.

    So the device need not hold every layer's states of a long prompt at once.
    """

    def __init__(self, rows: Tensor | slice) -> None:
        super().__init__()
        self._rows = rows

    def __setitem__(self, layer: int, states: Tensor) -> None:
        super().__setitem__(layer, start_copy_to_host(_mean_of_streams(states[self._rows])))


class Readouts:
    """The readouts of one step. With `tempered`, logprobs are taken at each request's temperature and not at 1."""

    def __init__(self, step: Step, model: CausalLM, tempered: bool) -> None:
        self.arrays: Arrays = {}  # to upload with the step
        self.hidden_layers: set[int] = set()  # that the decoder must keep
        self._step = step
        self._model = model
        self._tempered = tempered
        self._scored_chunks: list[Chunk] = []  # whose sampled tokens are scored
        self._prompt_chunks: list[tuple[Chunk, range]] = []  # with the positions whose next prompt token is scored
        self._hidden_chunks: list[Chunk] = []
        self._plan_sampled_logprobs()
        self._plan_prompt_logprobs_and_hidden_states()

    @property
    def needs_every_row(self) -> bool:
        """Whether the decoder must return more than each chunk's last row."""
        return bool(self._prompt_chunks or self._hidden_chunks)

    def receive_hidden_states(self, inputs: InputBuffer) -> HiddenStatesToHost:
        """Return the dict in which the states of each of `hidden_layers` must be stored, once the step is uploaded."""
        rows = inputs["hidden_rows"] if "hidden_rows" in inputs else slice(self._step.num_tokens)
        self._hidden_states = HiddenStatesToHost(rows)
        return self._hidden_states

    def launch_for_prompts(self, hidden: Tensor, inputs: InputBuffer) -> None:
        """Launch the scoring of prompt tokens, on the final `hidden[T, hidden]`."""
        if self._prompt_chunks:
            self._score_prompts(hidden, inputs)

    def launch_for_sampled_tokens(self, logits: Tensor, inputs: InputBuffer) -> None:
        """Launch the scoring of the sampled tokens, which the sampler has left at the start of the input buffer."""
        if not self._scored_chunks:
            return
        rows = inputs["scored_rows"]
        k = max(chunk.sequence.request.params.logprobs or 0 for chunk in self._scored_chunks)
        scores = LogprobTensors.compute(self._model, logits[rows], inputs.data[rows], inputs["scored_temperatures"], k)
        self._sampled_logprobs = LogprobTensors(*map(start_copy_to_host, scores))

    def deliver(self) -> None:
        """Give each sequence its results, before it takes the step's token. One that has finished gets nothing."""
        self._deliver_sampled_logprobs()
        self._deliver_prompt_logprobs()
        if self._hidden_chunks:
            self._deliver_hidden_states()

    def _temperature(self, request: Request) -> float:
        return request.temperature if self._tempered else 1.0

    def _plan_sampled_logprobs(self) -> None:
        chunks = self._step.sampling_chunks
        rows = [row for row, chunk in enumerate(chunks) if chunk.sequence.logprobs is not None]
        if rows:
            self._scored_chunks = [chunks[row] for row in rows]
            temperatures = [self._temperature(chunk.sequence.request) for chunk in self._scored_chunks]
            self.arrays["scored_rows"] = np.array(rows)
            self.arrays["scored_temperatures"] = np.array(temperatures, np.float32)

    def _plan_prompt_logprobs_and_hidden_states(self) -> None:
        hidden_rows: list[range] = []
        prompt_rows: list[int] = []
        next_token_ids: list[int] = []
        temperatures: list[float] = []
        for first_row, chunk in _with_first_rows(self._step.chunks):
            request = chunk.sequence.request
            if request.hidden_layers:
                self._hidden_chunks.append(chunk)
                self.hidden_layers.update(request.hidden_layers)
                hidden_rows.append(range(first_row, first_row + chunk.size))
            if request.prompt_logprobs is None:
                continue
            first_unscored = max(chunk.start, len(request.prompt_logprobs.values))
            positions = range(first_unscored, min(chunk.start + chunk.size, len(request.prompt) - 1))
            if positions:
                self._prompt_chunks.append((chunk, positions))
                row_offset = first_row - chunk.start
                prompt_rows += range(positions.start + row_offset, positions.stop + row_offset)
                next_token_ids += request.prompt[positions.start + 1 : positions.stop + 1]
                temperatures += [self._temperature(request)] * len(positions)
        if prompt_rows:
            self.arrays["prompt_rows"] = np.array(prompt_rows)
            self.arrays["prompt_next_token_ids"] = np.array(next_token_ids)
            self.arrays["prompt_temperatures"] = np.array(temperatures, np.float32)
        if 0 < len(self._hidden_chunks) < len(self._step.chunks):
            self.arrays["hidden_rows"] = np.array([row for rows in hidden_rows for row in rows])

    def _score_prompts(self, hidden: Tensor, inputs: InputBuffer) -> None:
        """Form the logits a piece at a time, since those of a long prompt would take gigabytes."""
        model = self._model
        k = max(chunk.sequence.request.params.prompt_logprobs or 0 for chunk, _ in self._prompt_chunks)
        pieces = zip(
            inputs["prompt_rows"].split(model.rows_at_once),
            inputs["prompt_next_token_ids"].split(model.rows_at_once),
            inputs["prompt_temperatures"].split(model.rows_at_once),
            strict=True,
        )
        needs_ranks = any(chunk.sequence.request.ranks_prompt for chunk, _ in self._prompt_chunks)
        scores = []
        ranks = []
        for rows, token_ids, temperatures in pieces:
            logits = model.logits(hidden[rows])
            scores.append(LogprobTensors.compute(model, logits, token_ids, temperatures, k))
            if needs_ranks:
                ranks.append(_ranks_overwriting_logits(logits, token_ids))
            del logits  # before the next piece's are formed
        columns = (start_copy_to_host(torch.cat(column)) for column in zip(*scores, strict=True))
        self._prompt_logprobs = LogprobTensors(*columns)
        if needs_ranks:
            self._prompt_ranks = start_copy_to_host(torch.cat(ranks))

    def _deliver_sampled_logprobs(self) -> None:
        if not self._scored_chunks:
            return
        # Each tensor is read once, since slicing it for every row of a large batch takes the host milliseconds.
        columns = [tensor.tolist() for tensor in self._sampled_logprobs]
        for chunk, value, top_values, top_ids in zip(self._scored_chunks, *columns, strict=True):
            sequence = chunk.sequence
            if not sequence.finish_reason and sequence.logprobs is not None:
                k = sequence.request.params.logprobs or 0
                sequence.logprobs.values.append(value)
                sequence.logprobs.top.append(dict(zip(top_ids[:k], top_values[:k], strict=True)))

    def _deliver_prompt_logprobs(self) -> None:
        first_row = 0
        for chunk, positions in self._prompt_chunks:
            request = chunk.sequence.request
            if not chunk.sequence.finish_reason and request.prompt_logprobs is not None:
                # The step before this one may have delivered some of these positions since this one was planned.
                num_delivered = len(request.prompt_logprobs.values) - positions.start
                rows = slice(first_row + num_delivered, first_row + len(positions))
                self._prompt_logprobs.append_to(request.prompt_logprobs, rows, request.params.prompt_logprobs or 0)
                if request.ranks_prompt:
                    request.prompt_logprobs.ranks += self._prompt_ranks[rows].tolist()
            first_row += len(positions)

    def _deliver_hidden_states(self) -> None:
        as_bytes = {layer: rows.view(torch.uint8).numpy() for layer, rows in self._hidden_states.items()}
        row_bytes = next(iter(as_bytes.values())).shape[1]
        flat = {layer: rows.data.cast("B") for layer, rows in as_bytes.items()}
        for first_row, chunk in _with_first_rows(self._hidden_chunks):
            sequence = chunk.sequence
            if not sequence.finish_reason:
                span = slice(first_row * row_bytes, (first_row + chunk.size) * row_bytes)
                rows = {layer: flat[layer][span] for layer in sequence.request.hidden_layers}
                sequence.record_hidden_states(chunk.start, chunk.size, rows)


def _ranks_overwriting_logits(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Return the rank of each of `token_ids[rows]` in `logits[rows, vocabulary]`, where the likeliest has rank 1.

    The comparison is made in place and summed as floats, so that it takes no memory beside the logits.
    """
    is_likelier = logits.gt_(logits.gather(1, token_ids.long()[:, None]))
    return is_likelier.sum(1, dtype=torch.float32).long() + 1


def _mean_of_streams(states: Tensor) -> Tensor:
    """Return `[T, hidden]`. With hyper-connections, the hidden state of `[T, streams, hidden]` is the streams' mean."""
    return (states.mean(1) if states.ndim == 3 else states).contiguous()


def _with_first_rows(chunks: list[Chunk]) -> Iterator[tuple[int, Chunk]]:
    """Yield each chunk with the row at which it begins when these chunks are laid end to end."""
    row = 0
    for chunk in chunks:
        yield row, chunk
        row += chunk.size
