"""The adapters that are on the device, and the choice of the slot that a new one takes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...layers.residual import Sublayer
from ...layers.stacked import StackedProjections
from ...lora.targets import GATE_AND_UP, LoRATarget, find_targets
from ...models import CausalLM
from ...ops import Factors
from ...ops.lora.arguments import MAX_PARTS, NO_ADAPTER, RANK_MULTIPLE
from ...ops.runtime.backend import ceil_div, next_pow2
from ...ops.runtime.packing import Ints
from ..config import EngineConfig
from ..execution.graphs import DecodeGraphs
from ..scheduling.request import Adapter
from ..scheduling.scheduler import Chunk
from .storage import DenseSlots, ExpertScales, ExpertSlots, SlotWrites


class PoolShape(NamedTuple):
    """What a pool has room for."""

    num_slots: int
    ranks: dict[str, int]  # by the name of the weight; one that is absent takes no adapter
    shares_scales: bool  # each adapter has one scale for the experts' gate and up in all layers, and one for down

    @classmethod
    def holding(cls, adapters: Sequence[Adapter], model: CausalLM, config: EngineConfig) -> "PoolShape":
        """Return the smallest shape for these adapters, or with `max_lora_rank`, the one that the engine reserved."""
        shares_scales = all(map(_has_uniform_expert_scales, adapters))
        if config.max_lora_rank is not None:
            # The experts' gate and up are served together, as the target "gate_up_proj".
            served = [target for target in find_targets(model).values() if target.part not in GATE_AND_UP]
            reserved_ranks = {target.name: max_rank_of(target, config.max_lora_rank) for target in served}
            return cls(config.max_loras, reserved_ranks, shares_scales)
        ranks: dict[str, int] = {}
        for adapter in adapters:
            for name, factors in adapter.factors.items():
                ranks[name] = max(ranks.get(name, 0), factors.a.shape[-2])
        return cls(min(next_pow2(len(adapters)), config.max_loras), ranks, shares_scales)

    def takes(self, adapter: Adapter) -> bool:
        """Return whether the adapter fits a slot."""
        if self.shares_scales and not _has_uniform_expert_scales(adapter):
            return False
        return all(factors.a.shape[-2] <= self.ranks.get(name, 0) for name, factors in adapter.factors.items())


class LoRAPool:
    """Slots of a fixed shape for adapters, and the graphs that have been captured with them.

    A new adapter is written over an old one, so the graphs stay valid. The device runs steps in order, so that may be
    done while an earlier step still reads the slot.
    """

    @torch.inference_mode(False)  # A later call may write to the slots outside that mode.
    def __init__(self, model: CausalLM, shape: PoolShape, max_loras: int) -> None:
        self.shape = shape
        self.slots: dict[Adapter, int] = {}  # the least recently used first
        self.graphs = DecodeGraphs() if model.device.type == "cuda" else None
        self._model = model
        self._may_grow = shape.num_slots < max_loras
        targets = find_targets(model)
        self._dense = _dense_slots(model, targets, shape)
        self._experts = _expert_slots(model, targets, shape)

    def try_load(self, needed: Sequence[Adapter]) -> bool:
        """Give these adapters slots. Return False, and change nothing, if that takes a pool of another shape."""
        missing = [adapter for adapter in needed if adapter not in self.slots]
        if missing:
            free_slots = self._free_slots(needed)
            if len(missing) > len(free_slots) or not all(map(self.shape.takes, missing)):
                return False
            for adapter, slot in zip(missing, free_slots, strict=False):
                self.write(slot, adapter)
        for adapter in needed:
            self.slots[adapter] = self.slots.pop(adapter)
        return True

    @torch.no_grad()
    def write(self, slot: int, adapter: Adapter) -> None:
        """Put an adapter in a slot, in place of any that is there."""
        self.slots = {earlier: its_slot for earlier, its_slot in self.slots.items() if its_slot != slot}
        factors_by_target = _factors_of_this_rank(self._model, adapter)
        writes = SlotWrites()
        for dense in self._dense:
            dense.write(slot, factors_by_target, writes)
        for experts in self._experts:
            experts.write(slot, factors_by_target, writes)
        writes.launch()
        self.slots[adapter] = slot

    def slots_of_rows(self, chunks: Sequence[Chunk], padding: int) -> Ints:
        """Return the slot of each row of a step. Padding rows take no adapter."""
        adapters = [chunk.sequence.request.lora for chunk in chunks]
        slots = [NO_ADAPTER if adapter is None else self.slots[adapter] for adapter in adapters]
        sizes = [chunk.size for chunk in chunks]
        return np.repeat([*slots, NO_ADAPTER], [*sizes, padding])

    @contextmanager
    def applied(self, row_slots: Tensor) -> Iterator[None]:
        """Inside, the model adapts row t with the adapter in `row_slots[t]`."""
        scale_tables = dict.fromkeys(experts.scales for experts in self._experts)
        row_scales = {table: table.of_rows(row_slots) for table in scale_tables}
        try:
            for dense in self._dense:
                dense.serve(row_slots)
            for experts in self._experts:
                experts.serve(row_scales[experts.scales])
            yield
        finally:
            for dense in self._dense:
                dense.serve(None)
            for experts in self._experts:
                experts.serve(None)

    def _free_slots(self, needed: Sequence[Adapter]) -> list[int]:
        """Return the slots that may be overwritten, best first. A pool that may still grow evicts no live adapter."""
        idle = [adapter for adapter in self.slots if adapter not in needed]
        outdated = [self.slots[adapter] for adapter in idle if adapter.superseded]
        empty = [slot for slot in range(self.shape.num_slots) if slot not in self.slots.values()]
        evictable = [] if self._may_grow else [self.slots[adapter] for adapter in idle if not adapter.superseded]
        return [*outdated, *empty, *evictable]


def max_rank_of(target: LoRATarget, max_lora_rank: int) -> int:
    """Return the rank that one adapter may have at a weight. The experts' gate and up may each bring the limit."""
    return 2 * max_lora_rank if target.part == "gate_up_proj" else max_lora_rank


def _dense_slots(model: CausalLM, targets: Mapping[str, LoRATarget], shape: PoolShape) -> list[DenseSlots]:
    """Allocate the slots of the dense projections. Those whose weights are stacked get stacked adapters."""
    unstacked = {target.module: target for target in targets.values() if not target.part}
    groups: list[tuple[list[LoRATarget], StackedProjections | None]] = []
    sublayers = [module for module in model.modules() if isinstance(module, Sublayer)]
    for sublayer in sublayers:
        for matrix in sublayer.stacked:
            linears = sublayer.input_projections()[matrix.span]
            if len(linears) <= MAX_PARTS and all(linear in unstacked for linear in linears):
                groups.append(([unstacked.pop(linear) for linear in linears], matrix))
    groups += [([target], None) for target in unstacked.values()]

    allocated = []
    for members, stacked in groups:
        rank = max(shape.ranks.get(target.name, 0) for target in members)
        if rank:
            allocated.append(DenseSlots(members, stacked, shape.num_slots, _round_up(rank, RANK_MULTIPLE)))
    return allocated


def _expert_slots(model: CausalLM, targets: Mapping[str, LoRATarget], shape: PoolShape) -> list[ExpertSlots]:
    """Allocate the slots of the experts' weights."""
    # In exact mode a slot is whole steps of a product's depth, so that its sums are grouped as they would be alone.
    depth_step = 16 if model.dtype.itemsize == 2 else 32
    scale_tables: dict[tuple[str, int], ExpertScales] = {}
    allocated = []
    for name, rank in shape.ranks.items():
        target = targets[name]
        if not target.part:
            continue
        slot_rank = _round_up(rank, depth_step) if model.exact else rank
        key = (target.part if shape.shares_scales else name, slot_rank)
        if key not in scale_tables:
            scale_tables[key] = ExpertScales(target, shape.num_slots, slot_rank)
        allocated.append(ExpertSlots(target, scale_tables[key], shape.num_slots, slot_rank))
    return allocated


def _has_uniform_expert_scales(adapter: Adapter) -> bool:
    scale_by_part: dict[str, float | Tensor] = {}
    for name, factors in adapter.factors.items():
        is_of_experts = factors.a.ndim == 3
        if is_of_experts and scale_by_part.setdefault(name.rpartition(".")[2], factors.scale) != factors.scale:
            return False
    return True


def _factors_of_this_rank(model: CausalLM, adapter: Adapter) -> dict[str, Factors]:
    """Return an adapter's factors, sliced as the model's weights are under tensor parallelism."""
    sliced = {}
    for name, factors in adapter.factors.items():
        weight_slice = model.weight_slices.get(name) or model.weight_slices.get(f"{name}.weight")
        sliced[name] = factors if weight_slice is None else weight_slice.of_adapter(factors)
    return sliced


def _round_up(rank: int, multiple: int) -> int:
    return ceil_div(rank, multiple) * multiple
