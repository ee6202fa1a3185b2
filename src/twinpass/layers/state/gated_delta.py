"""The state of a Gated DeltaNet layer, which has a fixed size whatever the length of the sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...ops.gated_delta import DeltaBatch, DeltaSlots, gated_delta_packed, gated_delta_slots, plan_sequences
from ...ops.gated_delta import batch as delta_batch
from ...ops.gated_delta.arguments import KEPT_GATES, DeltaWeights, check_heads
from ...ops.gated_delta.layout import DeltaHeads
from ...ops.gated_delta.sizes import CHUNK, block_length
from ...ops.gated_delta.step import can_fuse_decode, gated_delta_step
from ...ops.runtime.backend import wide_dtype
from ...ops.runtime.packing import Ints
from ...ops.short_conv import check_width, short_conv_packed
from .shared_rows import SharedRows
from .spec import CacheSettings, LayerCache, PackedLayout, Retention, StateSpec, StateTensor, StepLayout, StepPlan


class DeltaSequences(NamedTuple):
    """The sequences of one pass through a Gated DeltaNet layer, with the layer's two ops that cross tokens."""

    batch: DeltaBatch
    backend: str
    conv_state: Tensor | None = None  # with a cache, the slots of the convolution
    slots: DeltaSlots | None = None  # and those of the recurrence
    shared_rows: SharedRows | None = None  # if the layer's tensors hold each prompt once, and `batch` repeats them

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Compute `short_conv` of `x[T, channels]` with `weight[channels, width]`."""
        if (rows := self.shared_rows) is not None:
            return rows.to_shared(self._replace(shared_rows=None).convolve(rows.to_whole(x), weight))
        return short_conv_packed(x, weight, self.batch, self.conv_state, backend=self.backend)

    def recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """Return the outputs of `ops.gated_delta_rule` with `qk_l2norm`. No tensor has a batch axis."""
        if (rows := self.shared_rows) is not None:
            whole_inputs = [rows.to_whole(x) for x in (q, k, v, g, beta)]
            return rows.to_shared(self._replace(shared_rows=None).recur(*whole_inputs))
        if self.slots is None:
            return gated_delta_packed(q, k, v, g, beta, self.batch, backend=self.backend)
        return gated_delta_slots(q, k, v, g, beta, self.slots, self.batch, backend=self.backend)

    def can_fuse_decode(self) -> bool:
        """Return whether `fused_decode` should take the place of both ops, the gates and the norm."""
        return self.slots is not None and can_fuse_decode(self.batch, self.backend)

    def fused_decode(self, stacked: Tensor, weights: DeltaWeights, interleaved: bool, ba: Tensor | None) -> Tensor:
        """Compute `gated_delta_step` on the cache."""
        assert self.conv_state is not None
        assert self.slots is not None
        return gated_delta_step(
            stacked,
            weights,
            self.conv_state,
            self.slots,
            self.batch,
            interleaved=interleaved,
            ba=ba,
            backend=self.backend,
        )


@dataclass(frozen=True)
class GatedDeltaState(StateSpec):
    """The convolution's last inputs, the recurrence's state at the last chunk boundary, and its inputs since then.

    The layer has two ops that cross tokens, so `seqs.run(state, x)` returns the `DeltaSequences` that run both, for
    inputs with the dtype and device of x. A slot's meaning depends on nothing but the length of its sequence, so a
    copy of it continues as the original does.
    """

    key_heads: int
    value_heads: int
    key_dim: int  # of a head
    value_dim: int
    conv_width: int = 4

    retention: ClassVar[Retention] = Retention.ONE_SLOT

    def __post_init__(self) -> None:
        check_heads(self.key_heads, self.value_heads, self.key_dim, self.value_dim)
        check_width(self.conv_width)

    @property
    def heads(self) -> DeltaHeads:
        """The number and size of the heads, as the ops take them."""
        return DeltaHeads(self.key_heads, self.value_heads, self.key_dim, self.value_dim)

    @property
    def conv_channels(self) -> int:
        """The channels of q, k and v, which the convolution takes side by side."""
        return self.heads.conv_channels

    @property
    def can_graph_prompts(self) -> bool:
        return True

    def tensors(self, settings: CacheSettings) -> dict[str, StateTensor]:
        """A layer's cache is `conv_state` as `short_conv_packed` takes it, and the tensors of `DeltaSlots`."""
        wide = wide_dtype(settings.dtype)
        return {
            "conv_state": StateTensor((self.conv_width, self.conv_channels), settings.dtype),
            "states": StateTensor((self.value_heads, self.value_dim, self.key_dim), wide),
            "rounded_states": StateTensor((self.value_heads, self.value_dim, self.key_dim), settings.dtype),
            "keys": StateTensor((self.key_heads, CHUNK, self.key_dim), settings.dtype),
            "values": StateTensor((self.value_heads, CHUNK, self.value_dim), settings.dtype),
            "gates": StateTensor((self.value_heads, KEPT_GATES, CHUNK), wide),
            "writes": StateTensor((self.value_heads, CHUNK, self.value_dim), settings.dtype),
        }

    def copy(self, tensors: Mapping[str, Tensor], source: int, target: int, settings: CacheSettings) -> None:
        """Copy a slot, in words of 8 bytes where it divides into them, since torch copies strided data by elements."""
        for tensor in tensors.values():
            slots = tensor.flatten(2)  # [layers, slots, elements]
            if slots.shape[2] * slots.itemsize % 8 == 0:
                slots = slots.view(torch.int64)
            slots[:, target].copy_(slots[:, source])

    def plan(self, layout: StepLayout, settings: CacheSettings) -> StepPlan:
        assert layout.slots is not None
        earlier = layout.lengths - layout.counts
        tables = delta_batch.plan(layout.counts, earlier, layout.slots, None, layout.max_sequences)
        return StepPlan(layout, tables)

    def plan_size(self, tokens: int, sequences: int, settings: CacheSettings) -> int:
        return delta_batch.plan_size(tokens, sequences)

    def batch(self, plan: StepPlan, tables: Mapping[str, Tensor], settings: CacheSettings) -> DeltaBatch:
        layout = plan.layout
        assert layout.slots is not None
        prompts = int((layout.counts > 1).sum()) if layout.max_sequences is None else layout.max_sequences
        earlier = layout.lengths - layout.counts
        return DeltaBatch(layout.counts, earlier, layout.slots, prompts, block_length=None, **tables)

    def plan_packed(self, lengths: Sequence[int], max_sequences: int, dtype: torch.dtype) -> dict[str, Ints]:
        return delta_batch.plan_whole(lengths, block_length(dtype.itemsize), max_sequences)

    def run_packed(self, layout: PackedLayout, x: Tensor) -> DeltaSequences:
        if layout.tables is None:
            batch = plan_sequences(layout.lengths, block_length(x.itemsize), x.device)
        else:
            batch = DeltaBatch.from_tables(layout.lengths, block_length(x.itemsize), dict(layout.tables[self]))
        return DeltaSequences(batch, layout.backend)

    def run_shared(self, layout: PackedLayout, rows: SharedRows, x: Tensor) -> DeltaSequences:
        return self.run_packed(layout, x)._replace(shared_rows=rows)

    def run_cached(self, cache: LayerCache, x: Tensor) -> DeltaSequences:
        slots = DeltaSlots(*(cache.tensors[name] for name in DeltaSlots._fields))
        return DeltaSequences(cache.batch, cache.backend, cache.tensors["conv_state"], slots)
