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

# A text with more characters than this for each token of the context may be refused without being tokenised.
_USUAL_CHARACTERS_PER_TOKEN = 8


def as_batch(prompts: Any) -> list[Any]:
    """Return one prompt or conversation, or several, as a list of them."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, bytes | Mapping) or not hasattr(prompts, "__iter__"):
        raise ValueError(
            f"prompts must be a string, a list of token ids or a list of those, not {type(prompts).__name__}"
        )
    prompts = list(prompts)
    is_single = bool(prompts) and isinstance(prompts[0], Number | Mapping)
    return [prompts] if is_single else prompts


def params_for_each(params: Params, num_prompts: int, sampling_params: Params = None) -> list[SamplingParams]:
    """Return a checked copy for each prompt, since the caller may have changed fields or may change them later.

    `sampling_params` is vLLM's name for `params`.
    """
    if sampling_params is not None:
        if params is not None:
            raise ValueError("give params or sampling_params, not both")
        params = sampling_params
    if params is None:
        params = SamplingParams()
    of_each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * num_prompts
    if len(of_each) != num_prompts:
        raise ValueError(
            f"{len(of_each)} sampling params were given for {num_prompts} prompts; give one, or one for each"
        )
    if not all(isinstance(entry, SamplingParams) for entry in of_each):
        raise ValueError("params must be a SamplingParams or a list of them")
    return [dataclasses.replace(entry) for entry in of_each]


class PromptTooLong(ValueError):
    """A prompt leaves no room for an answer in the context, or does not fit the KV cache."""


class KVCapacity(NamedTuple):
    """The size of the KV cache, which bounds the length of one sequence."""

    tokens: int
    bytes_per_token: float  # over all ranks
    offloaded: bool


class InputProcessor:
    """Makes requests. Every check of a request is here, so that a batch is refused whole before any of it runs."""

    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        *,
        eos_token_ids: set[int],
        max_model_len: int,
        capacity: KVCapacity,
        seed: int | None,
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._max_model_len = max_model_len
        self._capacity = capacity
        self._seeds = random.Random(seed)  # for requests that have none

    def make_requests(
        self,
        prompts: list[Any],
        params: list[SamplingParams],
        adapters: list[Adapter | None],
        *,
        add_special_tokens: bool = True,
    ) -> list[Request]:
        """Return a request for each prompt. The text of a chat template has its special tokens already."""
        prompt_ids = [
            self._token_ids(prompt, f"prompt {number}", add_special_tokens) for number, prompt in enumerate(prompts)
        ]
        for request_params in params:
            self._check_params(request_params)
        return [self._make_request(*entry) for entry in zip(prompt_ids, params, adapters, strict=True)]

    def render_chat(
        self, messages: Conversation, template_kwargs: Mapping[str, Any] | None, adapter: Adapter | None = None
    ) -> str:
        """Return the text of a conversation, up to the start of the assistant's turn."""
        from jinja2 import TemplateError

        self._require_tokenizer("chat")
        if not self._tokenizer.chat_template:
            raise ValueError("this model has no chat template; use generate with a plain prompt")
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError("a conversation must be a non-empty list of {'role': ..., 'content': ...} messages")
        for number, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise ValueError(f"message {number} must be a dict with a 'role' and a 'content'")
            if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
                raise ValueError(f"the 'content' of message {number} must be a string")
        options = {"add_generation_prompt": True, **(template_kwargs or {}), "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(list(messages), **options)
        except TemplateError as error:
            raise ValueError(f"the model's chat template refused the conversation: {error}") from None

    def _make_request(self, prompt: list[int], params: SamplingParams, adapter: Adapter | None) -> Request:
        return Request(
            prompt,
            params,
            max_len=min(self._max_model_len, self._capacity.tokens + 1),  # the last token needs no KV
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            eos_token_ids=self._eos_token_ids,
            hidden_layers=[number % (self._config.num_hidden_layers + 1) for number in params.hidden_states],
            tokenizer=None if self._tokenizer is None else self._tokenizer.backend_tokenizer,
            lora=adapter,
        )

    def _token_ids(self, prompt: Any, name: str, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._encode(prompt, name, add_special_tokens)
        if isinstance(prompt, list | tuple) or getattr(prompt, "ndim", None) == 1:
            self._check_length(len(prompt), name)
        return check_token_ids(prompt, self._config.vocab_size, name)

    def _encode(self, text: str, name: str, add_special_tokens: bool) -> list[int]:
        if not text:
            return []
        self._require_tokenizer("a text prompt")
        if len(text) > _USUAL_CHARACTERS_PER_TOKEN * self._max_model_len:
            self._check_length(len(text) // self._longest_token, name, is_lower_bound=True)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode at character {error.start}; decode it as UTF-8") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _check_length(self, num_tokens: int, name: str, is_lower_bound: bool = False) -> None:
        length = f"at least {num_tokens} tokens" if is_lower_bound else f"{num_tokens} tokens"
        if num_tokens >= self._max_model_len:
            raise PromptTooLong(
                f"{name} has {length}, which leaves no room for an answer in "
                f"max_model_len={self._max_model_len}; shorten it or raise max_model_len"
            )
        capacity = self._capacity
        if num_tokens > capacity.tokens:
            if capacity.offloaded:
                place, remedy = " in host memory", "num_host_blocks"
            else:
                place, remedy = "", "num_kv_blocks or gpu_memory_utilization, or pass enable_cpu_offload=True"
            needed_gib = num_tokens * capacity.bytes_per_token / GIB
            capacity_gib = capacity.tokens * capacity.bytes_per_token / GIB
            raise PromptTooLong(
                f"{name} has {length}, and the KV cache holds {capacity.tokens}{place} "
                f"({needed_gib:.3g} GiB against {capacity_gib:.3g}); shorten it, or raise {remedy}"
            )

    def _check_params(self, params: SamplingParams) -> None:
        """Check what `SamplingParams` cannot, because it depends on the model."""
        vocab_size = self._config.vocab_size
        layers = self._config.num_hidden_layers
        if params.stop:
            self._require_tokenizer("a stop string")
        if params.stop_token_ids:
            check_token_ids(params.stop_token_ids, vocab_size, "stop_token_ids")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > vocab_size:
            raise ValueError(f"logprobs and prompt_logprobs must be at most the vocabulary's size, {vocab_size}")
        for number in params.hidden_states:
            if not -layers - 1 <= number <= layers:
                raise ValueError(f"hidden_states must be from {-layers - 1} to {layers} for this model, not {number}")

    def _require_tokenizer(self, feature: str) -> None:
        if self._tokenizer is None:
            raise ValueError(
                f"{feature} needs a tokenizer, and the model has none or skip_tokenizer_init is set; name one with "
                "tokenizer= (--tokenizer), or work with token ids"
            )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))
