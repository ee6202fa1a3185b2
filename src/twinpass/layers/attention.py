from typing import Any

from torch import Tensor

from .hooks import is_unmodified
from .linear import Linear, in_parts
from .norm import RMSNorm
from .residual import Sublayer
from .rotary import Rope
from .sequences import KVState, Norms, Sequences


class Attention(Sublayer):
    """Grouped-query attention on `[T, hidden]`. A `qk_norm_eps` adds Qwen3's norm of each query and key head."""

    ENTRY = ("q_proj", "k_proj", "v_proj")

    def __init__(
        self, hidden: int, state: KVState, *, qkv_bias: bool = False, o_bias: bool = False,
        qk_norm_eps: float | None = None, dropout: float = 0.0, backend: str = "auto",
    ) -> None:  # fmt: skip
        super().__init__(backend)
        self.state, self.dropout, self.qk_norm = state, dropout, qk_norm_eps is not None
        self.q_proj = Linear(hidden, state.q_heads * state.dim, qkv_bias, backend=backend)
        self.k_proj = Linear(hidden, state.kv_heads * state.dim, qkv_bias, backend=backend)
        self.v_proj = Linear(hidden, state.kv_heads * state.dim, qkv_bias, backend=backend)
        self.o_proj = Linear(state.q_heads * state.dim, hidden, o_bias, backend=backend)
        if qk_norm_eps is not None:
            self.q_norm = RMSNorm(state.dim, qk_norm_eps, backend=backend)
            self.k_norm = RMSNorm(state.dim, qk_norm_eps, backend=backend)

    def forward(self, h: Tensor, seqs: Sequences, rope: Rope) -> Tensor:
        norms, dropout = self._fused_norms(), self.dropout if self.training else 0.0
        q = self._heads(self.q_proj(h))
        q = self.q_norm(q) if self.qk_norm and not norms else q
        k = self._heads(self.k_proj(h))
        k = self.k_norm(k) if self.qk_norm and not norms else k
        v = self._heads(self.v_proj(h))
        return self.o_proj(seqs.attend(self.state, q, k, v, norms, rope, dropout).flatten(1))

    def _fused_norms(self) -> Norms:
        plain = self.qk_norm and is_unmodified(self.q_norm, RMSNorm) and is_unmodified(self.k_norm, RMSNorm)
        return (self.q_norm, self.k_norm) if plain and self.q_norm.eps == self.k_norm.eps else None

    def fusable(self) -> bool:
        if self.qk_norm and not self._fused_norms():
            return False
        return type(self).forward is Attention.forward and not (self.training and self.dropout) and super().fusable()

    def finish(self, projected: Tensor, *args: Any) -> Tensor:
        seqs, rope = args
        norms = (self.q_norm, self.k_norm) if self.qk_norm else None
        return in_parts(self.o_proj, seqs.attend_stacked(self.state, self._heads(projected), norms, rope).flatten(1))

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(x.shape[0], -1, self.state.dim)
