"""The self-attention sublayer of a transformer."""

from typing import Any

import torch
from torch import Tensor

from ..ops.lora.frozen import NormInput, project
from ..ops.runtime.backend import wide_dtype
from .hooks import is_unmodified
from .linear import Linear, can_run_frozen, project_split_k
from .norm import RMSNorm
from .residual import Sublayer
from .rotary import Rope
from .sequences import KVState, Norms, Sequences


class Attention(Sublayer):
    """Causal grouped-query attention with RoPE, from `[T, hidden]` to `[T, hidden]`.

    `state` gives the number and size of the heads, and declares the KV cache that this layer needs. A `qk_norm_eps`
    adds Qwen3's RMSNorm of each query and key head. With `use_rope=False` the layer ignores `rope`, as SmolLM3's NoPE
    layers do. The layer owns the projections, and `seqs` does the attending.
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
        dropout: float = 0.0,
        use_rope: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__(backend)
        self.state = state
        self.dropout = dropout
        self.use_rope = use_rope
        self.qk_norm = qk_norm_eps is not None
        q_width = state.q_heads * state.dim
        kv_width = state.kv_heads * state.dim
        self.q_proj = Linear(hidden, q_width, bias=qkv_bias, backend=backend)
        self.k_proj = Linear(hidden, kv_width, bias=qkv_bias, backend=backend)
        self.v_proj = Linear(hidden, kv_width, bias=qkv_bias, backend=backend)
        self.o_proj = Linear(q_width, hidden, bias=o_bias, backend=backend)
        if qk_norm_eps is not None:
            self.q_norm = RMSNorm(state.dim, qk_norm_eps, backend=backend)
            self.k_norm = RMSNorm(state.dim, qk_norm_eps, backend=backend)

    def state_specs(self) -> tuple[KVState]:
        """Declare the keys and values that this layer keeps."""
        return (self.state,)

    def forward(self, h: Tensor, seqs: Sequences, rope: Rope) -> Tensor:
        """Return the sublayer's output `[T, hidden]` for the normalised hidden states `h[T, hidden]`."""
        fused_norms = self._fusable_norms()
        calls_norms = self.qk_norm and fused_norms is None
        q = self._split_heads(self.q_proj(h))
        if calls_norms:
            q = self.q_norm(q)
        k = self._split_heads(self.k_proj(h))
        if calls_norms:
            k = self.k_norm(k)
        v = self._split_heads(self.v_proj(h))
        dropout = self.dropout if self.training else 0.0
        attended = seqs.attend(self.state, q, k, v, fused_norms, self._rotation(h, rope), dropout)
        return self.o_proj(attended.flatten(1))

    def can_fuse(self) -> bool:
        """Return whether the fused path computes what `forward` would."""
        return self._can_skip_forward() and super().can_fuse()

    def forward_projected(self, projected: Tensor, *args: Any) -> Tensor:
        """Attend, given q, k and v side by side as `[T, (q_heads + 2 * kv_heads) * D]`, and then `seqs` and `rope`."""
        seqs, rope = args
        norms = (self.q_norm, self.k_norm) if self.qk_norm else None
        attended = seqs.attend_stacked(self.state, self._split_heads(projected), norms, self._rotation(projected, rope))
        return project_split_k(self.o_proj, attended.flatten(1))

    def can_run_frozen(self, h: Tensor) -> bool:
        return can_run_frozen(self.input_projections(), h) and self._can_skip_forward()

    def forward_frozen(self, h: Tensor, norm_input: NormInput | None, *args: Any) -> Tensor:
        projections = [linear.as_frozen(len(h)) for linear in self.input_projections()]
        return self.forward_projected(project(h, projections, norm_input=norm_input, backend=self.backend), *args)

    def _can_skip_forward(self) -> bool:
        """Return whether `forward_projected`, which has no dropout and calls no norm, does the rest of `forward`."""
        if self.qk_norm and self._fusable_norms() is None:
            return False
        return type(self).forward is Attention.forward and not (self.training and self.dropout)

    def _fusable_norms(self) -> Norms:
        """Return the norms of q and k if the RoPE kernel can apply them, which takes plain RMSNorms with one eps."""
        if not self.qk_norm:
            return None
        q_norm, k_norm = self.q_norm, self.k_norm
        if is_unmodified(q_norm, RMSNorm) and is_unmodified(k_norm, RMSNorm) and q_norm.eps == k_norm.eps:
            return q_norm, k_norm
        return None

    def _rotation(self, x: Tensor, rope: Rope) -> Rope:
        """Return `rope`, or for a layer without RoPE, a rotation by zero of each row of `x[T, ...]`."""
        if self.use_rope:
            return rope
        cos = x.new_ones(x.shape[0], self.state.dim, dtype=wide_dtype(x.dtype))
        return Rope(cos, torch.zeros_like(cos))

    def _split_heads(self, x: Tensor) -> Tensor:
        """View `x[T, heads * D]` as `[T, heads, D]`."""
        return x.view(x.shape[0], -1, self.state.dim)
