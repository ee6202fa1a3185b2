"""Sampling from the model that is being trained, on its own weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ...engine.cache.memory import fit_default_batch
from ...engine.config import EngineConfig
from ...engine.execution.graphs import LARGEST_BUCKET
from ...engine.llm import LLM
from ...engine.outputs import RequestOutput
from ...engine.sampling.params import SamplingParams
from ...engine.shared_engine import SharedEngine
from ...models import CausalLM

_BLOCK_SIZE = 64


class Policy:
    """An engine around `model`, with the adapter that it may have, which takes turns with the update on one device.

    Inside `sampling()` the engine has its KV cache, and the weights must not change. Outside, the cache's memory is
    free for the update. Sampling ignores the model's mode, and never changes it.

    The cache holds `max_num_seqs` sequences of `max_model_len` tokens, or as many as fit in `gpu_memory_utilization`
    beside the tensors that exist already. So the optimiser should be made first. If each `num_generations` of those
    sequences share all but their last `max_tokens`, it has room for the shared part only once.
    """

    def __init__(
        self,
        model: CausalLM,
        *,
        eos_token_ids: Iterable[int],
        max_model_len: int,
        max_num_seqs: int,
        num_generations: int = 1,
        max_tokens: int = 0,
        gpu_memory_utilization: float = 0.9,
        max_num_batched_tokens: int | None = None,
        enforce_eager: bool = False,
    ) -> None:
        self.model = model
        self.eos_token_ids = frozenset(eos_token_ids)
        self.max_model_len = max_model_len
        max_num_seqs = min(max_num_seqs, LARGEST_BUCKET)
        prompt_pages = math.ceil((max_model_len - max_tokens) / _BLOCK_SIZE)
        own_pages = math.ceil(max_tokens / _BLOCK_SIZE) + 1  # each sequence copies its prompt's last page
        self._llm = LLM(
            model,
            max_model_len=max_model_len,
            max_num_seqs=_fit_recurrent_states(model, max_num_seqs, max_model_len, gpu_memory_utilization),
            block_size=_BLOCK_SIZE,
            max_kv_blocks=math.ceil(max_num_seqs / num_generations) * prompt_pages + max_num_seqs * own_pages,
            max_num_batched_tokens=max_num_batched_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            enforce_eager=enforce_eager,
            max_loras=1,
            logprobs_mode="tempered",
            skip_tokenizer_init=True,
            eos_token_ids=self.eos_token_ids,
            watch_weights=False,
        )
        self.cache_bytes = self.engine.runner.cache.num_bytes  # On a GPU, torch's statistics leave them out.
        self._llm.sleep()

        # The engine would end a longer sequence early, and the rewards would take that for the model's doing.
        capacity = self._llm.input_processor.capacity.tokens
        if capacity + 1 < max_model_len:
            self.close()
            raise ValueError(
                f"a prompt with its completion may have {max_model_len} tokens, and the KV cache has room for "
                f"{capacity}; lower max_tokens or seq_len, which drops longer prompts, or raise "
                "gpu_memory_utilization"
            )

    @property
    def engine(self) -> SharedEngine:
        """The engine, which sleeps outside `sampling()`."""
        engine = self._llm.engine
        assert isinstance(engine, SharedEngine)
        return engine

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside, `generate` samples from the weights as they are now, and its calls share a prefix cache."""
        if not self.engine.asleep:
            raise RuntimeError("the policy is sampling already")
        try:
            self._llm.wake_up()
        except ValueError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):  # which a run answers by saving a checkpoint
                raise torch.OutOfMemoryError(str(error)) from error
            raise
        try:
            yield
        except torch.OutOfMemoryError as error:
            error.add_note("Sampling ran out of memory beside its KV cache. Lower gpu_memory_utilization.")
            raise
        finally:
            self._llm.sleep()

    def generate(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams | Sequence[SamplingParams]
    ) -> list[RequestOutput]:
        """Complete lists of token ids. The outputs have no text, and logprobs are at each prompt's temperature."""
        if self.engine.asleep:
            raise RuntimeError("call generate inside `with policy.sampling():`")
        return self._llm.generate(prompts, params, use_tqdm=False)

    def close(self) -> None:
        """Give back the memory of the graphs and of the adapter's slot. The model stays as it is."""
        self._llm.close()


def _fit_recurrent_states(model: CausalLM, max_num_seqs: int, max_model_len: int, gpu_memory_utilization: float) -> int:
    """Return `max_num_seqs`, or fewer if so many recurrent states would leave too little memory for the rest."""
    wanted = EngineConfig(
        max_model_len=max_model_len,
        max_num_batched_tokens=max_num_seqs,
        max_num_seqs=max_num_seqs,
        block_size=_BLOCK_SIZE,
        num_kv_blocks=None,
        gpu_memory_utilization=gpu_memory_utilization,
        shares_model=True,
    )
    return fit_default_batch(wanted, model).max_num_seqs
