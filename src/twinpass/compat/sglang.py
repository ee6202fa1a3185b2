"""SGLang's offline interface: `import twinpass.compat.sglang as sgl`, then `sgl.Engine(...)`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..engine.input_processor import as_batch
from ..engine.llm import LLM
from ..engine.outputs import CompletionOutput, RequestOutput
from ..engine.sampling.params import SamplingParams

__all__ = ["Engine"]

# From SGLang's names to those of `twinpass.LLM` and `twinpass.SamplingParams`.
_RENAMED_ENGINE_ARGUMENTS = {
    "random_seed": "seed",
    "context_length": "max_model_len",
    "mem_fraction_static": "gpu_memory_utilization",
    "max_running_requests": "max_num_seqs",
    "chunked_prefill_size": "max_num_batched_tokens",
    "page_size": "block_size",
    "disable_cuda_graph": "enforce_eager",
    "tp_size": "tensor_parallel_size",
}
_RENAMED_SAMPLING_PARAMS = {"max_new_tokens": "max_tokens", "sampling_seed": "seed"}
_SUPPORTED_SAMPLING_PARAMS = {
    *_RENAMED_SAMPLING_PARAMS,
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "n",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
}
_DEFAULT_MAX_NEW_TOKENS = 128


class Engine:
    """An engine that takes the arguments of `twinpass.LLM` under SGLang's names or under twinpass's.

    `enable_return_hidden_states` is accepted and has no effect, since any request may ask for hidden states.
    """

    def __init__(
        self,
        *,
        model_path: str | os.PathLike[str],
        return_hidden_states: bool = False,
        enable_return_hidden_states: bool = False,
        disable_radix_cache: bool = False,
        **options: Any,
    ) -> None:
        arguments = {
            _RENAMED_ENGINE_ARGUMENTS.get(name, name): value for name, value in options.items() if value is not None
        }
        self._llm = LLM(model_path, enable_prefix_caching=not disable_radix_cache, **arguments)
        self._return_hidden_states = return_hidden_states

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        *,
        return_hidden_states: bool | None = None,
    ) -> dict[str, Any] | list[dict[str, Any]]:
        """Return a dict for one sample of one prompt, and a flat list of dicts for a batch or for several samples."""
        if (prompt is None) == (input_ids is None):
            raise ValueError("give either prompt or input_ids")
        prompts: Any = input_ids if prompt is None else prompt
        if return_hidden_states is None:
            return_hidden_states = self._return_hidden_states
        params: SamplingParams | list[SamplingParams]
        if isinstance(sampling_params, Sequence):
            params = [_convert_sampling_params(entry, return_hidden_states) for entry in sampling_params]
        else:
            params = _convert_sampling_params(sampling_params or {}, return_hidden_states)

        outputs = self._llm.generate(as_batch(prompts), params, use_tqdm=False)
        results = [self._convert_sample(output, sample) for output in outputs for sample in output.outputs]
        if len(results) == 1 and _is_single_prompt(prompts):
            return results[0]
        return results

    def flush_cache(self) -> None:
        """Empty the prefix cache."""
        self._llm.reset_prefix_cache()

    def shutdown(self) -> None:
        """Close the engine and free its memory."""
        self._llm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _convert_sample(self, output: RequestOutput, sample: CompletionOutput) -> dict[str, Any]:
        """Return one sample of a request as SGLang's dict, which has no "text" if the model has no tokenizer."""
        token_ids = sample.token_ids
        prompt_tokens = len(output.prompt_token_ids)
        finish_reason: dict[str, Any] = {"type": sample.finish_reason}
        if sample.finish_reason == "length":
            finish_reason["length"] = len(token_ids)
        else:
            finish_reason["matched"] = sample.stop_reason or token_ids[-1]
        meta_info: dict[str, Any] = {
            "finish_reason": finish_reason,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": len(token_ids),
            "cached_tokens": output.num_cached_tokens,
        }
        if sample.hidden_states:
            # SGLang gives one [prompt_tokens, hidden_size] for the prefill, then a [hidden_size] for each decode step.
            last_layer = sample.hidden_states[-1]
            meta_info["hidden_states"] = [last_layer[:prompt_tokens], *last_layer[prompt_tokens:]]
        result: dict[str, Any] = {} if self._llm.tokenizer is None else {"text": sample.text}
        result.update(token_ids=token_ids, output_ids=token_ids, meta_info=meta_info)
        return result


def _convert_sampling_params(sglang_params: Mapping[str, Any], return_hidden_states: bool) -> SamplingParams:
    """Return SGLang's dict of sampling parameters as `SamplingParams`, and refuse the keys that have no equivalent."""
    if unsupported := sorted(set(sglang_params) - _SUPPORTED_SAMPLING_PARAMS):
        raise ValueError(f"sampling_params {', '.join(unsupported)} are not supported")
    arguments = {_RENAMED_SAMPLING_PARAMS.get(name, name): value for name, value in sglang_params.items()}
    arguments.setdefault("max_tokens", _DEFAULT_MAX_NEW_TOKENS)
    return SamplingParams(**arguments, hidden_states=(-1,) if return_hidden_states else ())


def _is_single_prompt(prompts: Any) -> bool:
    """Return whether this is a text or a list of token ids, and not a batch of those."""
    return isinstance(prompts, str) or not hasattr(prompts[0], "__len__")
