"""The state that a model's layers declare, gathered for the engine."""

from dataclasses import dataclass
from typing import TypeVar

from ..layers.sequences import ChunkState, KVState, ShiftState, WkvState
from ..models import CausalLM
from ..ops.attention.batch import AttentionShape
from ..ops.moba.batch import Chunking
from .config import EngineConfig

_State = TypeVar("_State")


@dataclass(frozen=True)
class Needs:
    """All layers of a kind have one shape, and a model has dense attention or MoBA, not both."""

    paged: list[KVState | ChunkState]
    recurrent: list[WkvState]
    shifts: list[ShiftState]
    geometry: AttentionShape  # of a page, which is empty if nothing is paged
    chunking: Chunking | None
    exact: bool

    @classmethod
    def of(cls, model: CausalLM, limits: EngineConfig) -> "Needs":
        def declared(kind: type[_State]) -> list[_State]:
            return [value for module in model.modules() for value in vars(module).values() if isinstance(value, kind)]

        dense, sparse, heads, chunking = declared(KVState), declared(ChunkState), (0, 0, 0), None
        if dense:
            heads = dense[0].q_heads, dense[0].kv_heads, dense[0].dim
        elif sparse:
            heads = sparse[0].heads, sparse[0].heads, sparse[0].dim
            chunking = Chunking.of(sparse[0].chunk_size, sparse[0].past_chunks, limits.max_model_len, limits.block_size)
        geometry = AttentionShape(*heads, limits.page_tokens, model.dtype)
        return cls([*dense, *sparse], declared(WkvState), declared(ShiftState), geometry, chunking, model.exact)

    @property
    def dense(self) -> bool:
        return bool(self.paged) and self.chunking is None
