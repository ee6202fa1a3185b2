"""KV pages and recurrent states on the device, and the `Sequences` that reads and writes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ...layers import Sequences
from ...layers.rotary import Rope
from ...layers.sequences import ChunkState, KVState, Norms, ShiftState, WkvState, norm_arguments
from ...ops.runtime.backend import wide_dtype
from ..needs import Needs


class KVCache:
    """`pages` pages for every layer that declares KV state, and after them a scratch page for padding rows."""

    def __init__(self, needs: Needs, pages: int, device: torch.device) -> None:
        self.pages, (_, heads, dim, block_size, dtype) = pages, needs.geometry
        layers, means = len(needs.paged), needs.chunking.means_per_page if needs.chunking else 0
        self.data = self._new((layers, 2, pages + 1, heads, block_size, dim), dtype, device)
        self.means = torch.empty(layers, pages + 1, means, heads, dim, dtype=wide_dtype(dtype), device=device)
        self.data[:, :, pages], self.means[:, pages] = 0, 0
        self.layers = {state.layer: own for state, own in zip(needs.paged, self.data, strict=True)}
        self.layer_means = {state.layer: own for state, own in zip(needs.paged, self.means, strict=True)}

    def _new(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    @property
    def page_bytes(self) -> int:
        return (self.data.nbytes + self.means.nbytes) // (self.pages + 1)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, target in pairs:
            self.data[:, :, target] = self.data[:, :, source]
            if self.means.numel():
                self.means[:, target] = self.means[:, source]


class StateSlots:
    """A slot for each seat, and after them a scratch slot. A sequence's first token ignores what its slot holds."""

    def __init__(self, needs: Needs, seats: int, device: torch.device) -> None:
        self.seats, dtype = seats, needs.geometry.dtype
        heads, dim = needs.recurrent[0][1:] if needs.recurrent else (0, 0)
        self._wkv = torch.empty(
            len(needs.recurrent), seats + 1, heads, dim, dim, dtype=wide_dtype(dtype), device=device
        )
        self._shifts = torch.empty(len(needs.shifts), seats + 1, heads * dim, dtype=dtype, device=device)
        self.recurrent = dict(zip(needs.recurrent, self._wkv, strict=True))
        self.shifts = dict(zip(needs.shifts, self._shifts, strict=True))

    @property
    def nbytes(self) -> int:
        return self._wkv.nbytes + self._shifts.nbytes

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, target in pairs:
            self._wkv[:, target], self._shifts[:, target] = self._wkv[:, source], self._shifts[:, source]


@dataclass
class Cached(Sequences):
    """A step's tokens, which continue sequences whose past is in the cache. It has the batches that the model needs."""

    cache: KVCache
    states: StateSlots
    positions: Tensor
    backend: str
    slots: Tensor | None = None  # where in the pages each token's KV goes
    dense: ops.PagedBatch | None = None
    sparse: ops.ChunkBatch | None = None
    recurrent: ops.StateBatch | None = None

    def attend(
        self, state: KVState, q: Tensor, k: Tensor, v: Tensor, norms: Norms, rope: Rope, dropout: float = 0.0
    ) -> Tensor:
        if dropout:
            raise ValueError("the engine has no attention dropout; call llm.model.eval()")
        return self.attend_stacked(state, torch.cat([q, k, v], 1), norms, rope)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: Rope) -> Tensor:
        assert self.dense is not None
        assert self.slots is not None
        pages = self.cache.layers[state.layer]
        q = ops.rope_cache(qkv, rope.cos, rope.sin, pages, self.slots, *norm_arguments(norms), backend=self.backend)
        return ops.paged_attention(q, pages, self.dense, state.scale, backend=self.backend)

    def attend_chunks(self, state: ChunkState, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert self.sparse is not None
        pages, means = self.cache.layers[state.layer], self.cache.layer_means[state.layer]
        return ops.paged_moba(q, k, v, pages, means, self.sparse, backend=self.backend)

    def shift(self, state: ShiftState, h: Tensor, mixes: Sequence[Tensor]) -> Sequence[Tensor]:
        assert self.recurrent is not None
        return ops.token_shift(h, mixes, self.recurrent, self.states.shifts[state], backend=self.backend)

    def recur(self, state: WkvState, inputs: list[Tensor]) -> Tensor:
        assert self.recurrent is not None
        r, log_w, k, v, a, b = inputs
        return ops.wkv7_slots(r, log_w, k, v, a, b, self.states.recurrent[state], self.recurrent, backend=self.backend)
