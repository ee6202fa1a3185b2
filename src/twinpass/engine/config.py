"""The sizes and modes for which an engine is built."""

from dataclasses import dataclass

import torch

from ..checks import integer, real
from ..layers.state import CacheSettings

MAX_LORA_RANK = 1024


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The checked arguments of `LLM` that shape its engine, under the same names."""

    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    block_size: int
    num_kv_blocks: int | None
    gpu_memory_utilization: float
    max_loras: int = 1
    max_lora_rank: int | None = None
    logprobs_mode: str = "raw"
    enable_cpu_offload: bool = False
    num_host_blocks: int | None = None
    tensor_parallel_size: int = 1
    num_state_snapshots: int | None = None
    max_kv_blocks: int | None = None
    shares_model: bool = False  # `LLM` was given a model object, whose trainer can borrow the cache's memory

    def __post_init__(self) -> None:
        integer("max_model_len", self.max_model_len, 2)
        integer("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        integer("max_num_seqs", self.max_num_seqs, 1, 16384)
        integer("block_size", self.block_size, 1, 4096)
        if self.num_kv_blocks is not None:
            integer("num_kv_blocks", self.num_kv_blocks, 1)
        if self.max_kv_blocks is not None:
            integer("max_kv_blocks", self.max_kv_blocks, 1)
            if self.num_kv_blocks is not None or self.enable_cpu_offload:
                raise ValueError("max_kv_blocks goes with neither num_kv_blocks nor enable_cpu_offload; leave one out")
        if self.num_host_blocks is not None:
            integer("num_host_blocks", self.num_host_blocks, 1)
        if self.num_state_snapshots is not None:
            integer("num_state_snapshots", self.num_state_snapshots, 0)
        integer("tensor_parallel_size", self.tensor_parallel_size, 1, 64)
        integer("max_loras", self.max_loras, 1, 64)
        if self.max_lora_rank is not None:
            integer("max_lora_rank", self.max_lora_rank, 1, MAX_LORA_RANK)
        real("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        if self.logprobs_mode not in ("raw", "tempered"):
            raise ValueError(f"logprobs_mode must be 'raw' or 'tempered', not {self.logprobs_mode!r}")

    @property
    def max_step_sequences(self) -> int:
        """The most sequences in one step, each of which brings at least one token."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def max_step_tokens(self) -> int:
        """The most tokens in one step."""
        return min(self.max_num_batched_tokens, self.max_num_seqs * self.max_model_len)

    @property
    def max_pages_per_sequence(self) -> int:
        """The pages that a sequence of `max_model_len` tokens holds in a paged group without a window."""
        return -(-self.max_model_len // self.block_size)

    @property
    def max_useful_pages(self) -> int:
        """The pages that `max_num_seqs` sequences of full length hold."""
        return self.max_num_seqs * self.max_pages_per_sequence

    def cache_settings(self, dtype: torch.dtype, exact: bool) -> CacheSettings:
        """Return what the state specs of a model in this dtype and mode are told about the engine."""
        return CacheSettings(block_size=self.block_size, max_model_len=self.max_model_len, dtype=dtype, exact=exact)
