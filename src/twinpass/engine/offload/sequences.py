"""The `Sequences` of a step whose keys and values are in host memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ...layers.rotary import AnyRope
from ...layers.state import ChunkState, KVState, StateSpec
from ...layers.state.kv import Norms, normalise_and_rotate, refuse_dropout
from ...ops.attention.batch import Partial, Window
from ...ops.runtime.packing import starts
from ..cache.sequences import CachedSequences
from .groups import OffloadedGroup
from .moba import OffloadedMoba
from .transfers import Transfer, plan_transfers


@dataclass
class OffloadedSequences(CachedSequences):
    """Attends through each paged group's ring. Layers whose state is in slots run as they do without offload."""

    _transfers: dict[OffloadedGroup, list[Transfer]] = field(default_factory=dict, init=False)

    def run(self, state: StateSpec, *inputs: Any, **options: Any) -> Any:
        if isinstance(state, KVState):
            return self._attend(state, *inputs, **options)
        if isinstance(state, ChunkState):
            group = self._offloaded_group(state)
            return OffloadedMoba(group, self.plans[group], self.layer_cache(state)).attend(*inputs, **options)
        return super().run(state, *inputs, **options)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: AnyRope, **options: Any) -> Tensor:
        q, k, v = state.split(qkv)
        return self.attend(state, q, k, v, norms, rope, **options)

    def _attend(
        self, state: KVState, q: Tensor, k: Tensor, v: Tensor, norms: Norms, rope: AnyRope, dropout: float
    ) -> Tensor:
        """Attend to one bufferful after another, and merge the results by their log-sum-exps."""
        refuse_dropout(dropout)
        group = self._offloaded_group(state)
        q, k = normalise_and_rotate(q, k, norms, rope, self.backend)
        new_kv = torch.stack([k, v], 1)
        remaining_layers = group.layers[group.layers.index(state) :]
        host_caches = [group.layer_tensors[layer]["kv"] for layer in remaining_layers]
        result = Partial.blank(q)
        for transfer, buffer in group.ring.stream(host_caches, self._transfers_of(group, state)):
            new_tokens = transfer.new_tokens
            if new_tokens is not None:
                buffer[:, new_tokens.pages, :, new_tokens.offsets] = new_kv[new_tokens.rows]
            ops.partial_attention(q, buffer, transfer.batch, result, state.scale, backend=self.backend)
        return result.out.to(q.dtype)

    def _offloaded_group(self, state: StateSpec) -> OffloadedGroup:
        group = self.group_of(state)
        assert isinstance(group, OffloadedGroup)
        return group

    def _transfers_of(self, group: OffloadedGroup, state: KVState) -> Sequence[Transfer]:
        """Return the step's transfers, which all layers of the group share: a window on each whole sequence."""
        if group not in self._transfers:
            plan = self.plans[group]
            shape = replace(state, window=None).shape(group.settings)  # any window is wider than the context
            counts, lengths = plan.layout.counts, plan.layout.lengths
            assert plan.layout.pages is not None
            page_tables = np.split(plan.layout.pages, starts(-(-lengths // shape.block_size))[1:])
            columns = zip(starts(counts).tolist(), counts.tolist(), lengths.tolist(), page_tables, strict=True)
            windows = [
                Window(row=row, count=count, position=length - count, keys=length, pages=pages)
                for row, count, length, pages in columns
            ]
            buffer_pages = group.ring.pages_per_buffer(shape)
            slot_mapping = plan.tables["slot_mapping"]
            self._transfers[group] = plan_transfers(shape, windows, buffer_pages, slot_mapping, group.device)
        return self._transfers[group]
