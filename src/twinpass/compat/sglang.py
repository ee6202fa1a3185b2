"""SGLang's offline interface: `import twinpass.compat.sglang as sgl`, then `sgl.Engine(...)`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..engine.input_processor import as_batch
from ..engine.llm import LLM
from ..engine.outputs import CompletionOutput, RequestOutput
from ..engine.sampling.params import SamplingParams

__all__ = ["Engine"]

_ENGINE_NAMES = {
    "random_seed": "seed",
    "context_length": "max_model_len",
    "mem_fraction_static": "gpu_memory_utilization",
    "max_running_requests": "max_num_seqs",
    "chunked_prefill_size": "max_num_batched_tokens",
    "page_size": "block_size",
    "disable_cuda_graph": "enforce_eager",
    "tp_size": "tensor_parallel_size",
}
_SAMPLING_NAMES = {"max_new_tokens": "max_tokens", "sampling_seed": "seed"}
_SAME_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "n", "stop", "stop_token_ids", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class Engine:
    """Takes SGLang's names for the arguments of `twinpass.LLM`, and its own."""

    def __init__(
        self, *, model_path: str | os.PathLike[str], return_hidden_states: bool = False,
        enable_return_hidden_states: bool = False, disable_radix_cache: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        # Hidden states need no enabling here, so `enable_return_hidden_states` has nothing to do.
        own = {_ENGINE_NAMES.get(name, name): value for name, value in options.items() if value is not None}
        self._llm = LLM(model_path, enable_prefix_caching=not disable_radix_cache, **own)
        self._hidden_states = return_hidden_states

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        return_hidden_states: bool | None = None,
    ) -> dict[str, Any] | list[dict[str, Any]]:
        """A dict for one prompt, or a flat list for several prompts or samples."""
        if (prompt is None) == (input_ids is None):
            raise ValueError("give either prompt or input_ids")
        given: Any = input_ids if prompt is None else prompt
        hidden = self._hidden_states if return_hidden_states is None else return_hidden_states
        params: SamplingParams | list[SamplingParams]
        if isinstance(sampling_params, Sequence):
            params = [_params(own, hidden) for own in sampling_params]
        else:
            params = _params(sampling_params or {}, hidden)
        batch = as_batch(given)
        results = [self._result(o, c) for o in self._llm.generate(batch, params, use_tqdm=False) for c in o.outputs]
        alone = len(results) == 1 and (isinstance(given, str) or not hasattr(given[0], "__len__"))
        return results[0] if alone else results

    def flush_cache(self) -> None:
        self._llm.reset_prefix_cache()

    def shutdown(self) -> None:
        self._llm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _result(self, output: RequestOutput, sample: CompletionOutput) -> dict[str, Any]:
        ids, prompt_tokens = sample.token_ids, len(output.prompt_token_ids)
        detail = (
            {"length": len(ids)} if sample.finish_reason == "length" else {"matched": sample.stop_reason or ids[-1]}
        )
        meta: dict[str, Any] = {
            "finish_reason": {"type": sample.finish_reason, **detail},
            "prompt_tokens": prompt_tokens,
            "completion_tokens": len(ids),
            "cached_tokens": output.num_cached_tokens,
        }
        if sample.hidden_states:
            rows = sample.hidden_states[-1]
            meta["hidden_states"] = [rows[:prompt_tokens], *rows[prompt_tokens:]]
        text = {} if self._llm.tokenizer is None else {"text": sample.text}
        return {**text, "token_ids": ids, "output_ids": ids, "meta_info": meta}


def _params(given: Mapping[str, Any], hidden: bool) -> SamplingParams:
    if unknown := sorted(set(given) - {*_SAMPLING_NAMES, *_SAME_NAMES}):
        raise ValueError(f"sampling_params {', '.join(unknown)} are not supported")
    own = {_SAMPLING_NAMES.get(name, name): value for name, value in given.items()}
    return SamplingParams(**{"max_tokens": 128, **own}, hidden_states=(-1,) if hidden else ())
