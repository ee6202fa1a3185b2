"""The state of an attention layer: the keys and values of every earlier token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...ops.attention import MAX_HEAD_DIM, PackedBatch, packed_causal_attention, reference
from ...ops.attention import batch as attention_batch
from ...ops.attention.batch import AttentionShape
from ...ops.rotary import rope_stacked
from ...ops.runtime.backend import EXACT, use_triton
from ...ops.runtime.packing import Ints
from ..norm import RMSNorm
from ..rotary import Rope
from .spec import CacheSettings, LayerCache, PackedLayout, Retention, StateSpec, StateTensor, StepLayout, StepPlan

Norms = tuple[RMSNorm, RMSNorm] | None  # those of each query head and each key head, which have one eps


class KVBatch(NamedTuple):
    """A step as paged attention reads it."""

    paged: ops.PagedBatch
    slot_mapping: Tensor  # [T], where in the pages each new token's key and value go


@dataclass(frozen=True)
class KVState(StateSpec):
    """Keys and values in pages, for causal grouped-query attention with RoPE."""

    q_heads: int
    kv_heads: int
    dim: int  # of a head
    scale: float | None = None  # of the scores; by default `dim ** -0.5`

    retention: ClassVar[Retention] = Retention.ALL_TOKENS

    @property
    def can_graph_prompts(self) -> bool:
        """A subclass with a plan or an op of its own must say so itself."""
        names = ("plan", "batch", "run_cached", "run_stacked")
        return all(getattr(type(self), name) is getattr(KVState, name) for name in names)

    def shape(self, settings: CacheSettings) -> AttentionShape:
        """Return the sizes by which the attention kernels divide their work."""
        return AttentionShape(self.q_heads, self.kv_heads, self.dim, settings.block_size, settings.dtype)

    def tensors(self, settings: CacheSettings) -> dict[str, StateTensor]:
        """A layer's cache is `kv[2, pages, kv_heads, block_size, dim]`, with the keys first."""
        return {"kv": StateTensor((2, self.kv_heads, settings.block_size, self.dim), settings.dtype, axis=1)}

    def plan(self, layout: StepLayout, settings: CacheSettings) -> StepPlan:
        tiles, parts, merges = attention_batch.plan(
            self.shape(settings), layout.counts, layout.lengths, settings.exact, layout.max_sequences
        )
        slot_mapping = layout.slot_mapping(settings.block_size)
        return StepPlan(layout, {"slot_mapping": slot_mapping, "tiles": tiles, "parts": parts, "merges": merges})

    def plan_size(self, tokens: int, sequences: int, settings: CacheSettings) -> int:
        return tokens + attention_batch.plan_size(self.shape(settings), tokens, sequences)

    def batch(self, plan: StepPlan, tables: Mapping[str, Tensor], settings: CacheSettings) -> KVBatch:
        paged = ops.PagedBatch(
            geometry=self.shape(settings),
            counts=plan.layout.counts,
            lengths=plan.layout.lengths,
            tiles=tables["tiles"],
            parts=tables["parts"],
            merges=tables["merges"],
            pages=tables["pages"],
        )
        return KVBatch(paged, tables["slot_mapping"])

    def check_kernel_limits(self, settings: CacheSettings) -> None:
        if self.dim > MAX_HEAD_DIM:
            raise ValueError(f"head_dim {self.dim} exceeds the kernels' {MAX_HEAD_DIM}; use backend='torch'")

    def packed_shape(self, dtype: torch.dtype) -> AttentionShape:
        """Return the sizes by which the attention kernels divide their work where the keys are not paged."""
        return AttentionShape(self.q_heads, self.kv_heads, self.dim, block_size=0, dtype=dtype)

    def plan_packed(self, lengths: Sequence[int], max_sequences: int, dtype: torch.dtype) -> dict[str, Ints] | None:
        if self.dim > MAX_HEAD_DIM:
            return None
        return PackedBatch.plan(self.packed_shape(dtype), lengths, max_sequences)

    def run_packed(
        self, layout: PackedLayout, q: Tensor, k: Tensor, v: Tensor, norms: Norms, rope: Rope, dropout: float
    ) -> Tensor:
        q, k = normalise_and_rotate(q, k, norms, rope, layout.backend)
        return self._attend_packed(layout, q, k, v, dropout)

    def run_packed_stacked(self, layout: PackedLayout, qkv: Tensor, norms: Norms, rope: Rope) -> Tensor:
        """Compute `run_packed` without dropout, for `qkv[T, q_heads + 2 * kv_heads, dim]`."""
        q_weight, k_weight, eps = _norm_weights(norms)
        q, k, v = rope_stacked(qkv, rope.cos, rope.sin, self.kv_heads, q_weight, k_weight, eps, backend=layout.backend)
        return self._attend_packed(layout, q, k, v, dropout=0.0)

    def _attend_packed(self, layout: PackedLayout, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """Attend with our kernel where the lengths differ or the bits matter, and otherwise with torch's."""
        if layout.tables is not None and use_triton(layout.backend, q):
            if dropout:
                raise ValueError("attention dropout needs the lengths on the host, so it cannot run on fixed tables")
            batch = PackedBatch(self.packed_shape(q.dtype), layout.tables[self])
            return packed_causal_attention(q, k, v, batch, self.scale, layout.backend)
        needs_our_kernel = layout.backend == EXACT or (layout.repeatable and self.dim <= MAX_HEAD_DIM)
        if needs_our_kernel and not dropout:
            return packed_causal_attention(q, k, v, layout.lengths, self.scale, layout.backend)
        return reference.packed_attention(q, k, v, layout.lengths, self.scale, dropout)

    def run_cached(
        self, cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, norms: Norms, rope: Rope, dropout: float
    ) -> Tensor:
        refuse_dropout(dropout)
        return self.run_stacked(cache, torch.cat([q, k, v], 1), norms, rope)

    def run_stacked(self, cache: LayerCache, qkv: Tensor, norms: Norms, rope: Rope) -> Tensor:
        """Store the keys and values of `qkv[T, q_heads + 2 * kv_heads, dim]`, and return `[T, q_heads, dim]`."""
        return self.attend_stored(cache, self.store(cache, qkv, norms, rope))

    def store(self, cache: LayerCache, qkv: Tensor, norms: Norms, rope: Rope) -> Tensor:
        """Normalise and rotate `qkv`, put its keys and values in the pages, and return `q[T, q_heads, dim]`."""
        batch: KVBatch = cache.batch
        q_weight, k_weight, eps = _norm_weights(norms)
        pages = cache.tensors["kv"]
        return ops.rope_cache(
            qkv, rope.cos, rope.sin, pages, batch.slot_mapping, q_weight, k_weight, eps, backend=cache.backend
        )

    def attend_stored(self, cache: LayerCache, q: Tensor) -> Tensor:
        """Attend `q[T, q_heads, dim]` to the pages, which already hold the keys and values of its tokens."""
        batch: KVBatch = cache.batch
        return ops.paged_attention(q, cache.tensors["kv"], batch.paged, self.scale, backend=cache.backend)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v as views of a tensor in which they are stacked along the heads."""
        q, k, v = qkv.split([self.q_heads, self.kv_heads, self.kv_heads], 1)
        return q, k, v


def refuse_dropout(dropout: float) -> None:
    """Raise if a layer that is being served asks for attention dropout."""
    if dropout:
        raise ValueError("the engine has no attention dropout; call llm.model.eval()")


def normalise_and_rotate(q: Tensor, k: Tensor, norms: Norms, rope: Rope, backend: str) -> tuple[Tensor, Tensor]:
    """Apply the norms, if there are any, and then RoPE to `q[T, q_heads, dim]` and `k[T, kv_heads, dim]`."""
    q_weight, k_weight, eps = _norm_weights(norms)
    cos, sin = rope
    q = ops.rope(q, cos, sin, q_weight, eps, backend=backend)
    k = ops.rope(k, cos, sin, k_weight, eps, backend=backend)
    return q, k


def _norm_weights(norms: Norms) -> tuple[Tensor | None, Tensor | None, float]:
    """Return the weights of the two norms and their eps, as the RoPE ops take them."""
    if norms is None:
        return None, None, 0.0
    q_norm, k_norm = norms
    return q_norm.weight, k_norm.weight, q_norm.eps
