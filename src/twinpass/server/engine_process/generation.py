"""From a job to the engine's requests, and from their sequences to the deltas of the response."""

import inspect
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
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
    MAX_PROMPT_LOGPROBS,
    Accepted,
    ChoiceDelta,
    HiddenStates,
    Job,
    PromptLogprobs,
    TokenLogprob,
    VersionSpan,
)
from .logprobs import LogprobFormatter, TokenBytes

_log = logging.getLogger(__name__)


class _Echo:
    """A prompt as its choices repeat it: its text, its logprobs or both. All of them share the logprobs' entries."""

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
    weight_versions: list[VersionSpan] = field(default_factory=list)


class Generation:
    """One job in the engine: a request for each prompt, and the progress of each choice.

    The constructor checks the job, and raises `ValueError` for what is the client's mistake.
    """

    def __init__(self, job: Job, llm: LLM, adapter: Adapter | None, token_bytes: TokenBytes) -> None:
        self.job = job
        self.adapter = adapter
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
        for request, prompt in zip(self.requests, prompts, strict=True):
            request.cache_salt = job.cache_salt.encode(errors="surrogatepass")
            request.ranks_prompt = job.returns_prompt_logprobs
            if job.echo or job.returns_prompt_logprobs:
                text = _prompt_text(prompt, request, tokenizer) if job.echo else ""
                self._echoes[request] = _Echo(request, text, token_bytes)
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

    def acceptance(self) -> Accepted:
        """Return the event that the job has entered the engine."""
        prompts = [request.prompt for request in self.requests]
        return Accepted([len(prompt) for prompt in prompts], prompts if self.job.returns_prompt_ids else [])

    def record_version(self, version: int) -> None:
        """Take note that this version of the weights computes all that the choices gain from now on."""
        for choice in self.unfinished:
            sequence = choice.sequence
            if sequence.finish_reason is not None:
                continue
            request = sequence.request
            start = len(sequence.token_ids) - len(request.prompt)
            spans = choice.weight_versions
            # A version that has sampled nothing may still have scored some of the prompt, or given hidden states.
            returns_prompt_results = request.prompt_logprobs is not None or request.hidden_layers
            if spans and spans[-1].start == start and not returns_prompt_results:
                spans.pop()
            spans.append(VersionSpan(version, start))

    def take_deltas(self) -> Iterator[ChoiceDelta]:
        """Yield a delta for each choice that has grown or ended, and then drop the ended ones from `unfinished`."""
        for echo in self._echoes.values():
            echo.format_new_logprobs()
        any_finished = False
        for choice in self.unfinished:
            if len(choice.sequence.token_ids) > choice.sent_tokens or choice.sequence.finish_reason:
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
        is_aborted = finish_reason == "abort"  # by a pause, perhaps in the middle of the prompt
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
            finish_reason = "abort" if is_aborted else "length"

        prompt_logprobs = None
        if (echo := choice.unsent_echo) is not None:
            text = echo.text + text
            if self.job.echo and logprobs is not None:
                logprobs = echo.logprobs + logprobs
            if self.job.returns_prompt_logprobs and request.prompt_logprobs is not None:
                prompt_logprobs = PromptLogprobs(echo.logprobs, request.prompt_logprobs.ranks)
            choice.unsent_echo = None

        has_hidden_states = finish_reason and request.hidden_layers and not is_aborted
        cached_tokens = 0
        if generated_before == 0 and sequence.index == 0:  # so that usage counts each prompt once
            cached_tokens = request.num_cached_tokens or 0
        return ChoiceDelta(
            choice_index=choice.index,
            text=text,
            token_ids=token_ids,
            logprobs=logprobs,
            finish_reason=finish_reason,
            hidden_states=self._hidden_states(sequence) if has_hidden_states else None,
            cached_tokens=cached_tokens,
            prompt_logprobs=prompt_logprobs,
            weight_versions=choice.weight_versions if finish_reason else None,
        )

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
            param = "echo" if self.job.echo else "prompt_logprobs"
            limit = MAX_ECHOED_LOGPROBS if self.job.echo else MAX_PROMPT_LOGPROBS
            if num_logprobs > limit:
                raise ValueError(f"{param} would return {num_logprobs:,} logprobs, and the limit is {limit:,}")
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
