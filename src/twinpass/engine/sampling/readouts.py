"""What a step returns beside tokens: logprobs, prompt logprobs and hidden states.

Each readout names the rows it needs before the step, starts their copy to the host after it, and hands them to their
samples once the step is done.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ...models import CausalLM
from ..execution.staging import Arrays, Staging
from ..scheduling.request import Logprobs
from ..scheduling.scheduler import Chunk, Step


def to_host(tensor: Tensor) -> Tensor:
    """Starts a copy into pinned memory. It is ready when the step is."""
    return tensor.to("cpu", non_blocking=True)


class Scores(NamedTuple):
    own: Tensor  # [rows]
    top: Tensor  # [rows, k]
    top_ids: Tensor

    @classmethod
    def of(cls, model: CausalLM, logits: Tensor, tokens: Tensor, temperature: Tensor, k: int) -> "Scores":
        # How topk orders equal logits depends on k and on the number of rows.
        ranked = logits.sort(dim=1, descending=True, stable=True) if model.exact and k else logits.topk(k)
        ids = torch.cat([tokens.long()[:, None], ranked.indices[:, :k]], 1)
        logprobs = ops.logprobs(logits, ids, temperature, backend=model.backend)
        return cls(logprobs[:, 0].contiguous(), logprobs[:, 1:].contiguous(), ids[:, 1:].contiguous())

    def hand_over(self, rows: slice, k: int, kept: Logprobs) -> None:
        kept.own += self.own[rows].tolist()
        tops = zip(self.top_ids[rows, :k].tolist(), self.top[rows, :k].tolist(), strict=True)
        kept.top += [dict(zip(ids, values, strict=True)) for ids, values in tops]


class Readouts:
    def __init__(self, step: Step, model: CausalLM, tempered: bool) -> None:
        self._model = model
        self._drawn = [(row, c) for row, c in enumerate(step.draws) if c.sample.logprobs is not None]
        self._hidden: list[tuple[Chunk, range]] = []
        self._prompt: list[tuple[Chunk, range]] = []  # with the positions whose next prompt token is to be scored
        self.arrays: Arrays = {}
        self.layers: set[int] = set()
        prompt_rows: list[int] = []
        targets: list[int] = []
        for row, chunk in _first_rows(step):
            request, end = chunk.sample.request, chunk.start + chunk.size
            if request.layers:
                self._hidden.append((chunk, range(row, row + chunk.size)))
                self.layers.update(request.layers)
            if request.prompt_logprobs is not None:
                owed = range(max(chunk.start, len(request.prompt_logprobs.own)), min(end, len(request.prompt) - 1))
                if owed:
                    self._prompt.append((chunk, owed))
                    prompt_rows += range(row + owed.start - chunk.start, row + owed.stop - chunk.start)
                    targets += request.prompt[owed.start + 1 : owed.stop + 1]

        def heats(chunks: Iterable[Chunk]) -> list[float]:
            return [chunk.sample.request.temperature if tempered else 1.0 for chunk in chunks]

        if self._drawn:
            self.arrays["scored_draws"] = np.array([row for row, _ in self._drawn])
            self.arrays["draw_heats"] = np.array(heats(chunk for _, chunk in self._drawn), np.float32)
        if self._prompt:
            own = np.array(heats(chunk for chunk, _ in self._prompt), np.float32)
            self.arrays["row_heats"] = own.repeat([len(owed) for _, owed in self._prompt])
            self.arrays |= {"scored_rows": np.array(prompt_rows), "scored_tokens": np.array(targets)}
        if 0 < len(self._hidden) < len(step.chunks):
            self.arrays["hidden_rows"] = np.array([row for _, rows in self._hidden for row in rows])
        self._tokens = step.tokens

    def read_draws(self, logits: Tensor, tokens: Tensor, staged: Staging) -> None:
        if self._drawn:
            rows, k = staged["scored_draws"], max(c.sample.request.params.logprobs or 0 for _, c in self._drawn)
            scores = Scores.of(self._model, logits[rows], tokens[rows], staged["draw_heats"], k)
            self._draw_scores = Scores(*map(to_host, scores))

    def read_rows(self, hidden: Tensor, tapped: dict[int, Tensor], staged: Staging) -> None:
        model = self._model
        if self._prompt:
            k, most = max(c.sample.request.params.prompt_logprobs or 0 for c, _ in self._prompt), model.rows_at_once
            parts = zip(
                *(staged[name].split(most) for name in ("scored_rows", "scored_tokens", "row_heats")), strict=True
            )
            pieces = [Scores.of(model, model.logits(hidden[rows]), ids, heats, k) for rows, ids, heats in parts]
            self._prompt_scores = Scores(*(to_host(torch.cat(column)) for column in zip(*pieces, strict=True)))
        if self._hidden:
            picked = staged["hidden_rows"] if "hidden_rows" in staged else slice(self._tokens)
            self._states = {layer: to_host(_one_stream(tapped[layer][picked])) for layer in self.layers}

    def hand_over(self) -> None:
        """Call before the step's tokens are appended. Samples that ended a step earlier get nothing."""
        for at, (_, (sample, *_)) in enumerate(self._drawn):
            if not sample.finish_reason and sample.logprobs is not None:
                self._draw_scores.hand_over(slice(at, at + 1), sample.request.params.logprobs or 0, sample.logprobs)
        at = 0
        for (sample, *_), owed in self._prompt:
            kept, k = sample.request.prompt_logprobs, sample.request.params.prompt_logprobs or 0
            if not sample.finish_reason and kept is not None:
                self._prompt_scores.hand_over(slice(at + len(kept.own) - owed.start, at + len(owed)), k, kept)
            at += len(owed)
        if self._hidden:
            self._hand_over_hidden()

    def _hand_over_hidden(self) -> None:
        states = {layer: rows.view(torch.uint8).numpy() for layer, rows in self._states.items()}
        width, at = next(iter(states.values())).shape[1], 0
        data = {layer: rows.data.cast("B") for layer, rows in states.items()}
        for (sample, start, count, _, _), _ in self._hidden:
            if not sample.finish_reason:
                own = {layer: data[layer][at : at + count * width] for layer in sample.request.layers}
                sample.record_hidden(start, count, own)
            at += count * width


def _one_stream(states: Tensor) -> Tensor:
    """The hidden state of several residual streams is their mean."""
    return (states.mean(1) if states.ndim == 3 else states).contiguous()


def _first_rows(step: Step) -> Iterator[tuple[int, Chunk]]:
    row = 0
    for chunk in step.chunks:
        yield row, chunk
        row += chunk.size
