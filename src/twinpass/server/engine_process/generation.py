"""From a job to the engine's requests, and from their sequences to the deltas of the response."""

import inspect
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ...engine.llm import LLM
from ...engine.outputs import hidden_state_tensors
from ...engine.sampling.params import SamplingParams
from ...engine.scheduling.request import Adapter, Request, TokenSequence
from ..messages import (
    MAX_ECHOED_CHARACTERS,
    MAX_ECHOED_LOGPROBS,
    MAX_HIDDEN_VALUES,
    ChoiceDelta,
    HiddenStates,
    Job,
    TokenLogprob,
)
from .logprobs import LogprobFormatter, TokenBytes

_log = logging.getLogger(__name__)


class _Echo:
    """A prompt as its choices repeat it. All of them share the entries for its logprobs."""

    def __init__(self, request: Request, text: str, token_bytes: TokenBytes) -> None:
        self.text = text
        self.logprobs: list[TokenLogprob] = []
        self._request = request
        self._formatter = LogprobFormatter(token_bytes)

    def format_new_logprobs(self) -> None:
        """Add an entry for each token scored since the last call, so that a long prompt's work is spread over steps."""
        scored = self._request.prompt_logprobs
        if scored is None:
            return
        prompt = self._request.prompt
        if not self.logprobs:  # nothing predicts the first token, so it has no logprob
            self.logprobs += self._formatter.format(prompt[:1], [None], [None], self.text)
        start = len(self.logprobs) - 1  # in `scored`, which begins at the second token
        token_ids = prompt[start + 1 : len(scored.values) + 1]
        self.logprobs += self._formatter.format(token_ids, scored.values[start:], scored.top[start:], self.text)


@dataclass
class _ChoiceProgress:
    """How much of one sequence has been sent to the HTTP process."""

    index: int  # among the job's choices
    sequence: TokenSequence
    unsent_echo: _Echo | None  # until the first delta has carried it
    formatter: LogprobFormatter
    sent_tokens: int  # of `sequence.token_ids`, where the prompt counts as sent
    sent_characters: int = 0  # of the generated text


class Generation:
    """One job in the engine: a request for each prompt, and the progress of each choice.

    The constructor checks the job, and raises `ValueError` for what is the client's mistake.
    """

    def __init__(self, job: Job, llm: LLM, adapter: Adapter | None, token_bytes: TokenBytes) -> None:
        self._model = llm.engine.whole_model
        # The engine always samples a token. With `max_tokens=0`, it is thrown away.
        self._prompt_only = job.params["max_tokens"] == 0
        arguments: dict[str, Any] = job.params | {"max_tokens": 1} if self._prompt_only else job.params
        params = SamplingParams(**arguments)

        tokenizer = llm.input_processor.tokenizer_for(adapter)
        prompts = job.prompts
        if job.chat:
            _check_template_kwargs(job, tokenizer)
            prompts = [llm.input_processor.render_chat(prompts[0], job.template_kwargs, adapter)]
            if _template_drops_tool_calls(job, prompts[0], llm, adapter):
                _warn_of_dropped_tool_calls(job.model)
        num_prompts = len(prompts)
        self.requests = llm.input_processor.make_requests(
            prompts, [params] * num_prompts, [adapter] * num_prompts, add_special_tokens=not job.chat
        )
        self._echoes: dict[Request, _Echo] = {}
        if job.echo:
            for request, prompt in zip(self.requests, prompts, strict=True):
                self._echoes[request] = _Echo(request, _prompt_text(prompt, request, tokenizer), token_bytes)
        self._check_response_size(params)

        self.unfinished: list[_ChoiceProgress] = []
        for request in self.requests:
            echo = self._echoes.get(request)
            for sequence in request.sequences:
                choice = _ChoiceProgress(
                    index=len(self.unfinished),
                    sequence=sequence,
                    unsent_echo=echo,
                    formatter=LogprobFormatter(token_bytes, offset=0 if echo is None else len(echo.text)),
                    sent_tokens=len(request.prompt),
                )
                self.unfinished.append(choice)

    @property
    def error(self) -> BaseException | None:
        """The error of the first request that has failed, if any has."""
        return next((request.error for request in self.requests if request.error is not None), None)

    def take_deltas(self) -> Iterator[ChoiceDelta]:
        """Yield a delta for each choice that has new tokens, and then drop the finished choices from `unfinished`."""
        for echo in self._echoes.values():
            echo.format_new_logprobs()
        any_finished = False
        for choice in self.unfinished:
            if len(choice.sequence.token_ids) > choice.sent_tokens:
                yield self._take_delta(choice)
                if choice.sequence.finish_reason is not None:
                    any_finished = True
        if any_finished:
            self.unfinished = [choice for choice in self.unfinished if choice.sequence.finish_reason is None]

    def _take_delta(self, choice: _ChoiceProgress) -> ChoiceDelta:
        """Return what the choice has gained since its last delta, and count that as sent."""
        sequence = choice.sequence
        request = sequence.request
        finish_reason = sequence.finish_reason
        generated_before = choice.sent_tokens - len(request.prompt)

        token_ids = sequence.token_ids[choice.sent_tokens :]
        choice.sent_tokens = len(sequence.token_ids)

        text = ""
        if sequence.detokenizer is not None:
            # Until the end, text that could still become a stop string is held back.
            sendable_text = sequence.detokenizer.text if finish_reason else sequence.detokenizer.settled_text()
            text = sendable_text[choice.sent_characters :]
            choice.sent_characters += len(text)

        logprobs = None
        if sequence.logprobs is not None:
            logprobs = choice.formatter.format(
                token_ids, sequence.logprobs.values[generated_before:], sequence.logprobs.top[generated_before:]
            )

        if self._prompt_only:
            token_ids = []
            text = ""
            logprobs = None if logprobs is None else []
            finish_reason = "length"

        if choice.unsent_echo is not None:
            text = choice.unsent_echo.text + text
            if logprobs is not None:
                logprobs = choice.unsent_echo.logprobs + logprobs
            choice.unsent_echo = None

        hidden_states = self._hidden_states(sequence) if finish_reason and request.hidden_layers else None
        cached_tokens = 0
        if generated_before == 0 and sequence.index == 0:  # so that usage counts each prompt once
            cached_tokens = request.num_cached_tokens or 0
        return ChoiceDelta(choice.index, text, token_ids, logprobs, finish_reason, hidden_states, cached_tokens)

    def _hidden_states(self, sequence: TokenSequence) -> dict[int, HiddenStates]:
        """Return a finished sequence's hidden states by the client's layer numbers, which may be negative."""
        return {
            layer: HiddenStates(list(states.shape), states.to(torch.float32).numpy().tobytes())
            for layer, states in hidden_state_tensors(sequence, self._model).items()
        }

    def _check_response_size(self, params: SamplingParams) -> None:
        """Raise `ValueError` if the echoes or the hidden states could make the response too large."""
        num_characters = sum(len(echo.text) for echo in self._echoes.values()) * params.n
        if num_characters > MAX_ECHOED_CHARACTERS:
            raise ValueError(
                f"echo would return {num_characters:,} characters, and the limit is {MAX_ECHOED_CHARACTERS:,}"
            )
        if params.prompt_logprobs is not None:
            prompt_tokens = sum(len(request.prompt) for request in self.requests)
            num_logprobs = prompt_tokens * params.n * (params.prompt_logprobs + 1)
            if num_logprobs > MAX_ECHOED_LOGPROBS:
                raise ValueError(
                    f"echo would return {num_logprobs:,} logprobs, and the limit is {MAX_ECHOED_LOGPROBS:,}"
                )
        # A sequence's last token never goes through the model, so it has no hidden state.
        num_positions = sum(request.max_len - 1 for request in self.requests) * params.n
        num_values = num_positions * len(params.hidden_states) * self._model.config.hidden_size
        if num_values > MAX_HIDDEN_VALUES:
            raise ValueError(
                f"hidden_states could return {num_values:,} values, and the limit is {MAX_HIDDEN_VALUES:,}; "
                "lower max_tokens or ask for fewer layers"
            )


def _prompt_text(prompt: str | list[int], request: Request, tokenizer: Any) -> str:
    """Return the text that `echo` puts before a choice: the prompt as it was sent, or else its tokens decoded."""
    if isinstance(prompt, str):
        return prompt
    if tokenizer is None:
        return ""
    return tokenizer.backend_tokenizer.decode(request.prompt, skip_special_tokens=False)


def _template_drops_tool_calls(job: Job, prompt: str, llm: LLM, adapter: Adapter | None) -> bool:
    """Return whether the job's conversation has tool calls, and would give the same prompt without them."""
    (messages,) = job.prompts
    if not any("tool_calls" in message for message in messages):
        return False
    without_calls = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
    try:
        return llm.input_processor.render_chat(without_calls, job.template_kwargs, adapter) == prompt
    except ValueError:  # the template insists on the calls, so it reads them
        return False


@cache  # once for each served name
def _warn_of_dropped_tool_calls(model: str) -> None:
    _log.warning("The chat template of %s ignores tool_calls, so the model does not see those in messages", model)


def _check_template_kwargs(job: Job, tokenizer: Any) -> None:
    """Let clients set a template's variables, but not the template itself or how it is applied."""
    if not job.template_kwargs or tokenizer is None:
        return
    reserved = {"self", "messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
    for name in job.template_kwargs:
        if name in reserved:
            raise ValueError(f"chat_template_kwargs may not set {name}")
