"""A request and its sequences while they are in the engine."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from ..sampling.params import SamplingParams
from .detokenizer import Detokenizer

NO_ROW = -1
NO_SLOT = -1


@dataclass
class Logprobs:
    """The logprobs of a run of tokens, with one entry for each token in each list."""

    values: list[float] = field(default_factory=list)  # of the token itself
    top: list[dict[int, float]] = field(default_factory=list)  # of the likeliest ids in its place
    ranks: list[int] = field(default_factory=list)  # one more than the number of likelier ids; empty unless asked for


@dataclass(eq=False)
class Adapter:
    """One version of a LoRA adapter, as it was read from its folder or handed over."""

    key: bytes  # sets its pages apart from those of other adapters in the prefix cache
    factors: dict[str, Any]  # `ops.Factors` on the host, by the name of the weight that they adapt
    superseded: bool = False  # a newer version has taken its place, or it was removed
    tokenizer: Any = None  # with its chat template, if the folder has a tokenizer or a template
    eos_token_ids: frozenset[int] = frozenset()  # the end tokens that its folder names
    folder: Path | None = None  # from which the last two came


class Request:
    """One prompt, and the `params.n` sequences that continue it.

    `max_len` is the most tokens that the engine lets a sequence reach, prompt included. `hidden_layers` are the hidden
    states to return, counted from 0. `tokenizer` is a `tokenizers.Tokenizer`, without which no text is made.
    """

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        max_len: int,
        seed: int,
        eos_token_ids: Iterable[int] = (),
        hidden_layers: Iterable[int] = (),
        tokenizer: Any = None,
        lora: Adapter | None = None,
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.lora = lora
        self.max_len = max_len if params.max_tokens is None else min(max_len, len(prompt) + params.max_tokens)
        self.stop_token_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else eos_token_ids)
        self.hidden_layers = tuple(sorted(set(hidden_layers)))

        # Every step reads these three, so they are worked out once.
        self.filtered = params.filtered
        self.penalized = params.penalized
        self.temperature = 0.0 if params.greedy else params.temperature

        # The server sets these two before it adds the request.
        self.cache_salt = b""  # only requests with the same salt share state through the prefix cache
        self.ranks_prompt = False  # whether `prompt_logprobs` has ranks, which take another pass over the logits

        self.prompt_logprobs = None if params.prompt_logprobs is None else Logprobs()
        self.num_cached_tokens: int | None = None  # found in the prefix cache when the request first ran
        self.error: BaseException | None = None
        self.sequences = [TokenSequence(self, index, seed, tokenizer) for index in range(params.n)]
        self._first_unfinished = 0

    @property
    def done(self) -> bool:
        """Whether every sequence has finished or been aborted."""
        # A sequence never starts again, so the search goes on from where it last stopped.
        index = self._first_unfinished
        while index < len(self.sequences) and self.sequences[index].finish_reason:
            index += 1
        self._first_unfinished = index
        return index == len(self.sequences)


class TokenSequence:
    """The prompt of a request with one of its answers, which grows by a token each step.

    Between steps, `num_computed < len(token_ids) + num_pending`, because the step that computes the last known token
    also samples the next.
    """

    def __init__(self, request: Request, index: int, seed: int, tokenizer: Any) -> None:
        self.request = request
        self.index = index
        self.token_ids = list(request.prompt)
        self.rng_key = int.from_bytes(sha256(f"{seed:x}/{index}".encode()).digest()[:8])
        self.detokenizer = None if tokenizer is None else Detokenizer(tokenizer, request.prompt, request.params.stop)
        self.logprobs = None if request.params.logprobs is None else Logprobs()
        self.hidden_states = {layer: bytearray() for layer in request.hidden_layers}  # rows in the model's dtype
        self.num_hidden_rows = 0
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None

        # The scheduler keeps the rest.
        self.sampler_row = NO_ROW  # while it runs, its row in the sampler's token counts
        self.state_slot = NO_SLOT  # and its slot in the recurrent states, if the model has any
        self.snapshot_positions: list[int] = []  # where in its prompt its recurrent state is to be cached
        self.page_tables: list[array[int]] = []  # while it runs, its pages in each paged group
        self.page_keys: list[bytes] = []  # the names of its full pages in the prefix cache
        self.num_published_pages = 0  # offered to the prefix cache
        self.may_publish = True  # False while its state rests on some that the prefix cache was told to forget
        self.num_computed = 0  # tokens whose state is written, or will be by a step that is already scheduled
        self.num_pending = 0  # tokens sampled on the device that the host has not seen yet
        self.pending_row = -1  # the row of the newest pending token among its step's sampled tokens
        self.is_known_to_sampler = False

    @property
    def generated_ids(self) -> list[int]:
        """The tokens after the prompt."""
        return self.token_ids[len(self.request.prompt) :]

    @property
    def max_cached_tokens(self) -> int:
        """How many leading tokens may come from the prefix cache, because no result is still wanted of them."""
        limit = len(self.token_ids) - 1  # the last token gives the logits
        if self.hidden_states:
            limit = min(limit, self.num_hidden_rows)
        prompt_logprobs = self.request.prompt_logprobs
        if prompt_logprobs is not None and len(prompt_logprobs.values) < len(self.request.prompt) - 1:
            limit = min(limit, len(prompt_logprobs.values))
        return limit

    def append(self, token_id: int) -> None:
        """Take a sampled token, and finish if it is a stop token, completes a stop string or reaches `max_len`."""
        self.token_ids.append(token_id)
        is_stop_token = token_id in self.request.stop_token_ids
        stop_string = None
        if self.detokenizer is not None and is_stop_token:
            stop_string = self.detokenizer.add_stop_token(token_id)
        elif self.detokenizer is not None:
            stop_string = self.detokenizer.add(token_id)
        if is_stop_token or stop_string is not None or len(self.token_ids) >= self.request.max_len:
            self._finish(is_stop_token, stop_string)

    def record_hidden_states(self, start: int, count: int, rows: dict[int, memoryview]) -> None:
        """Keep the hidden states of `count` tokens from position `start`, less those kept before a preemption."""
        row_bytes = len(rows[self.request.hidden_layers[0]]) // count
        if start > self.num_hidden_rows:  # it was forked from a sibling, which ran the prompt
            sibling = next(other for other in self.request.sequences if other.num_hidden_rows >= start)
            self.hidden_states = {layer: kept[: start * row_bytes] for layer, kept in sibling.hidden_states.items()}
            self.num_hidden_rows = start
        for layer, kept in self.hidden_states.items():
            kept += rows[layer][(self.num_hidden_rows - start) * row_bytes :]
        self.num_hidden_rows = max(self.num_hidden_rows, start + count)

    def _finish(self, is_stop_token: bool, stop_string: str | None) -> None:
        if self.detokenizer is not None and stop_string is None:
            stop_string = self.detokenizer.flush()
        self.finish_reason = "stop" if is_stop_token or stop_string is not None else "length"
        self.stop_reason = stop_string
        if stop_string is None and self.token_ids[-1] in self.request.params.stop_token_ids:
            self.stop_reason = self.token_ids[-1]
