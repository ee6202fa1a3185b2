"""The state of an attention layer: the keys and values of every earlier token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...ops.attention import MAX_HEAD_DIM, PackedBatch, check_softcap, packed_causal_attention, reference
from ...ops.attention import batch as attention_batch
from ...ops.attention.batch import AttentionShape, check_window
from ...ops.rotary import rope_stacked
from ...ops.rotary.reference import split_stack
from ...ops.runtime.backend import EXACT, use_triton
from ...ops.runtime.packing import Ints
from ..norm import RMSNorm
from ..rotary import AnyRope, ScaledRope
from .shared_rows import SharedRows
from .spec import CacheSettings, LayerCache, PackedLayout, StateSpec, StateTensor, StepLayout, StepPlan

Norms = tuple[RMSNorm, RMSNorm] | None  # those of the queries and of the keys, which differ in their weights alone


class KVBatch(NamedTuple):
    """A step as paged attention reads it."""

    paged: ops.PagedBatch
    slot_mapping: Tensor  # [T], where in the pages each new token's key and value go


@dataclass(frozen=True)
class KVState(StateSpec):
    """Keys and values in pages, for causal grouped-query attention with RoPE.

    The methods that take a stack `qkv[T, heads, dim]` accept either layout that `split` describes.
    """

    q_heads: int
    kv_heads: int
    dim: int  # of a head
    scale: float | None = None  # of the scores; by default `dim ** -0.5`
    # With a sliding window, a token sees itself and the `window - 1` tokens before it.
    window: int | None = field(default=None, kw_only=True)
    # With a soft cap, each scaled score s becomes `softcap * tanh(s / softcap)`.
    softcap: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_window(self.window)
        check_softcap(self.softcap)

    @property
    def retained_tokens(self) -> int | None:
        return self.window

    @property
    def can_graph_prompts(self) -> bool:
        """A subclass with a plan or an op of its own must say so itself."""
        names = ("plan", "batch", "run_cached", "run_stacked")
        return all(getattr(type(self), name) is getattr(KVState, name) for name in names)

    def shape(self, settings: CacheSettings) -> AttentionShape:
        """Return the sizes by which the attention kernels divide their work."""
        return AttentionShape(self.q_heads, self.kv_heads, self.dim, settings.block_size, settings.dtype, self.window)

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
        return AttentionShape(self.q_heads, self.kv_heads, self.dim, block_size=0, dtype=dtype, window=self.window)

    def plan_packed(self, lengths: Sequence[int], max_sequences: int, dtype: torch.dtype) -> dict[str, Ints] | None:
        if self.dim > MAX_HEAD_DIM:
            return None
        return PackedBatch.plan(self.packed_shape(dtype), lengths, max_sequences)

    def run_packed(
        self,
        layout: PackedLayout,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: Norms,
        rope: AnyRope,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        q, k, v = self._rotate(q, k, v, norms, rope, layout.backend)
        return self._attend_packed(layout, q, k, v, dropout, sinks)

    def run_shared(
        self,
        layout: PackedLayout,
        rows: SharedRows,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: Norms,
        rope: AnyRope,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Only the keys and values are repeated, so a prompt's queries attend once."""
        q, k, v = self._rotate(q, k, v, norms, rope, layout.backend)
        return self._attend_packed(layout, q, rows.to_whole(k), rows.to_whole(v), dropout, sinks, rows.counts)

    def run_packed_stacked(
        self, layout: PackedLayout, qkv: Tensor, norms: Norms, rope: AnyRope, sinks: Tensor | None = None
    ) -> Tensor:
        """Compute `run_packed` without dropout, for the stack `qkv`."""
        q, k, v = self._rotate_stack(qkv, norms, rope, layout.backend)
        return self._attend_packed(layout, q, k, v, dropout=0.0, sinks=sinks)

    def run_shared_stacked(
        self,
        layout: PackedLayout,
        rows: SharedRows,
        qkv: Tensor,
        norms: Norms,
        rope: AnyRope,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Compute `run_shared` without dropout, for the stack `qkv`."""
        q, k, v = self._rotate_stack(qkv, norms, rope, layout.backend)
        k, v = rows.to_whole(k), rows.to_whole(v)
        return self._attend_packed(layout, q, k, v, dropout=0.0, sinks=sinks, query_counts=rows.counts)

    def _rotate(
        self, q: Tensor, k: Tensor, v: Tensor, norms: Norms, rope: AnyRope, backend: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return q and k, normalised and rotated, and v."""
        if self._needs_stack(norms, rope):
            return self._rotate_stack(torch.cat([q, k, v], 1), norms, rope, backend)
        q, k = normalise_and_rotate(q, k, norms, rope, backend)
        return q, k, v

    def _rotate_stack(self, qkv: Tensor, norms: Norms, rope: AnyRope, backend: str) -> tuple[Tensor, Tensor, Tensor]:
        """Compute `_rotate` for the stack `qkv`."""
        options = self._rope_options(qkv, norms, rope)
        return rope_stacked(qkv, rope.cos, rope.sin, self.kv_heads, **options, backend=backend)

    def _attend_packed(
        self,
        layout: PackedLayout,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        sinks: Tensor | None,
        query_counts: tuple[int, ...] | None = None,
    ) -> Tensor:
        """Attend within the layout's sequences, from all their tokens or from the last `query_counts`.

        - A layout with fixed tables, as in a CUDA graph, runs our kernels on them.
        - Our op takes exact mode, a layout that must be repeatable, and the options that torch's kernel lacks.
        - Torch takes the rest, and any attention dropout.
        """
        options: dict[str, Any] = {"window": self.window, "softcap": self.softcap, "sinks": sinks}
        if layout.tables is not None and use_triton(layout.backend, q):
            if dropout:
                raise ValueError("attention dropout needs the lengths on the host, so it cannot run on fixed tables")
            batch = PackedBatch(self.packed_shape(q.dtype), layout.tables[self])
            return packed_causal_attention(q, k, v, batch, self.scale, layout.backend, **options)
        suits_torch = not layout.repeatable and reference.is_plain_causal(max(layout.lengths), **options)
        needs_our_kernel = layout.backend == EXACT or (not suits_torch and self.dim <= MAX_HEAD_DIM)
        options["query_counts"] = query_counts
        if needs_our_kernel and not dropout:
            return packed_causal_attention(q, k, v, layout.lengths, self.scale, layout.backend, **options)
        return reference.packed_attention(q, k, v, layout.lengths, self.scale, dropout, **options)

    def run_cached(
        self,
        cache: LayerCache,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: Norms,
        rope: AnyRope,
        dropout: float,
        **options: Any,
    ) -> Tensor:
        refuse_dropout(dropout)
        return self.run_stacked(cache, torch.cat([q, k, v], 1), norms, rope, **options)

    def run_stacked(self, cache: LayerCache, qkv: Tensor, norms: Norms, rope: AnyRope, **options: Any) -> Tensor:
        """Store the keys and values of the stack `qkv`, and return the attention `[T, q_heads, dim]`."""
        return self.attend_stored(cache, self.store(cache, qkv, norms, rope), **options)

    def store(self, cache: LayerCache, qkv: Tensor, norms: Norms, rope: AnyRope) -> Tensor:
        """Normalise and rotate `qkv`, put its keys and values in the pages, and return `q[T, q_heads, dim]`."""
        batch: KVBatch = cache.batch
        options = self._rope_options(qkv, norms, rope)
        pages = cache.tensors["kv"]
        return ops.rope_cache(qkv, rope.cos, rope.sin, pages, batch.slot_mapping, **options, backend=cache.backend)

    def attend_stored(self, cache: LayerCache, q: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Attend `q[T, q_heads, dim]` to the pages, which already hold the keys and values of its tokens."""
        batch: KVBatch = cache.batch
        return ops.paged_attention(
            q, cache.tensors["kv"], batch.paged, self.scale, softcap=self.softcap, sinks=sinks, backend=cache.backend
        )

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v as views of a tensor in which they are stacked along the heads.

        The stack has `q_heads + 2 * kv_heads` heads, or `q_heads` more if each query head is followed by its output
        gate. Attention skips the gates, and the layer applies them.
        """
        return split_stack(qkv, self.kv_heads, self._has_gates(qkv))

    def _needs_stack(self, norms: Norms, rope: AnyRope) -> bool:
        """Return whether these norms sum in the engine's order only in the RoPE kernel that takes a stack."""
        if norms is None:
            return False
        is_across_heads = len(norms[0].weight) != self.dim
        rotated_channels = rope.cos.shape[1]
        return is_across_heads or (rotated_channels < self.dim and rotated_channels % 16 != 0)

    def _has_gates(self, qkv: Tensor) -> bool:
        """Return whether a stack has the second layout of `split`. A layer with gates may pass either."""
        return qkv.shape[1] == 2 * (self.q_heads + self.kv_heads)

    def _rope_options(self, qkv: Tensor, norms: Norms, rope: AnyRope) -> dict[str, Any]:
        """Return the keyword arguments of the RoPE ops that take a stack."""
        q_weight, k_weight, norm_options = _unpack_norms(norms)
        layout_options = {"query_scale": _query_scale(rope), "gated": self._has_gates(qkv)}
        return {"q_weight": q_weight, "k_weight": k_weight, **norm_options, **layout_options}


def refuse_dropout(dropout: float) -> None:
    """Raise if a layer that is being served asks for attention dropout."""
    if dropout:
        raise ValueError("the engine has no attention dropout; call llm.model.eval()")


def normalise_and_rotate(q: Tensor, k: Tensor, norms: Norms, rope: AnyRope, backend: str) -> tuple[Tensor, Tensor]:
    """Apply the norms, if there are any, and then RoPE to `q[T, q_heads, dim]` and `k[T, kv_heads, dim]`."""
    q_weight, k_weight, norm_options = _unpack_norms(norms)
    q = ops.rope(q, rope.cos, rope.sin, q_weight, **norm_options, scale=_query_scale(rope), backend=backend)
    k = ops.rope(k, rope.cos, rope.sin, k_weight, **norm_options, backend=backend)
    return q, k


def _unpack_norms(norms: Norms) -> tuple[Tensor | None, Tensor | None, dict[str, Any]]:
    """Return the weights of the two norms, and their other settings as keyword arguments of the RoPE ops."""
    if norms is None:
        return None, None, {}
    q_norm, k_norm = norms
    return q_norm.weight, k_norm.weight, {"eps": q_norm.eps, "zero_centered": q_norm.zero_centered}


def _query_scale(rope: AnyRope) -> Tensor | None:
    return rope.query_scale if isinstance(rope, ScaledRope) else None
