"""What `LLM` returns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .scheduling.request import Request, TokenSequence


@dataclass
class CompletionOutput:
    """One sample. Fields that the request did not ask for are None, or empty for `hidden_states`."""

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
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_token_logprobs: list[float | None] | None  # None for the first token
    prompt_top_logprobs: list[dict[int, float] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int  # prompt tokens served by the prefix cache


def request_output(request: Request, prompt: str | None, layers: int, dtype: torch.dtype) -> RequestOutput:
    scores = request.prompt_logprobs
    return RequestOutput(
        prompt=prompt,
        prompt_token_ids=request.prompt,
        prompt_token_logprobs=None if scores is None else [None, *scores.own],
        prompt_top_logprobs=None if scores is None else [None, *scores.top],
        outputs=[_completion(sample, layers, dtype) for sample in request.samples],
        num_cached_tokens=request.cached_tokens or 0,
    )


def _completion(sample: TokenSequence, layers: int, dtype: torch.dtype) -> CompletionOutput:
    assert sample.finish_reason is not None
    return CompletionOutput(
        index=sample.index,
        text="" if sample.text is None else sample.text.value,
        token_ids=sample.generated,
        finish_reason=sample.finish_reason,
        stop_reason=sample.stop_reason,
        token_logprobs=None if sample.logprobs is None else sample.logprobs.own,
        top_logprobs=None if sample.logprobs is None else sample.logprobs.top,
        hidden_states={
            number: torch.frombuffer(sample.hidden[number % (layers + 1)], dtype=dtype).view(sample.hidden_rows, -1)
            for number in sample.request.params.hidden_states
        },
    )
