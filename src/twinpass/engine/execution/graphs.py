"""CUDA graphs of decode steps, for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.runtime.capture import leave_to_pool, record_graph

LARGEST_BUCKET = 512  # beyond this a step is long enough to hide its launches


class ModelOutputs(NamedTuple):
    """What a forward pass gives, with a row for every row of its input, padding included."""

    hidden: Tensor  # [T, hidden], after the final norm
    layer_inputs: dict[int, Tensor]  # the hidden states that were asked for, numbered as in transformers
    logits: Tensor | None = None  # [T, vocabulary]


class DecodeGraph(NamedTuple):
    """The two graphs of one bucket. They are apart so that the logits can be changed between them.

    The results hold until the graphs of any bucket are replayed, since all share their memory.
    """

    forward: torch.cuda.CUDAGraph
    outputs: ModelOutputs
    sampling: torch.cuda.CUDAGraph  # reads `outputs.logits`, and applies no filter or penalty
    token_ids: Tensor


def bucket_sizes(max_sequences: int) -> list[int]:
    """Return the batch sizes to capture.

    They are few because padding is cheap: a padding row attends to one key, and a matmul's tile has 64 rows anyway.
    """
    largest = min(max_sequences, LARGEST_BUCKET)
    sizes = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, largest, 64))
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    """Graphs by bucket. Each keeps all layers' hidden states, so asking for those costs a step only their copy.

    `sizes` are buckets that count before their graphs are captured.
    """

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        self._sizes = sorted(sizes)
        self._graphs: dict[int, DecodeGraph] = {}
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __contains__(self, size: int) -> bool:
        return size in self._graphs

    def __getitem__(self, size: int) -> DecodeGraph:
        return self._graphs[size]

    def bucket_for(self, rows: int) -> int | None:
        """Return the smallest bucket that holds this many rows, if one does."""
        index = bisect_left(self._sizes, rows)
        return self._sizes[index] if index < len(self._sizes) else None

    def capture(self, size: int, forward: Callable[[], ModelOutputs], sample: Callable[[Tensor], Tensor]) -> None:
        """Record `forward`, and `sample` on its logits. Nothing runs, and their kernels must be loaded already."""
        forward_graph, outputs = record_graph(forward, self._memory_pool)
        assert outputs.logits is not None
        sampling_graph, token_ids = record_graph(partial(sample, outputs.logits), self._memory_pool)
        outputs = ModelOutputs(
            hidden=leave_to_pool(outputs.hidden),
            layer_inputs={layer: leave_to_pool(states) for layer, states in outputs.layer_inputs.items()},
            logits=leave_to_pool(outputs.logits),
        )
        self._graphs[size] = DecodeGraph(forward_graph, outputs, sampling_graph, token_ids)
        self._sizes = sorted({*self._sizes, size})
