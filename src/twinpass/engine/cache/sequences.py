"""The `Sequences` that the engine gives the model, which reads and writes the cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...layers import Sequences
from ...layers.rotary import AnyRope
from ...layers.state import KVState, LayerCache, StateSpec, StepPlan
from ...layers.state.kv import Norms
from .groups import Cache, StateGroup


@dataclass
class CachedSequences(Sequences):
    """A step's tokens, which continue sequences whose past is in the cache."""

    cache: Cache
    positions: Tensor
    backend: str
    plans: Mapping[StateGroup, StepPlan]
    batches: Mapping[StateGroup, Any]  # what each group's spec made of its plan

    def run(self, state: StateSpec, *inputs: Any, **options: Any) -> Any:
        return state.run_cached(self.layer_cache(state), *inputs, **options)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: AnyRope, **options: Any) -> Tensor:
        """The kernel that stores keys and values reads them stacked, so they are not taken apart first."""
        if type(state).run_cached is not KVState.run_cached:  # a subclass's own op must not be skipped
            return super().attend_stacked(state, qkv, norms, rope, **options)
        return state.run_stacked(self.layer_cache(state), qkv, norms, rope, **options)

    def layer_cache(self, state: StateSpec) -> LayerCache:
        """Return the tensors of the layer that declared `state`, with its group's batch for this step."""
        group = self.group_of(state)
        return LayerCache(group.layer_tensors[state], self.batches[group], self.backend)

    def group_of(self, state: StateSpec) -> StateGroup:
        """Return the group that stores `state`."""
        group = self.cache.group_of.get(state)
        if group is None:
            raise ValueError(
                f"no layer had declared {state} when the engine started; return it from the layer's `state_specs()`"
            )
        return group
