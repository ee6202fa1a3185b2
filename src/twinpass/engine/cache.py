"""KV pages on the device, and the `Sequences` that reads and writes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops
from ..layers import RMSNorm, Sequences
from ..layers.rotary import Rope
from ..layers.sequences import KVState
from ..ops.attention.batch import Geometry


class KVCache:
    """`pages` pages for every layer that declares KV state, and after them a scratch page for padding rows."""

    def __init__(self, states: Sequence[KVState], geometry: Geometry, pages: int, device: torch.device) -> None:
        self.pages = pages
        shape = (len(states), 2, pages + 1, geometry.kv_heads, geometry.block_size, geometry.dim)
        self.data = torch.empty(shape, dtype=geometry.dtype, device=device)
        self.data[:, :, pages] = 0
        self.layers = {state.layer: own for state, own in zip(states, self.data, strict=True)}

    @property
    def page_bytes(self) -> int:
        return self.data.nbytes // (self.pages + 1)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, target in pairs:
            self.data[:, :, target] = self.data[:, :, source]


class Cached(Sequences):
    """A step's tokens, which continue sequences whose past is in the cache."""

    def __init__(self, cache: KVCache, batch: ops.PagedBatch, positions: Tensor, slots: Tensor, backend: str) -> None:
        self.cache, self.batch, self.positions, self.slots, self.backend = cache, batch, positions, slots, backend

    def attend(self, state: KVState, q: Tensor, k: Tensor, v: Tensor, rope: Rope, dropout: float = 0.0) -> Tensor:
        if dropout:
            raise ValueError("the engine has no attention dropout; call llm.model.eval()")
        return self.attend_stacked(state, torch.cat([q, k, v], 1), None, rope)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: tuple[RMSNorm, RMSNorm] | None, rope: Rope) -> Tensor:
        pages = self.cache.layers[state.layer]
        norm = (None, None, 0.0) if norms is None else (norms[0].weight, norms[1].weight, norms[0].eps)
        q = ops.rope_cache(qkv, rope.cos, rope.sin, pages, self.slots, *norm, backend=self.backend)
        return ops.paged_attention(q, pages, self.batch, state.scale, backend=self.backend)
