"""`LLM`, the engine's public front."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from ..checks import integer
from ..models import CausalLM
from ..models.config import context_length
from ..models.families import is_rwkv
from ..models.load import ModelLoader
from ..models.tokenizer import eos_token_ids, load_tokenizer, named_tokenizer
from ..ops.attention import MAX_HEAD_DIM
from ..ops.moba import Chunking, check_kernel_limits
from .config import EngineConfig
from .core import Engine
from .execution.graphs import collector_paused
from .input_processor import Conversation, Intake, Params, Pool, as_batch, each_params
from .lora.adapters import Library, Name, Names
from .outputs import RequestOutput, request_output
from .parallel.leader import ParallelEngine
from .progress import progress_bar
from .sampling.params import SamplingParams
from .scheduling.request import Request
from .weights import Named

Prompt = str | Sequence[int]
RWKV_LENGTH = 2**20  # the default for models that have no context limit


class LLM:
    """An inference engine for one model, from a folder or a hub id. docs/engine.md describes each argument."""

    @collector_paused()
    @torch.inference_mode(False)
    def __init__(
        self,
        model: str | os.PathLike[str],
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        backend: str = "auto",
        *,
        max_model_len: int | None = None,
        max_num_batched_tokens: int | None = None,
        max_num_seqs: int = 256,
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
        tokenizer: str | os.PathLike[str] | None = None,
        skip_tokenizer_init: bool = False,
        load_format: str = "auto",
        config_overrides: Mapping[str, Any] | None = None,
    ) -> None:
        if enable_cpu_offload not in (True, False) or (num_host_blocks is not None and not enable_cpu_offload):
            raise ValueError("enable_cpu_offload must be True or False, and num_host_blocks needs it to be True")
        if exact and (enable_cpu_offload or tensor_parallel_size != 1):
            raise ValueError("exact=True goes with neither enable_cpu_offload nor tensor_parallel_size; leave one out")
        seed = None if seed is None else integer("seed", seed)
        loader = ModelLoader.read(model, dtype, device, backend, exact, load_format, dict(config_overrides or {}))
        config, folder = loader.config, loader.source.folder
        if max_num_batched_tokens is None:
            max_num_batched_tokens = 16384 if loader.device.type == "cuda" else 1024
        if max_model_len is None:
            max_model_len = RWKV_LENGTH if is_rwkv(config) else context_length(config)
        self.max_model_len, paged = max_model_len, not is_rwkv(config) or bool(config.moba_layers)
        limits = EngineConfig(
            self.max_model_len, max_num_batched_tokens, max_num_seqs, block_size, num_kv_blocks, gpu_memory_utilization,
            max_loras, paged, logprobs_mode, enable_cpu_offload and paged, num_host_blocks, tensor_parallel_size,
        )  # fmt: skip
        if self.max_model_len > context_length(config):
            raise ValueError(
                f"max_model_len={max_model_len} exceeds the model's context of {context_length(config)}; lower it, or "
                "extend the context with config_overrides={'max_position_embeddings': ...}"
            )
        if loader.backend == "triton" and config.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"head_dim {config.head_dim} exceeds the kernels' {MAX_HEAD_DIM}; use backend='torch'")
        if loader.backend == "triton" and is_rwkv(config) and paged:
            chunking = Chunking.of(config.moba_chunk_size, config.moba_past_chunks, self.max_model_len)
            check_kernel_limits(config.head_dim, chunking)
        self.tokenizer = None
        if not skip_tokenizer_init:
            self.tokenizer = load_tokenizer(folder, config) if tokenizer is None else named_tokenizer(tokenizer, config)
        ends = eos_token_ids(folder, config, self.tokenizer)
        self._engine: Engine | None
        if limits.ranks == 1:
            self._engine = Engine(loader.build(), limits, enforce_eager, enable_prefix_caching)
        else:
            self._engine = ParallelEngine(loader, limits, enable_prefix_caching)
        cache, ring = self._engine.runner.cache, self._engine.runner.ring
        self.num_kv_blocks, self.num_host_blocks = (ring.pages, cache.pages) if ring else (cache.pages * paged, 0)
        pool = Pool(
            cache.pages * limits.page_tokens, limits.ranks * cache.page_bytes / limits.page_tokens, limits.offload
        )
        self.intake = Intake(config, self.tokenizer, ends, self.max_model_len, pool, seed)
        self.adapters = Library(2 * max_loras)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ValueError("this LLM is closed; make a new one")
        return self._engine

    @property
    def model(self) -> CausalLM:
        """The model that the engine runs, of the same class as `load_model` returns."""
        if self.engine.limits.ranks > 1:
            raise ValueError("with tensor_parallel_size above 1 no process holds the whole model; use load_model")
        return self.engine.model

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, use_tqdm: bool = True, lora: Names = None,
        *, sampling_params: Params = None,
    ) -> list[RequestOutput]:  # fmt: skip
        """Complete one prompt or many, each a string or a list of token ids. Results come in the same order.

        `lora` is the folder of an adapter, or a list with a folder or None for each prompt.
        """
        batch = as_batch(prompts)
        return self._run(batch, self._requests(batch, each_params(params, len(batch), sampling_params), lora), use_tqdm)

    def chat(
        self, messages: Conversation | Sequence[Conversation], params: Params = None, use_tqdm: bool = True,
        *, lora: Names = None, chat_template_kwargs: Mapping[str, Any] | None = None, sampling_params: Params = None,
    ) -> list[RequestOutput]:  # fmt: skip
        """Answer one conversation or many, through the model's chat template."""
        texts = [self.intake.render(own, chat_template_kwargs) for own in as_batch(messages) or [[]]]
        own = each_params(params, len(texts), sampling_params)
        return self._run(texts, self._requests(texts, own, lora, False), use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, params: SamplingParams | None = None,
        *, lora: Name = None, chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:  # fmt: skip
        """Yield the answer to a prompt or a conversation in pieces, which join to the text that `generate` gives.

        Closing the iterator cancels the request.
        """
        engine, batch = self.engine, as_batch(prompt) or [[]]
        own = each_params(params, 1)
        if len(batch) > 1 or own[0].n > 1:
            raise ValueError("stream takes one prompt and n=1; use generate for more")
        if self.tokenizer is None:
            raise ValueError("stream yields text, so it needs a tokenizer; use generate for token ids")
        chat = isinstance(batch[0], list) and any(isinstance(message, Mapping) for message in batch[0][:1])
        texts = [self.intake.render(batch[0], chat_template_kwargs)] if chat else batch
        return _pieces(engine, self._requests(texts, own, lora, not chat)[0])

    def reset_prefix_cache(self) -> None:
        """Forget cached prompts. The engine does so itself when weights change, unless that is through `.data`."""
        self.engine.forget_prefixes()

    def update_weights(self, named_tensors: Named) -> None:
        """Overwrite some or all weights in place. The graphs stay, and all that the old weights computed is dropped.

        A bad name or shape changes nothing.
        """
        self.engine.update_weights(named_tensors)

    def sleep(self) -> None:
        """Give back the GPU's memory until `wake_up`. The weights wait on the host, where they can be updated."""
        self.engine.sleep()

    def wake_up(self) -> None:
        self.engine.wake_up()

    def close(self) -> None:
        """Give back the memory of the weights, the cache and the graphs."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()
            self.adapters = Library(0)
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _requests(
        self, prompts: list[Any], params: list[SamplingParams], lora: Names, special: bool = True
    ) -> list[Request]:
        return self.intake.requests(prompts, params, self.adapters.each(lora, len(prompts), self.engine.whole), special)

    def _run(self, prompts: list[Any], requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        engine = self.engine
        layers, dtype = engine.model.config.num_hidden_layers, engine.model.dtype
        try:
            # Requests are admitted in order, so where not all adapters fit a step, those of one go together.
            turns = {lora: turn for turn, lora in enumerate(dict.fromkeys(request.lora for request in requests))}
            crowded = len(turns.keys() - {None}) > engine.scheduler.max_loras
            engine.add(sorted(requests, key=lambda request: turns[request.lora]) if crowded else requests)
            with progress_bar(requests, use_tqdm and bool(requests)) as tick:
                for request in requests:
                    while not request.done:
                        engine.step()
                        tick()
                    if request.error is not None:
                        raise request.error
        finally:
            engine.abort(requests)
        texts = [prompt if isinstance(prompt, str) else None for prompt in prompts]
        return [request_output(request, text, layers, dtype) for request, text in zip(requests, texts, strict=True)]


def _pieces(engine: Engine, request: Request) -> Iterator[str]:
    text, given, done = request.samples[0].text, 0, False
    assert text is not None
    try:
        engine.add([request])
        while not done:
            if not request.done:
                engine.step()
            if request.error is not None:
                raise request.error
            done = request.done
            piece = (text.value if done else text.settled())[given:]
            given += len(piece)
            if piece:
                yield piece
    finally:
        engine.abort([request])
