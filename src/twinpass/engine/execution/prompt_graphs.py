"""CUDA graphs of the steps that hold prompt chunks, for buckets of tokens and sequences."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...layers.moe import count_active_weights
from ...models import CausalLM
from ...ops.runtime.capture import record_graph
from ..config import EngineConfig
from ..scheduling.scheduler import Step

_TOKEN_BUCKETS = (16, 32, *range(64, 512, 64), *range(512, 2048, 128), *range(2048, 8192 + 1, 256))
_SEQUENCE_BUCKETS = (2, 8, 32, 128)  # and the most that a step can have
# The host takes about 0.7 ms to launch a layer. An H100 takes as long for this many products of a token and a weight.
_PRODUCTS_THAT_HIDE_A_LAYER = 2e11
_MIN_LARGEST_BUCKET = 512


class PromptBucket(NamedTuple):
    """The size to which a step is padded. Its padding tokens are one more sequence, in the scratch page."""

    tokens: int
    max_sequences: int  # that one included


def token_buckets(model: CausalLM, config: EngineConfig) -> list[int]:
    """Return the token counts to capture. Beyond the last, the device is slower than the host, and needs no graph."""
    layers = model.model.layers
    weights_per_layer = count_active_weights(layers) / max(len(layers), 1)
    limit = max(_PRODUCTS_THAT_HIDE_A_LAYER / max(weights_per_layer, 1), _MIN_LARGEST_BUCKET)
    return sorted({min(size, config.max_step_tokens) for size in _TOKEN_BUCKETS if size <= limit})


class PromptGraphs:
    """Graphs of the decoder, each captured when a step first needs it. The head and sampling are launched after them.

    All write their result to one tensor and keep nothing else, so together they take the memory of the largest.
    """

    def __init__(self, model: CausalLM, config: EngineConfig, may_capture: Callable[[], bool]) -> None:
        self._may_capture = may_capture
        self._token_buckets = token_buckets(model, config)
        most_sequences = config.max_step_sequences + 1
        self._sequence_buckets = [*(size for size in _SEQUENCE_BUCKETS if size < most_sequences), most_sequences]
        self._max_padding = config.max_model_len
        self._hidden = torch.empty(self.max_tokens, model.config.hidden_size, dtype=model.dtype, device=model.device)
        self._graphs: dict[tuple[PromptBucket, bool], torch.cuda.CUDAGraph] = {}  # with adapters or without
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def max_tokens(self) -> int:
        """The tokens of the largest bucket."""
        return self._token_buckets[-1]

    def bucket_for(self, step: Step) -> PromptBucket | None:
        """Return the smallest bucket that holds the step, if one does."""
        if step.num_tokens > self.max_tokens:
            return None
        tokens = self._token_buckets[bisect_left(self._token_buckets, step.num_tokens)]
        if tokens - step.num_tokens > self._max_padding:
            return None
        max_sequences = self._sequence_buckets[bisect_left(self._sequence_buckets, len(step.chunks) + 1)]
        return PromptBucket(tokens, min(max_sequences, tokens))

    def run(self, bucket: PromptBucket, has_adapters: bool, run_decoder: Callable[[], Tensor]) -> Tensor:
        """Return the hidden states `[bucket.tokens, hidden]` that `run_decoder` gives. They hold until the next run."""
        hidden = self._hidden[: bucket.tokens]
        graph = self._graphs.get((bucket, has_adapters))
        if graph is not None:
            graph.replay()
            return hidden

        def write_hidden() -> None:
            hidden.copy_(run_decoder())

        write_hidden()  # this loads the kernels, and the capture runs nothing
        if self._may_capture():
            self._graphs[bucket, has_adapters], _ = record_graph(write_hidden, self._memory_pool)
        return hidden

    def drop_graphs_with_adapters(self) -> None:
        """Forget the graphs that read the adapters on the device. None of them may be running."""
        self._graphs = {
            (bucket, has_adapters): graph for (bucket, has_adapters), graph in self._graphs.items() if not has_adapters
        }
