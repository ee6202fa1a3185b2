"""The self-attention sublayer of a transformer, and its variants with other projections."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.attention import gate_output
from ..ops.lora.frozen import NormInput, project
from ..ops.runtime.backend import wide_dtype
from .hooks import is_unmodified
from .linear import Linear, can_run_frozen, project_split_k
from .norm import RMSNorm
from .residual import Sublayer
from .rotary import AnyRope, Rope
from .sequences import KVState, Norms, Sequences


class Attention(Sublayer):
    """Causal grouped-query attention with RoPE, from `[T, hidden]` to `[T, hidden]`.

    The layer owns the weights, and `seqs` does the attending. RoPE pairs channel i with i + R/2, and not with i + 1.

    state: the number and size of the heads, and any window or soft cap. It declares the layer's KV cache.
    qk_norm_eps: adds an RMSNorm of each query and key head, as Qwen3 has.
    qk_norm_across_heads: those norms span all heads of the queries and of the keys, as OLMo 2's do.
    qk_norm_zero_centered: those norms scale by `1 + weight`, as Gemma 3's do.
    sinks: adds gpt-oss's parameter `sinks[q_heads]`, one more score in each head's softmax whose value is zero.
    use_rope: if False, the layer ignores `rope`, as SmolLM3's NoPE layers do.
    rope_key: where the layers get several RoPEs in a mapping, the key of this layer's.
    """

    INPUT_PROJECTIONS = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self,
        hidden: int,
        state: KVState,
        *,
        qkv_bias: bool = False,
        o_bias: bool = False,
        qk_norm_eps: float | None = None,
        qk_norm_across_heads: bool = False,
        qk_norm_zero_centered: bool = False,
        sinks: bool = False,
        dropout: float = 0.0,
        use_rope: bool = True,
        rope_key: str | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(backend)
        if qk_norm_eps is None and (qk_norm_across_heads or qk_norm_zero_centered):
            raise ValueError("qk_norm_across_heads and qk_norm_zero_centered describe a QK norm; give qk_norm_eps too")
        self.state = state
        self.dropout = dropout
        self.use_rope = use_rope
        self.rope_key = rope_key
        self.qk_norm = qk_norm_eps is not None
        self.qk_norm_across_heads = qk_norm_across_heads
        q_width = state.q_heads * state.dim
        kv_width = state.kv_heads * state.dim
        self._add_input_projections(hidden, q_width, kv_width, qkv_bias)
        self.o_proj = Linear(q_width, hidden, bias=o_bias, backend=backend)
        if qk_norm_eps is not None:
            q_norm_width, k_norm_width = (q_width, kv_width) if qk_norm_across_heads else (state.dim, state.dim)
            self.q_norm = RMSNorm(q_norm_width, qk_norm_eps, zero_centered=qk_norm_zero_centered, backend=backend)
            self.k_norm = RMSNorm(k_norm_width, qk_norm_eps, zero_centered=qk_norm_zero_centered, backend=backend)
        self.sinks = nn.Parameter(torch.zeros(state.q_heads)) if sinks else None

    def state_specs(self) -> tuple[KVState]:
        """Declare the keys and values that this layer keeps."""
        return (self.state,)

    def forward(self, h: Tensor, seqs: Sequences, rope: AnyRope | Mapping[str, AnyRope]) -> Tensor:
        """Return the sublayer's output `[T, hidden]` for the normalised hidden states `h[T, hidden]`."""
        fused_norms = self._fusable_norms()
        q, k, v, gate = self._project(h, calls_norms=self.qk_norm and fused_norms is None)
        dropout = self.dropout if self.training else 0.0
        attended = seqs.attend(self.state, q, k, v, fused_norms, self._rotation(h, rope), dropout, **self._options())
        return self.o_proj(self._apply_gate(attended, gate, seqs).flatten(1))

    def can_fuse(self) -> bool:
        """Return whether the fused path computes what `forward` would."""
        return self._can_skip_forward() and super().can_fuse()

    def forward_projected(self, projected: Tensor, *args: Any) -> Tensor:
        """Attend, given the input projections' outputs side by side as `[T, heads * D]`, and then `seqs` and `rope`."""
        seqs, rope = args
        norms = (self.q_norm, self.k_norm) if self.qk_norm else None
        qkv = self._split_heads(projected)
        attended = seqs.attend_stacked(self.state, qkv, norms, self._rotation(projected, rope), **self._options())
        _, gate = self._split_queries(qkv[:, : -2 * self.state.kv_heads])
        return project_split_k(self.o_proj, self._apply_gate(attended, gate, seqs).flatten(1))

    def can_run_frozen(self, h: Tensor) -> bool:
        return can_run_frozen(self.input_projections(), h) and self._can_skip_forward()

    def forward_frozen(self, h: Tensor, norm_input: NormInput | None, *args: Any) -> Tensor:
        projections = [linear.as_frozen(len(h)) for linear in self.input_projections()]
        return self.forward_projected(project(h, projections, norm_input=norm_input, backend=self.backend), *args)

    def _add_input_projections(self, hidden: int, q_width: int, kv_width: int, bias: bool) -> None:
        self.q_proj = Linear(hidden, q_width, bias=bias, backend=self.backend)
        self.k_proj = Linear(hidden, kv_width, bias=bias, backend=self.backend)
        self.v_proj = Linear(hidden, kv_width, bias=bias, backend=self.backend)

    def _project(self, h: Tensor, calls_norms: bool) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return q, k, v and any gate, each `[T, heads, D]`. The modules are called in transformers' order."""
        q, gate = self._split_queries(self._split_heads(self.q_proj(h)))
        if calls_norms:
            q = self._call_norm(self.q_norm, q)
        k = self._split_heads(self.k_proj(h))
        if calls_norms:
            k = self._call_norm(self.k_norm, k)
        return q, k, self._split_heads(self.v_proj(h)), gate

    def _call_norm(self, norm: nn.Module, x: Tensor) -> Tensor:
        """Return the norm of the queries or keys `x[T, heads, D]`."""
        return self._split_heads(norm(x.flatten(1))) if self.qk_norm_across_heads else norm(x)

    def _split_queries(self, heads: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return q and any output gate, both `[T, q_heads, D]`, as views of the heads that `q_proj` gives."""
        return heads, None

    def _apply_gate(self, attended: Tensor, gate: Tensor | None, seqs: Sequences) -> Tensor:
        if gate is None:
            return attended
        if seqs.attended_rows is not None:
            gate = gate[seqs.attended_rows]
        return gate_output(attended, gate, backend=self.backend)

    def _options(self) -> dict[str, Tensor]:
        """Return the options for `seqs`. There are none unless needed, since a user's `Sequences` may take none."""
        return {} if self.sinks is None else {"sinks": self.sinks}

    def _can_skip_forward(self) -> bool:
        """Return whether `forward_projected`, which has no dropout and calls no norm, does the rest of `forward`."""
        if self.qk_norm and self._fusable_norms() is None:
            return False
        return type(self).forward is Attention.forward and not (self.training and self.dropout)

    def _fusable_norms(self) -> Norms:
        """Return the norms of q and k if the RoPE kernel can apply them, which takes plain RMSNorms of one kind."""
        if not self.qk_norm:
            return None
        q_norm, k_norm = self.q_norm, self.k_norm
        if not (is_unmodified(q_norm, RMSNorm) and is_unmodified(k_norm, RMSNorm)):
            return None
        return (q_norm, k_norm) if q_norm.eps == k_norm.eps and q_norm.zero_centered == k_norm.zero_centered else None

    def _rotation(self, x: Tensor, rope: Any) -> AnyRope:
        """Return this layer's RoPE for the rows of `x[T, ...]`. Without RoPE it is one that rotates no channel."""
        if not self.use_rope:
            no_angles = x.new_empty(x.shape[0], 0, dtype=wide_dtype(x.dtype))
            return Rope(no_angles, no_angles)
        return rope if self.rope_key is None else rope[self.rope_key]

    def _split_heads(self, x: Tensor) -> Tensor:
        """View `x[T, heads * D]` as `[T, heads, D]`."""
        return x.view(x.shape[0], -1, self.state.dim)


class GatedAttention(Attention):
    """Attention whose heads are multiplied by a sigmoid gate before `o_proj`, as in Qwen3.5.

    `q_proj` is twice as wide, and gives each head's query and then its gate.
    """

    def _add_input_projections(self, hidden: int, q_width: int, kv_width: int, bias: bool) -> None:
        super()._add_input_projections(hidden, 2 * q_width, kv_width, bias)

    def _split_queries(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        return heads[:, ::2], heads[:, 1::2]


class FusedQKVAttention(Attention):
    """Attention with one module `qkv_proj` that gives the queries, then the keys, then the values, as in Phi-3."""

    INPUT_PROJECTIONS = ("qkv_proj",)  # type: ignore[assignment]

    def _add_input_projections(self, hidden: int, q_width: int, kv_width: int, bias: bool) -> None:
        self.qkv_proj = Linear(hidden, q_width + 2 * kv_width, bias=bias, backend=self.backend)

    def _project(self, h: Tensor, calls_norms: bool) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = self.state.split(self._split_heads(self.qkv_proj(h)))
        if calls_norms:
            q = self._call_norm(self.q_norm, q)
            k = self._call_norm(self.k_norm, k)
        return q, k, v, None
