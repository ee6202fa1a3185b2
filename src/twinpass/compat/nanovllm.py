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
    def __init__(self, temperature: float = 1.0, max_tokens: int = 64, ignore_eos: bool = False, **more: Any) -> None:
        super().__init__(temperature=temperature, max_tokens=max_tokens, ignore_eos=ignore_eos, **more)


class LLM:
    """Takes nano-vllm's keywords, and any other of `twinpass.LLM`."""

    def __init__(
        self, model: str | os.PathLike[str], *, max_model_len: int | None = None, max_num_batched_tokens: int = 16384,
        max_num_seqs: int = 512, kvcache_block_size: int = 256, num_kvcache_blocks: int = -1, **options: Any,
    ) -> None:  # fmt: skip
        self._llm = llm.LLM(
            model,
            max_model_len=None if max_model_len is None else min(max_model_len, _context(model, options)),
            max_num_batched_tokens=max_num_batched_tokens,
            max_num_seqs=max_num_seqs,
            block_size=kvcache_block_size,
            num_kv_blocks=None if num_kvcache_blocks == -1 else num_kvcache_blocks,
            **options,
        )
        self.tokenizer = self._llm.tokenizer

    @property
    def model_runner(self) -> ModelRunner:
        """`model_runner.model.model.layers[i]` takes hooks."""
        return self._llm.engine.runner

    def generate(
        self, prompts: Sequence[llm.Prompt], sampling_params: llm.Params, use_tqdm: bool = True
    ) -> list[dict[str, Any]]:
        samples = [c for output in self._llm.generate(prompts, sampling_params, use_tqdm) for c in output.outputs]
        # nano-vllm's text keeps special tokens.
        decode = (lambda _: "") if self.tokenizer is None else self.tokenizer.decode
        return [{"text": decode(c.token_ids), "token_ids": c.token_ids} for c in samples]

    def exit(self) -> None:
        self._llm.close()


def _context(model: str | os.PathLike[str], options: dict[str, Any]) -> int:
    """nano-vllm lowers `max_model_len` to the model's context, where `twinpass.LLM` refuses it."""
    return context_length(read_config(Source.find(model).config_file, options.get("config_overrides") or {}))
