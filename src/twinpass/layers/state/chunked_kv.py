"""The state of a MoBA layer, in which each query attends to the few chunks whose mean keys suit it best."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ... import ops
from ...ops.moba import Chunking, check_kernel_limits, moba_packed, plan_chunks
from ...ops.moba import batch as moba_batch
from ...ops.runtime.backend import EXACT, wide_dtype
from ...ops.runtime.packing import upload
from .shared_rows import SharedRows
from .spec import CacheSettings, LayerCache, PackedLayout, Retention, StateSpec, StateTensor, StepLayout, StepPlan


@dataclass(frozen=True)
class ChunkState(StateSpec):
    """Keys and values in pages, and with each page the mean keys of the chunks that end in it."""

    heads: int
    dim: int  # of a head
    chunk_size: int
    past_chunks: int  # how many a query chooses, beside the chunk in which it stands

    retention: ClassVar[Retention] = Retention.ALL_TOKENS
    warm_up_with_long_sequence: ClassVar[bool] = True  # short sequences have no chunks to choose from

    def chunking(self, settings: CacheSettings) -> Chunking:
        """Return the chunk sizes as the kernels take them."""
        return Chunking.of(
            self.chunk_size, self.past_chunks, settings.max_model_len, settings.block_size, settings.exact
        )

    def tensors(self, settings: CacheSettings) -> dict[str, StateTensor]:
        """A layer's cache is `kv[2, pages, heads, block_size, dim]` and `means[pages, means a page, heads, dim]`."""
        means_per_page = self.chunking(settings).means_per_page
        return {
            "kv": StateTensor((2, self.heads, settings.block_size, self.dim), settings.dtype, axis=1),
            "means": StateTensor((means_per_page, self.heads, self.dim), wide_dtype(settings.dtype)),
        }

    def plan(self, layout: StepLayout, settings: CacheSettings) -> StepPlan:
        planned = moba_batch.plan(
            self.chunking(settings),
            layout.counts,
            layout.lengths,
            heads=self.heads,
            itemsize=settings.dtype.itemsize,
        )
        tables = dict(zip(moba_batch.TABLES, planned, strict=True))
        # The list of past chunks grows with the context, so no room is kept for it. It is empty in a decode step.
        chunks = tables.pop("chunks")
        return StepPlan(layout, tables, {"chunks": chunks})

    def plan_size(self, tokens: int, sequences: int, settings: CacheSettings) -> int:
        return moba_batch.plan_size(self.chunking(settings), tokens, sequences)

    def batch(self, plan: StepPlan, tables: Mapping[str, Tensor], settings: CacheSettings) -> ops.ChunkBatch:
        return ops.ChunkBatch(
            chunking=self.chunking(settings),
            counts=plan.layout.counts,
            lengths=plan.layout.lengths,
            chunks=upload(plan.on_host["chunks"], tables["pages"].device),
            exact=settings.exact,
            **tables,
        )

    def check_kernel_limits(self, settings: CacheSettings) -> None:
        check_kernel_limits(self.dim, self.chunking(settings))

    def run_packed(self, layout: PackedLayout, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        exact = layout.backend == EXACT
        batch = plan_chunks(layout.lengths, self.chunk_size, self.past_chunks, q.itemsize, q.device, exact)
        return moba_packed(q, k, v, batch, layout.backend)

    def run_shared(self, layout: PackedLayout, rows: SharedRows, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return rows.to_shared(self.run_packed(layout, rows.to_whole(q), rows.to_whole(k), rows.to_whole(v)))

    def run_cached(self, cache: LayerCache, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ops.paged_moba(q, k, v, cache.tensors["kv"], cache.tensors["means"], cache.batch, backend=cache.backend)
