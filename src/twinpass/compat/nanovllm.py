"""nano-vllm's interface: `from twinpass.compat.nanovllm import LLM, SamplingParams`."""

import os
from collections.abc import Sequence
from typing import Any

from ..engine import llm
from ..engine.execution.runner import ModelRunner
from ..engine.sampling import params
from ..models.checkpoint.source import Source
from ..models.config import context_length, read_config

__all__ = ["LLM", "SamplingParams"]


class SamplingParams(params.SamplingParams):
    """`twinpass.SamplingParams` with nano-vllm's defaults and its order of positional arguments."""

    def __init__(
        self, temperature: float = 1.0, max_tokens: int = 64, ignore_eos: bool = False, **options: Any
    ) -> None:
        super().__init__(temperature=temperature, max_tokens=max_tokens, ignore_eos=ignore_eos, **options)


class LLM:
    """An engine that takes nano-vllm's keywords, and any other keyword of `twinpass.LLM`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        max_model_len: int | None = None,
        max_num_batched_tokens: int = 16384,
        max_num_seqs: int = 512,
        kvcache_block_size: int = 256,
        num_kvcache_blocks: int = -1,
        **options: Any,
    ) -> None:
        if max_model_len is not None:
            # nano-vllm lowers a length that exceeds the model's context, where `twinpass.LLM` refuses it.
            config = read_config(Source.find(model).config_file, options.get("config_overrides") or {})
            max_model_len = min(max_model_len, context_length(config))
        self._llm = llm.LLM(
            model,
            max_model_len=max_model_len,
            max_num_batched_tokens=max_num_batched_tokens,
            max_num_seqs=max_num_seqs,
            block_size=kvcache_block_size,
            num_kv_blocks=None if num_kvcache_blocks == -1 else num_kvcache_blocks,
            **options,
        )
        self.tokenizer = self._llm.tokenizer

    @property
    def model_runner(self) -> ModelRunner:
        """The runner that holds the model. As in nano-vllm, `model_runner.model.model.layers[i]` takes hooks."""
        self._llm.engine.share_model()
        return self._llm.engine.runner

    def generate(
        self, prompts: Sequence[llm.PromptType], sampling_params: llm.Params, use_tqdm: bool = True
    ) -> list[dict[str, Any]]:
        """Return a dict of "text" and "token_ids" for each sample. As in nano-vllm, the text keeps special tokens."""
        results = []
        for output in self._llm.generate(prompts, sampling_params, use_tqdm):
            for sample in output.outputs:
                text = "" if self.tokenizer is None else self.tokenizer.decode(sample.token_ids)
                results.append({"text": text, "token_ids": sample.token_ids})
        return results

    def exit(self) -> None:
        """Close the engine and free its memory."""
        self._llm.close()
