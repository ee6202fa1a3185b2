"""MoBA on keys and values in host memory, of which only the chunks that each head chooses are fetched.

The host waits for the choices. Each pair of a query's head and one of its chunks then attends as a row of its own, and
the pairs of a head are merged by their log-sum-exps.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ...layers.state import LayerCache, StepPlan
from ...ops.attention.batch import AttentionShape, Partial, Window
from ...ops.moba import choose_chunks
from ...ops.moba.reference import mean_places
from ...ops.runtime.packing import Ints, upload
from .groups import OffloadedGroup
from .transfers import plan_transfers


class OffloadedMoba:
    """One layer of MoBA in one step. A sequence's "base" is the place of its first page in the step's list of pages."""

    def __init__(self, group: OffloadedGroup, plan: StepPlan, cache: LayerCache) -> None:
        self._ring = group.ring
        self._plan = plan
        self._batch: ops.ChunkBatch = cache.batch
        self._backend = cache.backend
        self._block_size = group.settings.block_size
        self._chunk_size = self._batch.chunking.size
        kv = cache.tensors["kv"]
        _, _, heads, _, dim = kv.shape
        self._host_kv = kv.transpose(1, 2).view(2, heads, -1, dim)  # [2, heads, places, dim]
        self._means = cache.tensors["means"].flatten(0, 1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store k and v, and attend. All three, and the result, are `[T, heads, dim]`."""
        tokens, heads, dim = q.shape
        self._store(k, v)
        chosen_chunks = choose_chunks(q.contiguous(), self._means, self._batch, self._backend)
        chunks_per_query = chosen_chunks.shape[2] + 1

        # The unit of a fetch is a stretch of one head's keys that crosses neither a chunk nor a page.
        unit_size = math.gcd(self._chunk_size, self._block_size)
        shape = AttentionShape(q_heads=1, kv_heads=1, dim=dim, block_size=unit_size, dtype=q.dtype)
        pairs, windows = self._sort_into_windows(chosen_chunks, unit_size)
        no_new_tokens = np.zeros(0, np.int64)
        transfers = plan_transfers(shape, windows, self._ring.pages_per_buffer(shape), no_new_tokens, q.device)

        pair_queries = q.reshape(-1, 1, dim)[pairs // chunks_per_query]
        of_pairs = Partial.blank(pair_queries)
        for transfer, buffer in self._ring.stream([self._host_kv.view(2, -1, 1, unit_size, dim)], transfers):
            ops.partial_attention(pair_queries, buffer, transfer.batch, of_pairs, None, backend=self._backend)

        of_all = Partial.blank(q.new_empty(()).expand(tokens * heads * chunks_per_query, 1, dim))
        of_all.out[pairs] = of_pairs.out
        of_all.sums[pairs] = of_pairs.sums
        weights = (of_all.sums.view(tokens, heads, chunks_per_query, 1) * math.log(2)).softmax(2)
        return of_all.out.view(tokens, heads, chunks_per_query, dim).mul_(weights).sum(2).to(q.dtype)

    def _store(self, k: Tensor, v: Tensor) -> None:
        """Write the new keys and values on the host, and the mean key of each completed chunk on the device."""
        bases, positions, _ = self._plan.tables["rows"].T
        new_kv = torch.stack([k, v]).transpose(1, 2).cpu()
        self._host_kv.index_copy_(2, torch.from_numpy(self._host_places(bases, positions)), new_kv)

        completed = self._plan.tables["closing"]  # (base, first position), with position -1 for padding
        completed = completed[completed[:, 1] >= 0]
        if len(completed):
            places = self._host_places(completed[:, :1], completed[:, 1:] + np.arange(self._chunk_size))
            keys = self._host_kv[0][:, torch.from_numpy(places)]  # [heads, chunks, chunk size, dim]
            means = keys.mean(2, dtype=self._means.dtype).transpose(0, 1)
            chunk_bases, chunk_starts = upload(completed, self._means.device).T
            self._means[mean_places(self._batch, chunk_bases, chunk_starts)] = means.to(self._means.device)

    def _sort_into_windows(self, chosen_chunks: Tensor, unit_size: int) -> tuple[Tensor, list[Window]]:
        """Sort the pairs by chunk and head, and return them with a window for each such chunk and head.

        A pair is a place in `[T, heads, 1 + chosen]`, with the query's own chunk first. A window's pages are units of
        `unit_size` keys. The queries that stand in the chunk lead the window, so those that follow see all of it.
        """
        heads = chosen_chunks.shape[1]
        bases, positions, _ = self._batch.rows.long().T
        current_chunks = (positions // self._chunk_size)[:, None, None].expand(-1, heads, 1)
        chunks = torch.cat([current_chunks, chosen_chunks.long()], 2)
        is_past = (chosen_chunks >= 0) & (chosen_chunks < current_chunks)
        pairs = torch.cat([current_chunks >= 0, is_past], 2).flatten().nonzero()[:, 0]

        # A window's number counts (base, chunk, head), with the head fastest.
        max_chunks = int(self._plan.layout.lengths.max()) // self._chunk_size + 1
        head_numbers = torch.arange(heads, device=chunks.device)[:, None]
        window_numbers = (bases[:, None, None] * max_chunks + chunks) * heads + head_numbers
        window_numbers, order = window_numbers.flatten()[pairs].sort(stable=True)
        pairs = pairs[order]
        window_numbers, counts = window_numbers.unique_consecutive(return_counts=True)
        first_rows = counts.cumsum(0) - counts
        first_positions = positions[pairs[first_rows] // chunks[0].numel()]

        windows = []
        places_per_head = self._host_kv.shape[2]
        columns = torch.stack([window_numbers, first_rows, counts, first_positions], 1)
        for number, first_row, count, first_position in columns.tolist():
            base_and_chunk, head = divmod(number, heads)
            base, chunk = divmod(base_and_chunk, max_chunks)
            chunk_start = chunk * self._chunk_size
            position = first_position - chunk_start
            keys = min(position + count, self._chunk_size)
            places = self._host_places(base, chunk_start + np.arange(0, keys, unit_size))
            units = (head * places_per_head + places) // unit_size
            windows.append(Window(row=first_row, count=count, position=position, keys=keys, pages=units))
        return pairs, windows

    def _host_places(self, bases: Ints | int, positions: Ints) -> Ints:
        """Return where, among one head's keys on the host, the tokens at these positions of these sequences lie."""
        assert self._plan.layout.pages is not None
        pages = self._plan.layout.pages[bases + positions // self._block_size].astype(np.int64)
        return pages * self._block_size + positions % self._block_size
