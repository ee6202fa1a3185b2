"""A request and its samples while they are in the engine."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from ..sampling.params import SamplingParams
from .detokenizer import Text


@dataclass
class Logprobs:
    own: list[float] = field(default_factory=list)
    top: list[dict[int, float]] = field(default_factory=list)


@dataclass(eq=False)
class Adapter:
    """One version of a LoRA adapter."""

    key: bytes  # sets its pages apart in the prefix cache
    factors: dict[str, Any]  # `ops.Factors` on the host, by the name of their weight
    superseded: bool = False


class Request:
    """One prompt. `limit` is the most tokens that a sample may reach, prompt included."""

    def __init__(
        self, prompt: list[int], params: SamplingParams, *, limit: int, seed: int,
        end_ids: Iterable[int] = (), layers: Iterable[int] = (), tokenizer: Any = None, lora: Adapter | None = None,
    ) -> None:  # fmt: skip
        self.prompt, self.params, self.lora = prompt, params, lora
        self.limit = limit if params.max_tokens is None else min(limit, len(prompt) + params.max_tokens)
        self.stop_ids = frozenset((*params.stop_token_ids, *(() if params.ignore_eos else end_ids)))
        self.layers = tuple(sorted(set(layers)))  # of hidden states, counted from 0
        self.filtered, self.penalized = params.filtered, params.penalized
        self.temperature = 0.0 if params.greedy else params.temperature
        self.prompt_logprobs = None if params.prompt_logprobs is None else Logprobs()
        self.cached_tokens: int | None = None  # found in the prefix cache when the request first ran
        self.error: BaseException | None = None
        self.samples = [TokenSequence(self, index, seed, tokenizer) for index in range(params.n)]

    @property
    def done(self) -> bool:
        return all(sample.finish_reason for sample in self.samples)


class TokenSequence:
    """One growing sequence of a request."""

    def __init__(self, request: Request, index: int, seed: int, tokenizer: Any) -> None:
        self.request, self.index = request, index
        self.tokens = list(request.prompt)
        self.key = int.from_bytes(sha256(f"{seed:x}/{index}".encode()).digest()[:8])
        self.text = None if tokenizer is None else Text(tokenizer, request.prompt, request.params.stop)
        self.logprobs = None if request.params.logprobs is None else Logprobs()
        self.hidden = {layer: bytearray() for layer in request.layers}
        self.hidden_rows = 0
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None

        # The scheduler's part.
        self.seat = -1  # its row in per-sequence device state, while it runs
        self.pages = array("i")
        self.page_keys: list[bytes] = []
        self.published = 0  # pages offered to the prefix cache
        self.computed = 0  # positions whose KV is written, or will be by a step already scheduled
        self.pending = 0  # tokens drawn on the device that the host has not seen
        self.draw_row = -1  # of the newest of those, among its step's draws
        self.drawn_here = False  # since it took this seat

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def skippable(self) -> int:
        """How many leading positions may come from a cache. The last gives logits; others may owe a result."""
        most, logprobs = len(self.tokens) - 1, self.request.prompt_logprobs
        if self.hidden:
            most = min(most, self.hidden_rows)
        if logprobs is not None and len(logprobs.own) < len(self.request.prompt) - 1:
            most = min(most, len(logprobs.own))
        return most

    def append(self, token: int) -> None:
        """Take a drawn token, and finish if it ends the sample."""
        self.tokens.append(token)
        ends = token in self.request.stop_ids
        stop = self.text.add(token) if self.text is not None and not ends else None
        if not ends and stop is None and len(self.tokens) < self.request.limit:
            return
        if self.text is not None and stop is None:
            stop = self.text.flush()
        self.finish_reason = "stop" if ends or stop is not None else "length"
        self.stop_reason = token if stop is None and token in self.request.params.stop_token_ids else stop

    def record_hidden(self, start: int, count: int, rows: dict[int, memoryview]) -> None:
        """Keep the hidden states of `count` positions from `start`, less those kept before a preemption."""
        width = len(rows[self.request.layers[0]]) // count
        if start > self.hidden_rows:  # forked: a sibling ran the prompt
            sibling = next(other for other in self.request.samples if other.hidden_rows >= start)
            self.hidden = {layer: kept[: start * width] for layer, kept in sibling.hidden.items()}
            self.hidden_rows = start
        for layer, kept in self.hidden.items():
            kept += rows[layer][(self.hidden_rows - start) * width :]
        self.hidden_rows = max(self.hidden_rows, start + count)
