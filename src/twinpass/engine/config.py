from dataclasses import dataclass

from ..checks import integer, real


@dataclass(frozen=True)
class EngineConfig:
    """What an engine is built for, as `LLM` names them."""

    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    block_size: int
    num_kv_blocks: int | None
    gpu_memory_utilization: float
    max_loras: int = 1
    paged: bool = True  # False for a model with no KV
    logprobs_mode: str = "raw"
    offload: bool = False
    num_host_blocks: int | None = None
    ranks: int = 1

    def __post_init__(self) -> None:
        integer("max_model_len", self.max_model_len, 2)
        integer("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        integer("max_num_seqs", self.max_num_seqs, 1, 16384)
        integer("block_size", self.block_size, 1, 4096)
        for name in ("num_kv_blocks", "num_host_blocks"):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), 1)
        integer("tensor_parallel_size", self.ranks, 1, 64)
        integer("max_loras", self.max_loras, 1, 64)
        real("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        if self.logprobs_mode not in ("raw", "tempered"):
            raise ValueError(f"logprobs_mode must be 'raw' or 'tempered', not {self.logprobs_mode!r}")

    @property
    def step_samples(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def step_tokens(self) -> int:
        return min(self.max_num_batched_tokens, self.max_num_seqs * self.max_model_len)

    @property
    def page_tokens(self) -> int:
        """Without KV, a sample holds one page of no bytes, whatever its length."""
        return self.block_size if self.paged else self.max_model_len

    @property
    def sample_pages(self) -> int:
        return -(-self.max_model_len // self.page_tokens)
