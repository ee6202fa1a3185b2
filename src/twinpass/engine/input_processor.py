"""From users' prompts and parameters to checked requests."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

from ..models.families import Config
from ..models.tokenizer.token_ids import check_token_ids
from .cache.memory import GIB
from .sampling.params import SamplingParams
from .scheduling.request import Adapter, Request

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


def as_batch(prompts: Any) -> list[Any]:
    """One prompt or conversation, or several, as a list."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, bytes | Mapping) or not hasattr(prompts, "__iter__"):
        raise ValueError(
            f"prompts must be a string, a list of token ids or a list of those, not {type(prompts).__name__}"
        )
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Number | Mapping) else prompts


def each_params(params: Params, count: int, alias: Params = None) -> list[SamplingParams]:
    """Checked copies, since the caller may have changed fields or may change them later."""
    if alias is not None:  # vLLM's name for the argument
        if params is not None:
            raise ValueError("give params or sampling_params, not both")
        params = alias
    given: Sequence[Any]
    given = params if isinstance(params, list | tuple) else [SamplingParams() if params is None else params] * count
    if len(given) != count:
        raise ValueError(f"{len(given)} sampling params were given for {count} prompts; give one, or one for each")
    if not all(isinstance(own, SamplingParams) for own in given):
        raise ValueError("params must be a SamplingParams or a list of them")
    return [dataclasses.replace(own) for own in given]


class PromptTooLong(ValueError):
    pass


class Pool(NamedTuple):
    tokens: int
    token_bytes: float
    offloaded: bool


class Intake:
    """Every check of a request is here, so that a batch is refused whole before any of it runs."""

    def __init__(
        self, config: Config, tokenizer: Any, end_ids: set[int], max_model_len: int, pool: Pool, seed: int | None
    ) -> None:
        self.config, self.tokenizer, self.end_ids = config, tokenizer, end_ids
        self.max_model_len, self.pool = max_model_len, pool
        self._seeds = random.Random(seed)

    def requests(
        self,
        prompts: list[Any],
        params: list[SamplingParams],
        adapters: list[Adapter | None],
        special_tokens: bool = True,
    ) -> list[Request]:
        ids = [self._token_ids(prompt, f"prompt {i}", special_tokens) for i, prompt in enumerate(prompts)]
        for own in params:
            self._check(own)
        return [
            Request(
                prompt,
                own,
                limit=min(self.max_model_len, self.pool.tokens + 1),  # the last token needs no KV
                seed=self._seeds.getrandbits(64) if own.seed is None else own.seed,
                end_ids=self.end_ids,
                layers=[number % (self.config.num_hidden_layers + 1) for number in own.hidden_states],
                tokenizer=None if self.tokenizer is None else self.tokenizer.backend_tokenizer,
                lora=lora,
            )
            for prompt, own, lora in zip(ids, params, adapters, strict=True)
        ]

    def render(self, messages: Conversation, template_kwargs: Mapping[str, Any] | None) -> str:
        """The text of a conversation, up to the start of the assistant's turn."""
        from jinja2 import TemplateError

        self._need_tokenizer("chat")
        if not self.tokenizer.chat_template:
            raise ValueError("this model has no chat template; use generate with a plain prompt")
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError("a conversation must be a non-empty list of {'role': ..., 'content': ...} messages")
        for i, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise ValueError(f"message {i} must be a dict with a 'role' and a 'content'")
            if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
                raise ValueError(f"the 'content' of message {i} must be a string")
        options = {"add_generation_prompt": True, **(template_kwargs or {}), "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(list(messages), **options)
        except TemplateError as error:
            raise ValueError(f"the model's chat template refused the conversation: {error}") from None

    def _token_ids(self, prompt: Any, name: str, special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._encode(prompt, name, special_tokens)
        if isinstance(prompt, list | tuple) or getattr(prompt, "ndim", None) == 1:
            self._check_length(len(prompt), name)
        return check_token_ids(prompt, self.config.vocab_size, name)

    def _encode(self, text: str, name: str, special_tokens: bool) -> list[int]:
        if not text:
            return []
        self._need_tokenizer("a text prompt")
        if len(text) > 8 * self.max_model_len:  # refuse a huge text without tokenising it
            self._check_length(len(text) // self._longest_token, name, "at least ")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode at character {error.start}; decode it as UTF-8") from None
        return self.tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)

    def _check_length(self, tokens: int, name: str, about: str = "") -> None:
        if tokens >= self.max_model_len:
            raise PromptTooLong(
                f"{name} has {about}{tokens} tokens, which leaves no room for an answer in "
                f"max_model_len={self.max_model_len}; shorten it or raise max_model_len"
            )
        if tokens > self.pool.tokens:
            held, token_bytes, offloaded = self.pool
            remedy = "num_host_blocks" if offloaded else "num_kv_blocks or gpu_memory_utilization"
            raise PromptTooLong(
                f"{name} has {about}{tokens} tokens, and the KV cache holds {held}{' in host memory' * offloaded} "
                f"({tokens * token_bytes / GIB:.3g} GiB against {held * token_bytes / GIB:.3g}); shorten it, or raise "
                f"{remedy}{', or pass enable_cpu_offload=True' * (not offloaded)}"
            )

    def _check(self, params: SamplingParams) -> None:
        vocab, layers = self.config.vocab_size, self.config.num_hidden_layers
        if params.stop:
            self._need_tokenizer("a stop string")
        if params.stop_token_ids:
            check_token_ids(params.stop_token_ids, vocab, "stop_token_ids")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > vocab:
            raise ValueError(f"logprobs and prompt_logprobs must be at most the vocabulary's size, {vocab}")
        for number in params.hidden_states:
            if not -layers - 1 <= number <= layers:
                raise ValueError(f"hidden_states must be from {-layers - 1} to {layers} for this model, not {number}")

    def _need_tokenizer(self, what: str) -> None:
        if self.tokenizer is None:
            raise ValueError(
                f"{what} needs a tokenizer, and the model has none or skip_tokenizer_init is set; name one with "
                "tokenizer= (--tokenizer), or work with token ids"
            )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))
