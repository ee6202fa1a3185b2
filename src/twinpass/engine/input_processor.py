"""From users' prompts and parameters to checked requests."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..chat import render_prompt
from ..models.families import Config
from ..models.tokenizer.token_ids import check_token_ids
from .cache.memory import GIB
from .sampling.params import SamplingParams
from .scheduling.request import Adapter, Request

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

# A text with more characters than this for each token of the context may be refused without being tokenised.
_USUAL_CHARACTERS_PER_TOKEN = 8
# A longer text than this is counted in pieces before it is tokenised whole.
_PIECE_CHARACTERS = 16384


def as_batch(prompts: Any) -> list[Any]:
    """Return one prompt or conversation, or several, as a list of them."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    _refuse_media(prompts)
    if isinstance(prompts, bytes | Mapping) or not hasattr(prompts, "__iter__"):
        raise ValueError(
            f"prompts must be a string, a list of token ids or a list of those, not {type(prompts).__name__}"
        )
    prompts = list(prompts)
    for prompt in prompts:
        _refuse_media(prompt)
    is_single = bool(prompts) and isinstance(prompts[0], Number | Mapping)
    return [prompts] if is_single else prompts


def _refuse_media(prompt: Any) -> None:
    """Refuse a prompt in the form in which vLLM takes images."""
    if isinstance(prompt, dict) and "multi_modal_data" in prompt:
        raise ValueError("a prompt has multi_modal_data, and twinpass takes no images, video or audio; give text alone")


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
    pages_for_any_length: int | None = None  # if every layer has a window, the `num_kv_blocks` that holds it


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
        self.eos_token_ids = eos_token_ids
        self._max_model_len = max_model_len
        self.capacity = capacity
        self._seeds = random.Random(seed)  # for requests that have none
        self._longest_tokens: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # in characters, by tokenizer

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
            self._token_ids(prompt, f"prompt {number}", adapter, add_special_tokens)
            for number, (prompt, adapter) in enumerate(zip(prompts, adapters, strict=True))
        ]
        for request_params, adapter in zip(params, adapters, strict=True):
            self._check_params(request_params, adapter)
        return [self._make_request(*entry) for entry in zip(prompt_ids, params, adapters, strict=True)]

    def render_chat(
        self, messages: Conversation, template_kwargs: Mapping[str, Any] | None, adapter: Adapter | None = None
    ) -> str:
        """Return the text of a conversation, up to the start of the assistant's turn."""
        tokenizer = self._require_tokenizer("chat", adapter)
        if not tokenizer.chat_template:
            raise ValueError("this model has no chat template; use generate with a plain prompt")
        return render_prompt(tokenizer, messages, template_kwargs=template_kwargs)

    def tokenizer_for(self, adapter: Adapter | None) -> Any:
        """Return the tokenizer of the requests that name this adapter: the one it carries, or else the model's."""
        return self._tokenizer if adapter is None or adapter.tokenizer is None else adapter.tokenizer

    def _make_request(self, prompt: list[int], params: SamplingParams, adapter: Adapter | None) -> Request:
        tokenizer = self.tokenizer_for(adapter)
        return Request(
            prompt,
            params,
            max_len=min(self._max_model_len, self.capacity.tokens + 1),  # the last token needs no KV
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            eos_token_ids=self.eos_token_ids if adapter is None else self.eos_token_ids | adapter.eos_token_ids,
            hidden_layers=[number % (self._config.num_hidden_layers + 1) for number in params.hidden_states],
            tokenizer=None if tokenizer is None else tokenizer.backend_tokenizer,
            lora=adapter,
        )

    def _token_ids(self, prompt: Any, name: str, adapter: Adapter | None, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._encode(prompt, name, adapter, add_special_tokens)
        if isinstance(prompt, list | tuple) or getattr(prompt, "ndim", None) == 1:
            self._check_length(len(prompt), name)
        return check_token_ids(prompt, self._config.vocab_size, name)

    def _encode(self, text: str, name: str, adapter: Adapter | None, add_special_tokens: bool) -> list[int]:
        if not text:
            return []
        tokenizer = self._require_tokenizer("a text prompt", adapter)
        if len(text) > _USUAL_CHARACTERS_PER_TOKEN * self._max_model_len:
            self._check_length(len(text) // self._longest_token(tokenizer), name, is_lower_bound=True)
        if len(text) > _PIECE_CHARACTERS:
            self._check_length_in_pieces(text, name, tokenizer)
        _check_unicode(text, name)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _check_length_in_pieces(self, text: str, name: str, tokenizer: Any) -> None:
        """Count a long text's tokens a piece at a time, and refuse it as soon as there are too many.

        The tokenizer needs some 200 bytes for each character that it is given at once.
        """
        limit = min(self._max_model_len, self.capacity.tokens + 1)
        if text.isascii() and len(text) < limit:  # no character is more than one token
            return
        tokens_per_cut = 2 * self._longest_token(tokenizer) + 16  # more than cutting a word in two can add
        num_tokens = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            _check_unicode(piece, name, start)
            num_tokens += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False)) - tokens_per_cut
            self._check_length(num_tokens, name, is_lower_bound=True)

    def _check_length(self, num_tokens: int, name: str, is_lower_bound: bool = False) -> None:
        length = f"at least {num_tokens} tokens" if is_lower_bound else f"{num_tokens} tokens"
        if num_tokens >= self._max_model_len:
            raise PromptTooLong(
                f"{name} has {length}, which leaves no room for an answer in "
                f"max_model_len={self._max_model_len}; shorten it or raise max_model_len"
            )
        capacity = self.capacity
        if num_tokens > capacity.tokens and capacity.pages_for_any_length is not None:
            raise PromptTooLong(
                f"{name} has {length}, and the KV cache holds {capacity.tokens}, too few to slide the model's window; "
                f"shorten it, or raise num_kv_blocks to {capacity.pages_for_any_length}, with which any length fits"
            )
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

    def _check_params(self, params: SamplingParams, adapter: Adapter | None) -> None:
        """Check what `SamplingParams` cannot, because it depends on the model."""
        vocab_size = self._config.vocab_size
        layers = self._config.num_hidden_layers
        if params.stop:
            self._require_tokenizer("a stop string", adapter)
        if params.stop_token_ids:
            check_token_ids(params.stop_token_ids, vocab_size, "stop_token_ids")
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > vocab_size:
            raise ValueError(f"logprobs and prompt_logprobs must be at most the vocabulary's size, {vocab_size}")
        for number in params.hidden_states:
            if not -layers - 1 <= number <= layers:
                raise ValueError(f"hidden_states must be from {-layers - 1} to {layers} for this model, not {number}")

    def _require_tokenizer(self, feature: str, adapter: Adapter | None) -> Any:
        tokenizer = self.tokenizer_for(adapter)
        if tokenizer is None:
            raise ValueError(
                f"{feature} needs a tokenizer, and the model has none or skip_tokenizer_init is set; name one with "
                "tokenizer= (--tokenizer), or work with token ids"
            )
        return tokenizer

    def _longest_token(self, tokenizer: Any) -> int:
        if tokenizer not in self._longest_tokens:
            self._longest_tokens[tokenizer] = max(map(len, tokenizer.get_vocab()))
        return self._longest_tokens[tokenizer]


def _check_unicode(text: str, name: str, offset: int = 0) -> None:
    """Refuse a text with half a surrogate pair. `offset` is the place of the text in its prompt."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} is not valid Unicode at character {offset + error.start}; decode it as UTF-8"
        ) from None
