"""The kinds of state that layers keep between tokens. `spec.py` explains how to add one."""

from .chunked_kv import ChunkState
from .gated_delta import GatedDeltaState
from .kv import KVState
from .recurrent import ShiftState, WkvState
from .shared_rows import SharedRows
from .spec import (
    CacheSettings,
    LayerCache,
    PackedLayout,
    Retention,
    StateSpec,
    StateTensor,
    StepLayout,
    StepPlan,
    declared_states,
)

__all__ = [
    "CacheSettings",
    "ChunkState",
    "GatedDeltaState",
    "KVState",
    "LayerCache",
    "PackedLayout",
    "Retention",
    "SharedRows",
    "ShiftState",
    "StateSpec",
    "StateTensor",
    "StepLayout",
    "StepPlan",
    "WkvState",
    "declared_states",
]
