"""Adapters on the device. Their factors lie side by side along the rank, and each token scales the others' by zero."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.moe import Experts
from ...lora.targets import LoRATarget, find_targets
from ...models import CausalLM
from ...ops import ExpertLora, Factors
from ...ops.runtime.backend import wide_dtype
from ...ops.runtime.packing import Ints
from ..execution.graphs import Graphs
from ..scheduling.request import Adapter
from ..scheduling.scheduler import Chunk

_Columns = tuple[tuple[int, float], ...]  # each adapter's rank and scale at a site


class Bank:
    """A fixed set of adapters, and the graphs that have been captured with it."""

    def __init__(self, model: CausalLM, adapters: Sequence[Adapter]) -> None:
        self.slots = {adapter: slot for slot, adapter in enumerate(adapters, 1)}  # 0 is no adapter
        self.graphs = Graphs() if model.device.type == "cuda" else None
        self._sites: list[tuple[LoRATarget, Tensor, Tensor, _Columns]] = []
        self._scales: dict[_Columns, Tensor] = {}
        for name, site in find_targets(model).items():
            found = [adapter.factors.get(name) for adapter in adapters]
            if cut := model.weight_slices.get(name if site.part else f"{name}.weight"):
                found = [own and cut.of_adapter(own) for own in found]
            found = [own and _padded(own) for own in found] if model.exact else found
            if parts := [own for own in found if own is not None]:
                a = torch.cat([own.a.to(model.device) for own in parts], -2)
                b = torch.cat([own.b.to(model.device) for own in parts], -1)
                columns = tuple((0, 0.0) if own is None else (own.a.shape[-2], own.scale) for own in found)
                self._sites.append((site, a.contiguous(), b.contiguous(), columns))
                if columns not in self._scales:
                    self._scales[columns] = _table(columns).to(model.device, wide_dtype(a.dtype))

    def rows(self, chunks: Sequence[Chunk], padding: int) -> Ints:
        """The slot of each of a step's rows."""
        slots = [0 if chunk.sample.request.lora is None else self.slots[chunk.sample.request.lora] for chunk in chunks]
        return np.repeat([*slots, 0], [*(chunk.size for chunk in chunks), padding])

    @contextmanager
    def applied(self, slots: Tensor) -> Iterator[None]:
        scales = {columns: table.index_select(0, slots) for columns, table in self._scales.items()}
        try:
            for site, a, b, columns in self._sites:
                module, own = site.module, Factors(a, b, scales[columns])
                if not isinstance(module, Experts):
                    module.served_lora = own
                elif site.part == "down_proj":
                    module.served_lora = (module.served_lora or ExpertLora())._replace(down=own)
                else:
                    module.served_lora = (module.served_lora or ExpertLora())._replace(gate_up=own)
            yield
        finally:
            for site, *_ in self._sites:
                site.module.served_lora = None


def _padded(own: Factors) -> Factors:
    """To whole steps of a product's depth, so that its sums are grouped as they would be alone."""
    missing = -own.a.shape[-2] % (16 if own.a.itemsize == 2 else 32)
    return own._replace(a=F.pad(own.a, (0, 0, 0, missing)), b=F.pad(own.b, (0, missing)))


def _table(columns: _Columns) -> Tensor:
    """`[slots, rank]`."""
    rows = [torch.full((1, rank), scale, dtype=torch.float64, device="cpu") for rank, scale in ((0, 0.0), *columns)]
    return torch.block_diag(*rows)
