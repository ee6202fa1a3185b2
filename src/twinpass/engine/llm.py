"""`LLM`, the engine's public front."""

import gc
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from ..checks import integer
from ..layers.state import declared_states
from ..models import CausalLM
from ..models.config import UNLIMITED_CONTEXT, context_length, context_remedy
from ..models.load import ModelLoader, find_device
from ..ops.runtime.capture import garbage_collector_paused
from .cache.memory import fit_default_batch
from .config import EngineConfig
from .core import Engine
from .execution.libraries import start_gpu_libraries
from .input_processor import Conversation, InputProcessor, KVCapacity, Params, as_batch, params_for_each
from .lora.adapters import AdapterCache, AdapterName, AdapterNames
from .offload.support import check_offload_support
from .origins import check_model_object, find_end_tokens, find_tokenizer
from .outputs import RequestOutput, make_request_output
from .parallel.driver import ParallelEngine
from .progress import progress_bar
from .sampling.params import SamplingParams
from .scheduling.pages import pages_per_window
from .scheduling.request import Adapter, Request
from .shared_engine import SharedEngine
from .shared_model import SharedModel
from .weights import NamedTensors

PromptType = str | Sequence[int]
DEFAULT_MAX_NUM_SEQS = 256  # unless their recurrent states would take too much memory
DEFAULT_UNLIMITED_LENGTH = 2**20  # the `max_model_len` of a model whose context has no limit


class LLM:
    """An inference engine for one model, from a folder or a hub id. docs/engine.md describes each argument.

    A quantised checkpoint needs no argument. `quantization` quantises a float one as it is read: it is "fp8",
    "fp8_weight_only", "int4" or "nf4".

    `model` may also be a model from `load_model`. The engine then runs on that model's own weights and with its
    adapter, and follows them as they train.
    """

    @garbage_collector_paused()
    @torch.inference_mode(False)
    def __init__(
        self,
        model: str | os.PathLike[str] | CausalLM,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        backend: str = "auto",
        *,
        max_model_len: int | None = None,
        max_num_batched_tokens: int | None = None,
        max_num_seqs: int | None = None,
        block_size: int = 64,
        num_kv_blocks: int | None = None,
        gpu_memory_utilization: float = 0.9,
        enforce_eager: bool = False,
        enable_prefix_caching: bool = True,
        max_loras: int = 4,
        enable_cpu_offload: bool = False,
        num_host_blocks: int | None = None,
        tensor_parallel_size: int = 1,
        exact: bool = False,
        logprobs_mode: str = "raw",
        seed: int | None = None,
        tokenizer: Any = None,
        skip_tokenizer_init: bool = False,
        load_format: str = "auto",
        config_overrides: Mapping[str, Any] | None = None,
        revision: str | None = None,
        max_lora_rank: int | None = None,
        num_state_snapshots: int | None = None,
        quantization: str | None = None,
        max_kv_blocks: int | None = None,
        eos_token_ids: Iterable[int] | None = None,
        watch_weights: bool = True,
    ) -> None:
        if enable_cpu_offload not in (True, False) or (num_host_blocks is not None and not enable_cpu_offload):
            raise ValueError("enable_cpu_offload must be True or False, and num_host_blocks needs it to be True")
        if exact and (enable_cpu_offload or tensor_parallel_size != 1):
            raise ValueError("exact=True goes with neither enable_cpu_offload nor tensor_parallel_size; leave one out")
        if num_state_snapshots and not enable_prefix_caching:
            raise ValueError("num_state_snapshots needs enable_prefix_caching=True; leave one out")
        if not (watch_weights or isinstance(model, CausalLM)):
            raise ValueError("watch_weights=False needs a model from load_model; leave it out")
        seed = None if seed is None else integer("seed", seed)

        # Everything that can be refused is refused before the weights are read.
        loading_options: dict[str, Any] = {
            "dtype": dtype,
            "device": device,
            "backend": backend,
            "exact": exact,
            "load_format": load_format,
            "overrides": dict(config_overrides or {}),
            "revision": revision,
            "quantization": quantization,
        }
        origin: ModelLoader | CausalLM
        libraries_started = None
        if isinstance(model, torch.nn.Module):
            check_model_object(model, loading_options, is_divided=enable_cpu_offload or tensor_parallel_size != 1)
            origin = model
        else:
            libraries_started = start_gpu_libraries(find_device(device), backend)
            origin = ModelLoader.read(model, **loading_options)
        if max_num_batched_tokens is None:
            max_num_batched_tokens = 16384 if origin.device.type == "cuda" else 1024
        if max_model_len is None:
            context = context_length(origin.config)
            max_model_len = DEFAULT_UNLIMITED_LENGTH if context == UNLIMITED_CONTEXT else context
        requested_config = EngineConfig(
            max_model_len=max_model_len,
            max_num_batched_tokens=max_num_batched_tokens,
            max_num_seqs=DEFAULT_MAX_NUM_SEQS if max_num_seqs is None else max_num_seqs,
            block_size=block_size,
            num_kv_blocks=num_kv_blocks,
            gpu_memory_utilization=gpu_memory_utilization,
            max_loras=max_loras,
            max_lora_rank=max_lora_rank,
            logprobs_mode=logprobs_mode,
            enable_cpu_offload=enable_cpu_offload,
            num_host_blocks=num_host_blocks,
            tensor_parallel_size=tensor_parallel_size,
            num_state_snapshots=num_state_snapshots if enable_prefix_caching else 0,
            max_kv_blocks=max_kv_blocks,
            shares_model=isinstance(origin, CausalLM),
        )
        config = _fit_to_model(requested_config, origin)
        self.max_model_len = max_model_len
        self.tokenizer = None if skip_tokenizer_init else find_tokenizer(origin, tokenizer)
        eos_ids = find_end_tokens(origin, self.tokenizer, given=eos_token_ids)

        engine: Engine
        if isinstance(origin, CausalLM):
            engine = SharedEngine(
                SharedModel(origin, max_lora_rank),
                fit_default_batch(config, origin) if max_num_seqs is None else config,
                enforce_eager=enforce_eager,
                prefix_caching=enable_prefix_caching,
                watch_weights=watch_weights,
            )
        else:
            whole_model = origin.build() if tensor_parallel_size == 1 else None
            if libraries_started is not None:
                libraries_started.result()
            if whole_model is None:
                engine = ParallelEngine(origin, config, prefix_caching=enable_prefix_caching)
            else:
                if max_num_seqs is None:
                    config = fit_default_batch(config, whole_model)
                engine = Engine(whole_model, config, enforce_eager=enforce_eager, prefix_caching=enable_prefix_caching)
        self._engine: Engine | None = engine
        num_pages = engine.runner.cache.num_pages
        self.num_kv_blocks = engine.runner.ring_pages if config.enable_cpu_offload else num_pages
        self.num_host_blocks = num_pages if config.enable_cpu_offload else 0
        self.input_processor = InputProcessor(
            origin.config,
            self.tokenizer,
            eos_token_ids=eos_ids,
            max_model_len=max_model_len,
            capacity=_kv_capacity(engine),
            seed=seed,
        )
        self.adapters = AdapterCache(
            2 * max_loras,
            tokenizer=self.tokenizer,
            read_tokenizers=not skip_tokenizer_init,
            max_rank=max_lora_rank,
            base=engine.runner.model,
        )

    @property
    def engine(self) -> Engine:
        """The engine behind this front, which the server steps by itself."""
        if self._engine is None:
            raise ValueError("this LLM is closed; make a new one")
        return self._engine

    @property
    def model(self) -> CausalLM:
        """The model that the engine runs, of the same class as `load_model` returns."""
        if self.engine.config.tensor_parallel_size > 1:
            raise ValueError("with tensor_parallel_size above 1 no process holds the whole model; use load_model")
        return self.engine.share_model()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: Params = None,
        use_tqdm: bool = True,
        lora: AdapterNames = None,
        *,
        sampling_params: Params = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, each a string or a list of token ids. Results come in the same order.

        `lora` is an adapter's folder or its name from `update_adapter`, or a list with one or None for each prompt.
        """
        batch = as_batch(prompts)
        requests = self._make_requests(batch, params_for_each(params, len(batch), sampling_params), lora)
        return self._run_to_completion(batch, requests, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        use_tqdm: bool = True,
        *,
        lora: AdapterNames = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        sampling_params: Params = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the chat template of its adapter, or else of the model."""
        conversations = as_batch(messages) or [[]]  # an empty list is one empty conversation, which is refused
        adapters = self._resolve_adapters(lora, len(conversations))
        texts = [
            self.input_processor.render_chat(conversation, chat_template_kwargs, adapter)
            for conversation, adapter in zip(conversations, adapters, strict=True)
        ]
        params = params_for_each(params, len(texts), sampling_params)
        requests = self.input_processor.make_requests(texts, params, adapters, add_special_tokens=False)
        return self._run_to_completion(texts, requests, use_tqdm)

    def stream(
        self,
        prompt: PromptType | Conversation,
        params: SamplingParams | None = None,
        *,
        lora: AdapterName = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """Yield the answer to a prompt or a conversation in pieces, which join to the text that `generate` gives.

        Closing the iterator cancels the request.
        """
        engine = self.engine
        batch = as_batch(prompt) or [[]]
        checked_params = params_for_each(params, 1)
        if len(batch) > 1 or checked_params[0].n > 1:
            raise ValueError("stream takes one prompt and n=1; use generate for more")
        (adapter,) = self._resolve_adapters(lora, 1)
        if self.input_processor.tokenizer_for(adapter) is None:
            raise ValueError("stream yields text, so it needs a tokenizer; use generate for token ids")
        is_chat = _is_conversation(batch[0])
        if is_chat:
            batch = [self.input_processor.render_chat(batch[0], chat_template_kwargs, adapter)]
        (request,) = self.input_processor.make_requests(
            batch, checked_params, [adapter], add_special_tokens=not is_chat
        )
        return _stream_text(engine, request)

    def reset_prefix_cache(self) -> None:
        """Forget cached prompts. The engine does so itself when the weights change."""
        self.engine.forget_prefixes()

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite some or all weights in place. The graphs stay, and all that the old weights computed is dropped.

        With `quantization`, floats are quantised as the checkpoint's were. A bad name or shape changes nothing.
        """
        self.engine.update_weights(named_tensors)

    def update_adapter(self, name: str, model: torch.nn.Module) -> None:
        """Copy the adapter of a model from `load_model`, and serve it from now on wherever `lora=name` is given.

        It is written over the earlier one of that name on the device, so the graphs stay. Requests that are running
        finish with the earlier one.
        """
        self.adapters.update(name, model, self.engine.whole_model)

    def remove_adapter(self, name: str) -> None:
        """Forget an adapter from `update_adapter`. Requests that are running finish with it."""
        self.adapters.remove(name)

    def sleep(self) -> None:
        """Give back the GPU's memory until `wake_up`. The weights wait on the host, where they can be updated.

        An engine around a model object gives back its cache alone, and keeps its graphs.
        """
        self.engine.sleep()

    def wake_up(self) -> None:
        """Take back what `sleep` gave up. The cache starts empty."""
        self.engine.wake_up()

    def close(self) -> None:
        """Give back the memory of the weights, the cache and the graphs."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()
            self.adapters = AdapterCache(capacity=0)
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _resolve_adapters(self, lora: AdapterNames, num_prompts: int) -> list[Adapter | None]:
        named = self.adapters.resolve(lora, num_prompts, self.engine.whole_model)
        own_adapter = self.engine.own_adapter()
        return [adapter or own_adapter for adapter in named]

    def _make_requests(self, prompts: list[Any], params: list[SamplingParams], lora: AdapterNames) -> list[Request]:
        return self.input_processor.make_requests(prompts, params, self._resolve_adapters(lora, len(prompts)))

    def _run_to_completion(self, prompts: list[Any], requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        """Step the engine until all these requests have finished. If one fails, the others are aborted."""
        engine = self.engine
        model = engine.whole_model
        try:
            engine.add(_in_admission_order(requests, engine.config.max_loras))
            with progress_bar(requests, shown=use_tqdm and bool(requests)) as update_bar:
                for request in requests:
                    while not request.done:
                        engine.step()
                        update_bar()
                    if request.error is not None:
                        raise request.error
        finally:
            engine.abort(requests)
        texts = [prompt if isinstance(prompt, str) else None for prompt in prompts]
        return [make_request_output(request, text, model) for request, text in zip(requests, texts, strict=True)]


def _fit_to_model(config: EngineConfig, origin: ModelLoader | CausalLM) -> EngineConfig:
    """Check the config against the model's context and states, and turn offload off if nothing is paged."""
    context = context_length(origin.config)
    if config.max_model_len > context:
        raise ValueError(
            f"max_model_len={config.max_model_len} exceeds the model's context of {context}; lower it, or "
            f"{context_remedy(origin.config)}"
        )
    skeleton = origin if isinstance(origin, CausalLM) else origin.skeleton()
    if config.enable_cpu_offload:
        check_offload_support(skeleton, config.max_model_len)
    states = declared_states(skeleton)
    if origin.backend == "triton":
        for state in states:
            state.check_kernel_limits(config.cache_settings(origin.dtype, origin.exact))
    has_pages = any(state.is_paged for state in states)
    return config if has_pages else replace(config, enable_cpu_offload=False)


def _kv_capacity(engine: Engine) -> KVCapacity:
    """Return how long a sequence the cache can hold. A group whose pool holds its window sets no limit."""
    config = engine.config
    groups = engine.runner.cache.paged_groups
    window_pages = {group: pages_per_window(group.window, config.block_size) for group in groups if group.window}
    limiting = [group for group in groups if group not in window_pages or group.num_units < window_pages[group]]
    return KVCapacity(
        tokens=min((group.num_units * config.block_size for group in limiting), default=config.max_model_len),
        bytes_per_token=config.tensor_parallel_size * sum(group.unit_bytes for group in limiting) / config.block_size,
        offloaded=config.enable_cpu_offload,
        pages_for_any_length=max(window_pages.values(), default=None) if len(window_pages) == len(groups) else None,
    )


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def _in_admission_order(requests: list[Request], max_loras: int) -> list[Request]:
    """Put the requests of each adapter together if not all adapters fit one step, since admission is in order."""
    adapters = dict.fromkeys(request.lora for request in requests)
    if len(adapters.keys() - {None}) <= max_loras:
        return requests
    order = {adapter: number for number, adapter in enumerate(adapters)}
    return sorted(requests, key=lambda request: order[request.lora])


def _stream_text(engine: Engine, request: Request) -> Iterator[str]:
    """Step the engine, and yield the text of the request's one sequence as it becomes final."""
    detokenizer = request.sequences[0].detokenizer
    assert detokenizer is not None
    num_yielded = 0
    done = False
    try:
        engine.add([request])
        while not done:
            if not request.done:
                engine.step()
            if request.error is not None:
                raise request.error
            done = request.done
            text = detokenizer.text if done else detokenizer.settled_text()
            piece = text[num_yielded:]
            num_yielded += len(piece)
            if piece:
                yield piece
                engine.resume_after_pause()
    finally:
        engine.abandon(request)
