"""What `LLM` returns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..models import CausalLM
from .scheduling.request import Request, TokenSequence


@dataclass
class CompletionOutput:
    """One answer to a prompt. Fields that the request did not ask for are None, or empty for `hidden_states`."""

    index: int
    text: str  # without special tokens or what stopped it; empty without a tokenizer
    token_ids: list[int]  # with the token that stopped it
    finish_reason: str  # "stop" or "length"
    stop_reason: str | int | None  # the entry of `stop` or `stop_token_ids` that matched
    token_logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None  # the likeliest ids at each step, likeliest first
    hidden_states: dict[int, Tensor]  # by the number asked for: [prompt + generated - 1, hidden], on the CPU


@dataclass
class RequestOutput:
    """A prompt with its `n` answers."""

    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_token_logprobs: list[float | None] | None  # None for the first token
    prompt_top_logprobs: list[dict[int, float] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int  # prompt tokens served by the prefix cache


def make_request_output(request: Request, prompt_text: str | None, model: CausalLM) -> RequestOutput:
    """Return the result of a request that has finished."""
    logprobs = request.prompt_logprobs
    return RequestOutput(
        prompt=prompt_text,
        prompt_token_ids=request.prompt,
        prompt_token_logprobs=None if logprobs is None else [None, *logprobs.values],
        prompt_top_logprobs=None if logprobs is None else [None, *logprobs.top],
        outputs=[_make_completion_output(sequence, model) for sequence in request.sequences],
        num_cached_tokens=request.num_cached_tokens or 0,
    )


def hidden_state_tensors(sequence: TokenSequence, model: CausalLM) -> dict[int, Tensor]:
    """Return a sequence's hidden states as `[tokens, hidden]`, under the numbers by which its request asked."""
    tensors = {}
    for number in sequence.request.params.hidden_states:
        data = sequence.hidden_states[number % (model.config.num_hidden_layers + 1)]
        tensors[number] = torch.frombuffer(data, dtype=model.dtype).view(sequence.num_hidden_rows, -1)
    return tensors


def _make_completion_output(sequence: TokenSequence, model: CausalLM) -> CompletionOutput:
    assert sequence.finish_reason is not None
    return CompletionOutput(
        index=sequence.index,
        text="" if sequence.detokenizer is None else sequence.detokenizer.text,
        token_ids=sequence.generated_ids,
        finish_reason=sequence.finish_reason,
        stop_reason=sequence.stop_reason,
        token_logprobs=None if sequence.logprobs is None else sequence.logprobs.values,
        top_logprobs=None if sequence.logprobs is None else sequence.logprobs.top,
        hidden_states=hidden_state_tensors(sequence, model),
    )
