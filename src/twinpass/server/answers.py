"""From a job to the engine's requests, and from their samples to pieces of the answer."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..engine.llm import LLM
from ..engine.sampling.params import SamplingParams
from ..engine.scheduling.request import Adapter, Request, TokenSequence
from .messages import MAX_ECHOED_LOGPROBS, MAX_HIDDEN_VALUES, Job, Piece, Score
from .tokens import Scorer, Spelling


@dataclass
class _Choice:
    number: int
    sample: TokenSequence
    echo: str | None  # until it is sent
    scorer: Scorer
    tokens: int  # of the sample that have been sent, or are the prompt
    characters: int = 0


class Answer:
    """Making one checks the job, and raises `ValueError` for what is the client's mistake."""

    def __init__(self, job: Job, llm: LLM, adapter: Adapter | None, spelling: Spelling) -> None:
        self._model, self._spelling, self._silent = llm.engine.model, spelling, job.params["max_tokens"] == 0
        given: dict[str, Any] = job.params | {"max_tokens": 1} if self._silent else job.params
        params, prompts = SamplingParams(**given), job.prompts
        if job.chat:
            _check_template_kwargs(job, llm)
            prompts = [llm.intake.render(prompts[0], job.template_kwargs)]
        self.requests = llm.intake.requests(prompts, [params] * len(prompts), [adapter] * len(prompts), not job.chat)
        self.prompt_tokens = sum(len(request.prompt) for request in self.requests)
        self._check_size(params)
        self.open: list[_Choice] = []
        for request, prompt in zip(self.requests, prompts, strict=True):
            echo = None if not job.echo else prompt if isinstance(prompt, str) else _text(request, llm)
            for sample in request.samples:
                scorer = Scorer(spelling, len(echo or ""))
                self.open.append(_Choice(len(self.open), sample, echo, scorer, len(request.prompt)))

    @property
    def error(self) -> BaseException | None:
        return next((request.error for request in self.requests if request.error is not None), None)

    def pieces(self) -> Iterator[Piece]:
        ended = False
        for choice in self.open:
            if len(choice.sample.tokens) > choice.tokens:
                yield self._piece(choice)
                ended = ended or choice.sample.finish_reason is not None
        if ended:
            self.open = [choice for choice in self.open if choice.sample.finish_reason is None]

    def _piece(self, choice: _Choice) -> Piece:
        sample, finish, request = choice.sample, choice.sample.finish_reason, choice.sample.request
        ids, first = sample.tokens[choice.tokens :], choice.tokens - len(request.prompt)
        whole = "" if sample.text is None else sample.text.value if finish else sample.text.settled()
        text, scores, kept = whole[choice.characters :], None, sample.logprobs
        choice.tokens, choice.characters = len(sample.tokens), choice.characters + len(text)
        if kept is not None:
            scores = list(choice.scorer.scores(ids, kept.own[first:], kept.top[first:]))
        if self._silent:
            ids, text, scores, finish = [], "", scores and [], "length"
        if choice.echo is not None:
            text, scores = choice.echo + text, None if scores is None else self._echoed(request, choice.echo) + scores
            choice.echo = None
        hidden = self._hidden(sample) if finish and request.layers else None
        cached = 0 if first or sample.index else request.cached_tokens or 0
        return Piece(choice.number, text, ids, scores, finish, hidden, cached)

    def _echoed(self, request: Request, text: str) -> list[Score]:
        kept = request.prompt_logprobs
        assert kept is not None
        return list(Scorer(self._spelling).scores(request.prompt, [None, *kept.own], [None, *kept.top], text))

    def _hidden(self, sample: TokenSequence) -> dict[int, tuple[list[int], bytes]]:
        found, layers = {}, self._model.config.num_hidden_layers + 1
        for number in sample.request.params.hidden_states:
            rows = torch.frombuffer(sample.hidden[number % layers], dtype=self._model.dtype).view(
                sample.hidden_rows, -1
            )
            found[number] = list(rows.shape), rows.to(torch.float32).numpy().tobytes()
        return found

    def _check_size(self, params: SamplingParams) -> None:
        if params.prompt_logprobs is not None:
            echoed = self.prompt_tokens * params.n * (params.prompt_logprobs + 1)
            if echoed > MAX_ECHOED_LOGPROBS:
                raise ValueError(f"echo would return {echoed:,} logprobs, and the limit is {MAX_ECHOED_LOGPROBS:,}")
        rows = sum(request.limit - 1 for request in self.requests) * params.n * len(params.hidden_states)
        if (values := rows * self._model.config.hidden_size) > MAX_HIDDEN_VALUES:
            raise ValueError(
                f"hidden_states could return {values:,} values, and the limit is {MAX_HIDDEN_VALUES:,}; "
                "lower max_tokens or ask for fewer layers"
            )


def _text(request: Request, llm: LLM) -> str:
    return "" if llm.tokenizer is None else llm.tokenizer.backend_tokenizer.decode(request.prompt, False)


def _check_template_kwargs(job: Job, llm: LLM) -> None:
    """Clients may set a template's variables, and not the template or how it is applied."""
    if job.template_kwargs and llm.tokenizer is not None:
        reserved = {
            "self",
            "messages",
            "conversations",
            *inspect.signature(llm.tokenizer.apply_chat_template).parameters,
        }
        for name in reserved.intersection(job.template_kwargs):
            raise ValueError(f"chat_template_kwargs may not set {name}")
