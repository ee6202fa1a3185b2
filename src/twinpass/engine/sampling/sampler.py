"""Sampling a step's tokens on the device."""

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ..execution.input_buffer import Arrays, InputBuffer
from ..scheduling.request import NO_ROW, TokenSequence
from ..scheduling.scheduler import Step

_KEY_STRIDE = 0x9E3779B97F4A7C15  # odd, so the keys of a sequence's positions never repeat
_IN_PROMPT = 1  # what a token of the prompt sets in `token_counts`
_PER_OCCURRENCE = 2  # what each sampled token adds there


class Sampler:
    """Names the arrays that sampling needs before a step, and reads them from the input buffer afterwards.

    It leaves the sampled tokens at the start of that buffer, from where the next step embeds them.
    """

    def __init__(self, num_rows: int, vocab_size: int, inputs: InputBuffer, backend: str) -> None:
        self._vocab_size = vocab_size
        self._inputs = inputs
        self._backend = backend
        # In the row of each running sequence with a penalty, the tokens that it has seen, as `ops.penalize` takes them.
        self.token_counts = torch.empty(num_rows, vocab_size, dtype=torch.int32, device=inputs.data.device)

    def basic_arrays(self, step: Step, rows: int) -> Arrays:
        """Return the temperatures and random keys, padded to `rows`.

        A key depends on the sequence and the position alone, so a seed gives the same noise in any batch.
        """
        chunks = step.sampling_chunks
        padding = [0] * (rows - len(chunks))
        temperatures = [chunk.sequence.request.temperature for chunk in chunks]
        keys = [(chunk.sequence.rng_key + (chunk.start + chunk.size) * _KEY_STRIDE) % 2**64 for chunk in chunks]
        return {
            "temperatures": np.array(temperatures + padding, np.float32),
            "rng_keys": np.array(keys + padding, np.uint64).view(np.int32).reshape(-1, 2),
        }

    def filter_and_penalty_arrays(self, step: Step) -> Arrays:
        """Return the settings of the filters and of the penalties, each only if some sequence of the step has one."""
        sequences = [chunk.sequence for chunk in step.sampling_chunks]
        requests = [sequence.request for sequence in sequences]
        arrays: Arrays = {}
        if any(request.filtered for request in requests):
            arrays["top_k"] = np.array([min(request.params.top_k, self._vocab_size) for request in requests])
            arrays["top_p"] = np.array([request.params.top_p for request in requests])
            arrays["min_p"] = np.array([request.params.min_p for request in requests])
        if any(request.penalized for request in requests):
            rows = [sequence.sampler_row if sequence.request.penalized else NO_ROW for sequence in sequences]
            arrays["penalty_rows"] = np.array(rows)
            arrays["penalties"] = np.array([request.params.penalties for request in requests])
        return arrays

    def sample(self, logits: Tensor, new_to_sampler: list[TokenSequence]) -> Tensor:
        """Apply the penalties and filters to `logits[rows, vocabulary]`, and sample as `sample_unfiltered` does."""
        inputs = self._inputs
        has_penalties = "penalty_rows" in inputs
        if has_penalties:
            for sequence in new_to_sampler:
                if sequence.request.penalized:
                    self._count_history(sequence)
            logits = ops.penalize(
                logits, self.token_counts, inputs["penalty_rows"], inputs["penalties"], backend=self._backend
            )
        lowest_logits = None
        if "top_k" in inputs:
            temperatures = inputs["temperatures"][: len(logits)]
            lowest_logits = ops.cutoff(
                logits, temperatures, inputs["top_k"], inputs["top_p"], inputs["min_p"], backend=self._backend
            )
        token_ids = self._sample_above(logits, lowest_logits)
        if has_penalties:
            self._count_sampled(token_ids, inputs["penalty_rows"])
        return token_ids

    def sample_unfiltered(self, logits: Tensor) -> Tensor:
        """Return an int32 token for each row of `logits[rows, vocabulary]`, or -1 where they are not finite."""
        return self._sample_above(logits, None)

    def _sample_above(self, logits: Tensor, lowest_logits: Tensor | None) -> Tensor:
        rows = len(logits)
        temperatures = self._inputs["temperatures"][:rows]
        keys = self._inputs["rng_keys"][:rows]
        token_ids = ops.sample(logits, temperatures, keys, lowest_logits, backend=self._backend)
        # The next step embeds these before the host has seen a -1 among them.
        torch.clamp(token_ids, 0, self._vocab_size - 1, out=self._inputs.data[:rows])
        return token_ids

    def _count_history(self, sequence: TokenSequence) -> None:
        """Fill a sequence's row of token counts from its prompt and from what it has generated."""
        counts = torch.zeros(self._vocab_size, dtype=torch.int32, pin_memory=self.token_counts.is_cuda)
        counts.numpy()[sequence.request.prompt] = _IN_PROMPT
        np.add.at(counts.numpy(), np.array(sequence.generated_ids, np.int64), _PER_OCCURRENCE)
        self.token_counts[sequence.sampler_row].copy_(counts, non_blocking=True)

    def _count_sampled(self, token_ids: Tensor, rows: Tensor) -> None:
        """Add new tokens to the counts. A sequence without a penalty adds zero to row 0."""
        places = rows.clamp(min=0).long() * self._vocab_size + token_ids.clamp(0, self._vocab_size - 1)
        self.token_counts.view(-1).index_add_(0, places, (rows != NO_ROW).int(), alpha=_PER_OCCURRENCE)
