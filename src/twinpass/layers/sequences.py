"""The seam between a model and its caller. All that crosses tokens goes through `Sequences`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops.attention import MAX_HEAD_DIM, attention_packed, reference
from ..ops.moba import moba_packed, plan_chunks
from ..ops.runtime.backend import EXACT
from ..ops.wkv7 import plan_states, wkv7_packed
from .norm import RMSNorm
from .rotary import Rope

Norms = tuple[RMSNorm, RMSNorm] | None  # of q and k, with one eps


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


def norm_arguments(norms: Norms) -> tuple[Tensor | None, Tensor | None, float]:
    return (None, None, 0.0) if norms is None else (norms[0].weight, norms[1].weight, norms[0].eps)


def rotated(q: Tensor, k: Tensor, norms: Norms, rope: Rope, backend: str) -> tuple[Tensor, Tensor]:
    q_weight, k_weight, eps = norm_arguments(norms)
    return ops.rope(q, *rope, q_weight, eps, backend=backend), ops.rope(k, *rope, k_weight, eps, backend=backend)


class Sequences(ABC):
    """How a step's T tokens divide into sequences, and what those sequences remember."""

    positions: Tensor  # [T], each token's place in its sequence
    backend: str

    @abstractmethod
    def attend(
        self, state: KVState, q: Tensor, k: Tensor, v: Tensor, norms: Norms, rope: Rope, dropout: float = 0.0
    ) -> Tensor:
        """Normalise and rotate q and k, and attend causally within each sequence. All are `[T, heads, D]`."""

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: Rope) -> Tensor:
        """`attend` for q, k and v stacked along the heads."""
        q, k, v = qkv.split([state.q_heads, state.kv_heads, state.kv_heads], 1)
        return self.attend(state, q, k, v, norms, rope)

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
    """Whole sequences laid end to end. Stateless and differentiable.

    Sequences of one length go to torch's attention, whose gradients differ from run to run, unless `repeatable`.
    """

    def __init__(
        self, lengths: Sequence[int], device: torch.device | str, backend: str = "auto", repeatable: bool = False
    ) -> None:
        if not lengths or min(lengths) < 1:
            raise ValueError("Packed needs at least one sequence, and a token in each")
        self.lengths, self._counts, self.backend = list(lengths), tuple(lengths), backend
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device, non_blocking=True)
        self._ours = repeatable or len(set(lengths)) > 1

    def attend(
        self, state: KVState, q: Tensor, k: Tensor, v: Tensor, norms: Norms, rope: Rope, dropout: float = 0.0
    ) -> Tensor:
        q, k = rotated(q, k, norms, rope, self.backend)
        if not dropout and (self.backend == EXACT or (self._ours and state.dim <= MAX_HEAD_DIM)):
            return attention_packed(q, k, v, self._counts, state.scale, self.backend)
        return reference.packed_attention(q, k, v, self._counts, state.scale, dropout)

    def attend_chunks(self, state: ChunkState, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch = plan_chunks(self._counts, state.chunk_size, state.past_chunks, q.itemsize, q.device)
        return moba_packed(q, k, v, batch, self.backend)

    def shift(self, state: ShiftState, h: Tensor, mixes: Sequence[Tensor]) -> Sequence[Tensor]:
        return ops.token_shift(h, mixes, plan_states(self._counts, 1, 2, h.device), backend=self.backend)

    def recur(self, state: WkvState, inputs: list[Tensor]) -> Tensor:
        batch = plan_states(self._counts, state.heads, inputs[0].itemsize, inputs[0].device)
        return wkv7_packed(inputs, None, batch, self.backend)[0]
