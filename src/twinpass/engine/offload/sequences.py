"""The `Sequences` of a step whose past is in host memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ...layers.rotary import Rope
from ...layers.sequences import ChunkState, KVState, Norms, rotated
from ...ops.attention.batch import AttentionShape, Partial, Window
from ...ops.moba import choose_chunks
from ...ops.moba.reference import mean_places
from ...ops.runtime.packing import Ints, starts, upload
from ..cache.groups import Cached
from ..execution.inputs import Inputs
from .host import HostCache
from .loads import Load, plan


@dataclass
class Offloaded(Cached):
    cache: HostCache
    inputs: Inputs = field(kw_only=True)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: Rope) -> Tensor:
        q, k, v = qkv.split([state.q_heads, state.kv_heads, state.kv_heads], 1)
        q, k = rotated(q, k, norms, rope, self.backend)
        layers = [own for layer, own in self.cache.layers.items() if layer >= state.layer]
        return self._attend(q, layers, self._dense_loads, state.scale, torch.stack([k, v], 1)).out.to(q.dtype)

    def attend_chunks(self, state: ChunkState, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The host waits for the choices. Each pair of a query's head and a chunk then attends as a row of its own."""
        assert self.sparse is not None
        (tokens, heads, dim), (size, _, page) = q.shape, self.sparse.chunking
        host = self.cache.layers[state.layer].transpose(1, 2).view(2, heads, -1, dim)
        means = self.cache.layer_means[state.layer].flatten(0, 1)
        self._store(host, means, torch.stack([k, v]).transpose(1, 2).cpu())
        picks = choose_chunks(q.contiguous(), means, self.sparse, self.backend)
        geometry = AttentionShape(1, 1, dim, math.gcd(size, page), q.dtype)
        pairs, windows = self._chosen(picks, geometry.block_size, host.shape[2])
        loads = plan(geometry, windows, self.cache.ring.room(geometry), np.zeros(0, np.int64), q.device)
        slots, pages = picks.shape[2] + 1, host.view(2, -1, 1, geometry.block_size, dim)
        parts = self._attend(q.reshape(-1, 1, dim)[pairs // slots], [pages], loads, None, None)
        whole = Partial.blank(q.new_empty(()).expand(tokens * heads * slots, 1, dim))
        whole.out[pairs], whole.sums[pairs] = parts
        shares = (whole.sums.view(tokens, heads, slots, 1) * math.log(2)).softmax(2)
        return whole.out.view(tokens, heads, slots, dim).mul_(shares).sum(2).to(q.dtype)

    def _attend(
        self, q: Tensor, layers: Sequence[Tensor], loads: Sequence[Load], scale: float | None, new: Tensor | None
    ) -> Partial:
        so_far = Partial.blank(q)
        for load, buffer in self.cache.ring.stream(layers, loads):
            if load.patch is not None and new is not None:
                buffer[:, load.patch.pages, :, load.patch.offsets] = new[load.patch.rows]
            ops.partial_attention(q, buffer, load.batch, so_far, scale, backend=self.backend)
        return so_far

    @cached_property
    def _dense_loads(self) -> list[Load]:
        """Every layer has the same."""
        geometry, ring, (counts, lengths, pages, arrays, *_) = self.cache.needs.geometry, self.cache.ring, self.inputs
        owned = np.split(pages, starts(-(-lengths // geometry.block_size))[1:])
        columns = (own.tolist() for own in (starts(counts), counts, lengths - counts, lengths))
        return plan(geometry, map(Window, *columns, owned), ring.room(geometry), arrays["slots"], ring.data.device)

    def _store(self, host: Tensor, means: Tensor, new: Tensor) -> None:
        """Write `new[2, heads, T, D]`, and the mean key of each chunk that it completes."""
        assert self.sparse is not None
        base, position, _ = self.inputs.arrays["rows"].T
        host.index_copy_(2, torch.from_numpy(self._slots(base, position)), new)
        closing = self.inputs.arrays["closing"]
        if len(closing := closing[closing[:, 1] >= 0]):
            slots = self._slots(closing[:, :1], closing[:, 1:] + np.arange(self.sparse.chunking.size))
            found = host[0][:, torch.from_numpy(slots)].mean(2, dtype=means.dtype).transpose(0, 1)
            means[mean_places(self.sparse, *upload(closing, means.device).T)] = found.to(means.device)

    def _chosen(self, picks: Tensor, unit: int, head_slots: int) -> tuple[Tensor, list[Window]]:
        """The pairs, as places in `[T, heads, own chunk and picks]`, sorted into a window for each chunk and head.

        A window's pages have `unit` keys of one head. The chunk's own queries lead, so those that follow see all of it.
        """
        assert self.sparse is not None
        size, heads, (base, position, _) = self.sparse.chunking.size, picks.shape[1], self.sparse.rows.long().T
        most, own = int(self.inputs.lengths.max()) // size + 1, (position // size)[:, None, None].expand(-1, heads, 1)
        chunks = torch.cat([own, picks.long()], 2)
        pairs = torch.cat([own >= 0, (picks >= 0) & (picks < own)], 2).flatten().nonzero()[:, 0]
        groups = (base[:, None, None] * most + chunks) * heads + torch.arange(heads, device=picks.device)[:, None]
        groups, order = groups.flatten()[pairs].sort(stable=True)
        pairs, (groups, counts) = pairs[order], groups.unique_consecutive(return_counts=True)
        rows, windows = counts.cumsum(0) - counts, []
        leaders = position[pairs[rows] // chunks[0].numel()]
        for group, row, count, leader in torch.stack([groups, rows, counts, leaders], 1).tolist():
            first = group // heads % most * size
            keys = min(leader - first + count, size)
            slots = self._slots(group // heads // most, first + np.arange(0, keys, unit))
            windows.append(Window(row, count, leader - first, keys, (group % heads * head_slots + slots) // unit))
        return pairs, windows

    def _slots(self, base: Ints | int, position: Ints) -> Ints:
        page = self.cache.needs.geometry.block_size
        return self.inputs.pages[base + position // page].astype(np.int64) * page + position % page
