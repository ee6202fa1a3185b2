"""The states of RWKV's layers, which have a fixed size whatever the length of the sequence."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ... import ops
from ...ops.runtime.backend import wide_dtype
from ...ops.runtime.packing import Ints
from ...ops.wkv7 import batch as state_batch
from ...ops.wkv7 import plan_states, wkv7_packed
from .shared_rows import SharedRows
from .spec import CacheSettings, LayerCache, PackedLayout, Retention, StateSpec, StateTensor, StepLayout, StepPlan


@dataclass(frozen=True)
class RecurrentState(StateSpec):
    """A state in one slot for each sequence, whose op takes an `ops.StateBatch`.

    The batch marks the sequences that begin in this step, for which the op ignores what the slot holds.
    """

    retention: ClassVar[Retention] = Retention.ONE_SLOT

    @property
    @abstractmethod
    def independent_scans(self) -> int:
        """The scans that run side by side on one sequence. With few, a long sequence is split to fill the GPU."""

    @property
    def can_graph_prompts(self) -> bool:
        """A subclass with a plan or an op of its own must say so itself."""
        return self._has_a_built_in_op("plan", "batch", "run_cached")

    def plan(self, layout: StepLayout, settings: CacheSettings) -> StepPlan:
        assert layout.slots is not None
        split, tables = state_batch.plan(
            layout.counts,
            layout.slots,
            fresh=layout.lengths == layout.counts,
            heads=self.independent_scans,
            itemsize=settings.dtype.itemsize,
            stepping=True,
        )
        if layout.max_sequences is not None:
            split, tables = state_batch.pad(
                split, tables, self.independent_scans, settings.dtype.itemsize, layout.max_sequences
            )
        return StepPlan(layout, dict(zip(state_batch.TABLES, tables, strict=True)), {"split": split})

    def plan_size(self, tokens: int, sequences: int, settings: CacheSettings) -> int:
        return state_batch.plan_size(tokens, sequences)

    def batch(self, plan: StepPlan, tables: Mapping[str, Tensor], settings: CacheSettings) -> ops.StateBatch:
        assert plan.layout.slots is not None
        slots_needed = int(plan.layout.slots.max()) + 1
        padded = plan.layout.max_sequences is not None
        return ops.StateBatch(plan.layout.counts, slots_needed, split=plan.on_host["split"], padded=padded, **tables)

    def plan_packed(self, lengths: Sequence[int], max_sequences: int, dtype: torch.dtype) -> dict[str, Ints] | None:
        if not self._has_a_built_in_op("run_packed"):
            return None
        return state_batch.plan_whole_padded(lengths, self.independent_scans, dtype.itemsize, max_sequences)

    def packed_batch(self, layout: PackedLayout, itemsize: int, device: torch.device) -> ops.StateBatch:
        """Return the batch of whole sequences whose inputs have elements of `itemsize` bytes."""
        if layout.tables is None:
            return plan_states(layout.lengths, self.independent_scans, itemsize, device)
        return ops.StateBatch.from_padded(layout.lengths, self.independent_scans, layout.tables[self])

    def _has_a_built_in_op(self, *methods: str) -> bool:
        """Return whether these methods are all those of one of the states below, whose kernels take padded tables."""
        return any(
            all(getattr(type(self), method) is getattr(built_in, method) for method in methods)
            for built_in in (WkvState, ShiftState)
        )


@dataclass(frozen=True)
class WkvState(RecurrentState):
    """The state of RWKV-7's recurrence: a square matrix for each head, in at least fp32."""

    heads: int
    dim: int  # of a head

    warm_up_with_long_sequence: ClassVar[bool] = True  # it is scanned in pieces, by other kernels

    @property
    def independent_scans(self) -> int:
        return self.heads

    def tensors(self, settings: CacheSettings) -> dict[str, StateTensor]:
        """A layer's cache is `state[slots, heads, dim, dim]`."""
        return {"state": StateTensor((self.heads, self.dim, self.dim), wide_dtype(settings.dtype))}

    def run_packed(self, layout: PackedLayout, inputs: list[Tensor]) -> Tensor:
        batch = self.packed_batch(layout, inputs[0].itemsize, inputs[0].device)
        y, _final_states = wkv7_packed(inputs, None, batch, layout.backend)
        return y

    def run_shared(self, layout: PackedLayout, rows: SharedRows, inputs: list[Tensor]) -> Tensor:
        return rows.to_shared(self.run_packed(layout, [rows.to_whole(x) for x in inputs]))

    def run_cached(self, cache: LayerCache, inputs: list[Tensor]) -> Tensor:
        r, log_w, k, v, a, b = inputs
        return ops.wkv7_slots(r, log_w, k, v, a, b, cache.tensors["state"], cache.batch, backend=cache.backend)


@dataclass(frozen=True)
class ShiftState(RecurrentState):
    """The state of a token shift: the input of the sequence's previous token.

    An RWKV block has two, so `layer` counts sublayers.
    """

    width: int

    @property
    def independent_scans(self) -> int:
        return 1

    def tensors(self, settings: CacheSettings) -> dict[str, StateTensor]:
        """A layer's cache is `previous[slots, width]`."""
        return {"previous": StateTensor((self.width,), settings.dtype)}

    def run_packed(self, layout: PackedLayout, h: Tensor, mixes: Sequence[Tensor]) -> Sequence[Tensor]:
        # The shift reads only where sequences begin. One item size for every dtype lets all calls share one plan.
        batch = self.packed_batch(layout, 2, h.device)
        return ops.token_shift(h, mixes, batch, backend=layout.backend)

    def run_shared(
        self, layout: PackedLayout, rows: SharedRows, h: Tensor, mixes: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        return [rows.to_shared(mixed) for mixed in self.run_packed(layout, rows.to_whole(h), mixes)]

    def run_cached(self, cache: LayerCache, h: Tensor, mixes: Sequence[Tensor]) -> Sequence[Tensor]:
        return ops.token_shift(h, mixes, cache.batch, cache.tensors["previous"], backend=cache.backend)
