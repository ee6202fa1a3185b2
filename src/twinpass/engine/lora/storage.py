"""The device's tensors for the adapters of one product, in numbered slots that are overwritten in place."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ...layers.stacked import StackedProjections
from ...lora.targets import LoRATarget
from ...ops import DenseLora, ExpertLora, Factors
from ...ops.runtime.backend import wide_dtype
from ...ops.runtime.private import copy_each


class SlotWrites:
    """The copies that put one adapter in a slot, gathered so that factors on the device take a few launches in all."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []  # each a target and its source
        self._scales: dict[float, Tensor] = {}  # each distinct scale, on the device

    def copy_padded(self, a: Tensor, b: Tensor, factors: Factors | None, earlier_rank: int) -> int:
        """Copy factors into `a[..., r, in]` and `b[..., out, r]`, which are zero beyond `earlier_rank`.

        Return the rank of the factors, beyond which they are zero from then on.
        """
        rank = 0 if factors is None else factors.a.shape[-2]
        if factors is not None:
            self._copies += [(a[..., :rank, :], factors.a), (b[..., :rank], factors.b)]
        if rank < earlier_rank:
            a[..., rank:, :].zero_()
            b[..., rank:].zero_()
        return rank

    def set_scale(self, target: Tensor, scale: float) -> None:
        """Set the scale `target[1]`."""
        if scale not in self._scales:
            self._scales[scale] = torch.full_like(target, scale)
        self._copies.append((target, self._scales[scale]))

    def launch(self) -> None:
        """Make the copies."""
        # One kernel copies many tensors only if they have no gaps, and agree in their dtypes and devices.
        batches: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}
        for target, source in self._copies:
            kind = (target.is_contiguous() and source.is_contiguous(), target.dtype, source.dtype, source.device)
            batches.setdefault(kind, []).append((target, source))
        for batch in batches.values():
            copy_each([target for target, _ in batch], [source for _, source in batch])


class DenseSlots:
    """The adapters of one dense projection, or of several that are `stacked`. A row pays for its own adapter alone."""

    def __init__(
        self, targets: Sequence[LoRATarget], stacked: StackedProjections | None, num_slots: int, rank: int
    ) -> None:
        self._targets = targets
        self._stacked = stacked
        first = targets[0]
        widths = tuple(target.shape[0] for target in targets)
        self._lora = DenseLora(
            a=_zeros_for(first, num_slots, len(targets) * rank, first.shape[1]),
            b=_zeros_for(first, num_slots, sum(widths), rank),
            scales=_zeros_for(first, num_slots, len(targets), wide=True),
            widths=widths,
        )
        self._parts = [self._lora.part(index) for index in range(len(targets))]
        self._written_ranks = [[0] * len(targets) for _ in range(num_slots)]  # of each part, in each slot

    def write(self, slot: int, factors_by_target: Mapping[str, Factors], writes: SlotWrites) -> None:
        """Overwrite a slot with an adapter's factors. Where it has none, the slot adds nothing."""
        ranks = self._written_ranks[slot]
        for index, (target, part) in enumerate(zip(self._targets, self._parts, strict=True)):
            factors = factors_by_target.get(target.name)
            ranks[index] = writes.copy_padded(part.a[slot], part.b[slot], factors, ranks[index])
            writes.set_scale(part.scales[slot], 0.0 if factors is None else float(factors.scale))

    def serve(self, row_slots: Tensor | None) -> None:
        """Have the projections adapt row t with the slot `row_slots[t]`, or with None, no longer adapt anything."""
        for target, part in zip(self._targets, self._parts, strict=True):
            target.module.served_lora = None if row_slots is None else part._replace(slots=row_slots)
        if self._stacked is not None:
            self._stacked.served_lora = None if row_slots is None else self._lora._replace(slots=row_slots)


class ExpertScales:
    """The scales of expert adapters that lie side by side. Weights at which every adapter has one scale share it."""

    def __init__(self, target: LoRATarget, num_slots: int, rank: int) -> None:
        self._rank = rank
        # Row s has the scale of slot s in that slot's columns. The last row, which -1 selects, is all zeros.
        self._table = _zeros_for(target, num_slots + 1, num_slots * rank, wide=True)
        self._written_scales = [0.0] * num_slots

    def write(self, slot: int, scale: float) -> None:
        """Set the scale of a slot."""
        if scale != self._written_scales[slot]:
            self._table[slot, slot * self._rank : (slot + 1) * self._rank].fill_(scale)
            self._written_scales[slot] = scale

    def of_rows(self, row_slots: Tensor) -> Tensor:
        """Return `[T, slots * rank]`: for each row, its adapter's scale in that adapter's columns, and else zero."""
        return self._table[row_slots]


class ExpertSlots:
    """The adapters of one weight of the experts.

    They lie side by side along the rank, so one product serves them all, and every row pays for every slot.
    """

    def __init__(self, target: LoRATarget, scales: ExpertScales, num_slots: int, rank: int) -> None:
        self._target = target
        self.scales = scales
        self._rank = rank
        experts, out_features, in_features = target.shape
        self._a = _zeros_for(target, experts, num_slots * rank, in_features)
        self._b = _zeros_for(target, experts, out_features, num_slots * rank)
        self._written_ranks = [0] * num_slots

    def write(self, slot: int, factors_by_target: Mapping[str, Factors], writes: SlotWrites) -> None:
        """Overwrite a slot with an adapter's factors. Where it has none, the slot adds nothing."""
        factors = factors_by_target.get(self._target.name)
        columns = slice(slot * self._rank, (slot + 1) * self._rank)
        ranks = self._written_ranks
        ranks[slot] = writes.copy_padded(self._a[:, columns], self._b[:, :, columns], factors, ranks[slot])
        if factors is not None:
            self.scales.write(slot, float(factors.scale))

    def serve(self, row_scales: Tensor | None) -> None:
        """Have the experts apply these adapters with the scales from `ExpertScales.of_rows`, or with None, none."""
        module = self._target.module
        if row_scales is None:
            module.served_lora = None
            return
        factors = Factors(self._a, self._b, row_scales)
        both = module.served_lora if isinstance(module.served_lora, ExpertLora) else ExpertLora()
        is_down = self._target.part == "down_proj"
        module.served_lora = both._replace(down=factors) if is_down else both._replace(gate_up=factors)


def _zeros_for(target: LoRATarget, *shape: int, wide: bool = False) -> Tensor:
    """Return zeros on the device of a target's weight and in its dtype, which if `wide` is at least fp32."""
    return torch.zeros(shape, dtype=wide_dtype(target.dtype) if wide else target.dtype, device=target.device)
