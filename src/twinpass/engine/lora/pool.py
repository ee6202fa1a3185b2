"""Several adapters on the device at once.

Their factors lie side by side along the rank, so one product serves them all. Each token has a row of scales, which is
its adapter's scale in that adapter's columns and zero in the others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.moe import Experts
from ...lora.targets import GATE_AND_UP, LoRATarget, find_targets
from ...models import CausalLM
from ...ops import ExpertLora, Factors
from ...ops.runtime.backend import wide_dtype
from ...ops.runtime.packing import Ints
from ..config import EngineConfig
from ..execution.graphs import DecodeGraphs
from ..scheduling.request import Adapter
from ..scheduling.scheduler import Chunk

BASE_MODEL_SLOT = 0

_RanksAndScales = tuple[tuple[int, float], ...]  # of each adapter at one weight, with rank 0 where it has none


class _PooledFactors(NamedTuple):
    """The factors of all the pool's adapters for one weight."""

    target: LoRATarget
    a: Tensor  # [..., summed ranks, in]
    b: Tensor  # [..., out, summed ranks]
    ranks_and_scales: _RanksAndScales


class LoRAPool:
    """A fixed set of adapters, each in a numbered slot, and the graphs that have been captured with them.

    Without a `max_lora_rank` in the config, it holds just the adapters' columns. With one, every weight is padded with
    zeros to the same columns whatever the adapters are, so every pool takes the memory and the kernels of the one with
    which the engine warmed up.
    """

    def __init__(self, model: CausalLM, adapters: Sequence[Adapter], config: EngineConfig) -> None:
        self.slots = {adapter: slot for slot, adapter in enumerate(adapters, BASE_MODEL_SLOT + 1)}
        self.graphs = DecodeGraphs() if model.device.type == "cuda" else None
        self._pooled: list[_PooledFactors] = []
        self._scale_tables: dict[_RanksAndScales, Tensor] = {}  # weights with equal ranks and scales share one
        for name, target in find_targets(model).items():
            factors_of_each = [_served_factors(model, adapter, name, target) for adapter in adapters]
            # The experts' gate and up are served together, as the target "gate_up_proj".
            if config.max_lora_rank is not None and target.part not in GATE_AND_UP:
                used_rank = sum(rank for rank, _ in map(_rank_and_scale, factors_of_each))
                reserved_rank = config.max_loras * _round_rank(max_rank_of(name, config.max_lora_rank), model.dtype)
                factors_of_each.append(_zero_factors(target, reserved_rank - used_rank))  # in a slot that no row has
            present = [factors for factors in factors_of_each if factors is not None]
            if not present:
                continue
            a = torch.cat([factors.a.to(model.device) for factors in present], -2)
            b = torch.cat([factors.b.to(model.device) for factors in present], -1)
            ranks_and_scales = tuple(map(_rank_and_scale, factors_of_each))
            self._pooled.append(_PooledFactors(target, a.contiguous(), b.contiguous(), ranks_and_scales))
            if ranks_and_scales not in self._scale_tables:
                table = _scale_table(ranks_and_scales)
                self._scale_tables[ranks_and_scales] = table.to(model.device, wide_dtype(a.dtype))

    def slots_of_rows(self, chunks: Sequence[Chunk], padding: int) -> Ints:
        """Return the slot of each row of a step. Padding rows take the base model's."""
        adapters = [chunk.sequence.request.lora for chunk in chunks]
        slots = [BASE_MODEL_SLOT if adapter is None else self.slots[adapter] for adapter in adapters]
        sizes = [chunk.size for chunk in chunks]
        return np.repeat([*slots, BASE_MODEL_SLOT], [*sizes, padding])

    @contextmanager
    def applied(self, slots: Tensor) -> Iterator[None]:
        """Inside, the model adapts row t with the adapter in `slots[t]`."""
        scales = {key: table.index_select(0, slots) for key, table in self._scale_tables.items()}
        try:
            for target, a, b, ranks_and_scales in self._pooled:
                _serve(target, Factors(a, b, scales[ranks_and_scales]))
            yield
        finally:
            for pooled in self._pooled:
                pooled.target.module.served_lora = None


def max_rank_of(weight_name: str, max_lora_rank: int) -> int:
    """Return the rank that one adapter may have at a weight. The experts' gate and up may each bring the limit."""
    return 2 * max_lora_rank if weight_name.endswith("gate_up_proj") else max_lora_rank


def _zero_factors(target: LoRATarget, rank: int) -> Factors:
    *experts, out_features, in_features = target.weight.shape
    a = target.weight.new_zeros(*experts, rank, in_features)
    b = target.weight.new_zeros(*experts, out_features, rank)
    return Factors(a, b, 0.0)


def _round_rank(rank: int, dtype: torch.dtype) -> int:
    """Round a rank up to whole steps of a product's depth."""
    depth_step = 16 if dtype.itemsize == 2 else 32
    return -(-rank // depth_step) * depth_step


def _serve(target: LoRATarget, factors: Factors) -> None:
    """Have the target's module apply these factors. A module of experts has two weights, and so two targets."""
    module = target.module
    if not isinstance(module, Experts):
        module.served_lora = factors
        return
    both = module.served_lora or ExpertLora()
    module.served_lora = both._replace(down=factors) if target.part == "down_proj" else both._replace(gate_up=factors)


def _served_factors(model: CausalLM, adapter: Adapter, name: str, target: LoRATarget) -> Factors | None:
    """Return an adapter's factors for one weight, sliced for this rank and padded for exact mode."""
    factors = adapter.factors.get(name)
    if factors is None:
        return None
    weight_slice = model.weight_slices.get(name if target.part else f"{name}.weight")
    if weight_slice is not None:
        factors = weight_slice.of_adapter(factors)
    return _pad_rank(factors) if model.exact else factors


def _pad_rank(factors: Factors) -> Factors:
    """Pad the rank to whole steps of a product's depth, so that its sums are grouped as they would be alone."""
    rank = factors.a.shape[-2]
    missing = _round_rank(rank, factors.a.dtype) - rank
    return factors._replace(a=F.pad(factors.a, (0, 0, 0, missing)), b=F.pad(factors.b, (0, missing)))


def _rank_and_scale(factors: Factors | None) -> tuple[int, float]:
    return (0, 0.0) if factors is None else (factors.a.shape[-2], float(factors.scale))


def _scale_table(ranks_and_scales: _RanksAndScales) -> Tensor:
    """Return `[slots, summed ranks]`: each slot's scale in its adapter's columns, and zero elsewhere."""
    with_base_model = ((0, 0.0), *ranks_and_scales)
    blocks = [torch.full((1, rank), scale, dtype=torch.float64, device="cpu") for rank, scale in with_base_model]
    return torch.block_diag(*blocks)
