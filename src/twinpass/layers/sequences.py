"""The seam between a model and its caller. All that crosses tokens goes through `Sequences`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..ops.moba import moba_packed, plan_chunks
from ..ops.wkv7 import plan_states, wkv7_packed
from .norm import RMSNorm
from .rotary import Rope


class KVState(NamedTuple):
    """The state that an attention layer declares: keys and values of every earlier token."""

    layer: int
    q_heads: int
    kv_heads: int
    dim: int
    scale: float | None = None  # of the scores; by default `dim ** -0.5`


class ChunkState(NamedTuple):
    """That of a MoBA layer: keys and values, and the mean key of each chunk."""

    layer: int
    heads: int
    dim: int
    chunk_size: int
    past_chunks: int


class WkvState(NamedTuple):
    """That of an RWKV-7 time mix: a square matrix for each head."""

    layer: int
    heads: int
    dim: int


class ShiftState(NamedTuple):
    """That of a token shift: the previous token's input."""

    sublayer: int
    width: int


class Sequences(ABC):
    """How a step's T tokens divide into sequences, and what those sequences remember."""

    positions: Tensor  # [T], each token's place in its sequence
    backend: str

    @abstractmethod
    def attend(self, state: KVState, q: Tensor, k: Tensor, v: Tensor, rope: Rope, dropout: float = 0.0) -> Tensor:
        """Rotate q and k, and attend causally within each sequence. All are `[T, heads, D]`."""

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: tuple[RMSNorm, RMSNorm] | None, rope: Rope) -> Tensor:
        """`attend` for q, k and v stacked along the heads, before the QK-norm."""
        q, k, v = qkv.split([state.q_heads, state.kv_heads, state.kv_heads], 1)
        if norms is not None:
            q, k = norms[0](q), norms[1](k)
        return self.attend(state, q, k, v, rope)

    def attend_chunks(self, state: ChunkState, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`ops.moba` within each sequence."""
        raise NotImplementedError(f"{type(self).__name__} has no MoBA")

    def shift(self, state: ShiftState, h: Tensor, mixes: Sequence[Tensor]) -> Sequence[Tensor]:
        """`ops.token_shift` within each sequence."""
        raise NotImplementedError(f"{type(self).__name__} has no token shift")

    def recur(self, state: WkvState, inputs: list[Tensor]) -> Tensor:
        """`ops.wkv7` within each sequence, on its six inputs `[T, heads, D]`."""
        raise NotImplementedError(f"{type(self).__name__} has no recurrence")


class Packed(Sequences):
    """Whole sequences laid end to end. Stateless and differentiable."""

    def __init__(self, lengths: Sequence[int], device: torch.device | str, backend: str = "auto") -> None:
        if not lengths or min(lengths) < 1:
            raise ValueError("Packed needs at least one sequence, and a token in each")
        self.lengths, self._counts, self.backend = list(lengths), tuple(lengths), backend
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)

    def attend(self, state: KVState, q: Tensor, k: Tensor, v: Tensor, rope: Rope, dropout: float = 0.0) -> Tensor:
        q, k = ops.rope(q, *rope, backend=self.backend), ops.rope(k, *rope, backend=self.backend)
        if len(set(self.lengths)) == 1:
            return _causal((q, k, v), len(self.lengths), dropout, state.scale)
        each = zip(*(x.split(self.lengths) for x in (q, k, v)), strict=True)
        return torch.cat([_causal(qkv, 1, dropout, state.scale) for qkv in each])

    def attend_chunks(self, state: ChunkState, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch = plan_chunks(self._counts, state.chunk_size, state.past_chunks, q.itemsize, q.device)
        return moba_packed(q, k, v, batch, self.backend)

    def shift(self, state: ShiftState, h: Tensor, mixes: Sequence[Tensor]) -> Sequence[Tensor]:
        return ops.token_shift(h, mixes, plan_states(self._counts, 1, 2, h.device), backend=self.backend)

    def recur(self, state: WkvState, inputs: list[Tensor]) -> Tensor:
        batch = plan_states(self._counts, state.heads, inputs[0].itemsize, inputs[0].device)
        return wkv7_packed(inputs, None, batch, self.backend)[0]


def _causal(qkv: Sequence[Tensor], batch: int, dropout: float, scale: float | None) -> Tensor:
    q, k, v = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in qkv)
    if q.is_cuda and q.dtype.itemsize > 2:
        # Torch's only fp32 kernel that does not store the scores takes no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    y = F.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=q.shape != k.shape
    )
    return y.transpose(1, 2).flatten(0, 1)
