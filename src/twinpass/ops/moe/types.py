"""Low-rank adapters, as `moe_experts` takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide


class Factors(NamedTuple):
    """Adds `(((x * keep) @ a.T) * scale) @ b.T` to a projection of x. a and b are rounded to x's dtype."""

    a: Tensor  # [E, r, in]
    b: Tensor  # [E, out, r]
    scale: float | Tensor = 1.0  # or [T, r], with which tokens choose among adapters that are laid side by side
    keep: Tensor | None = None  # dropout: bool [T, in], the same for all experts of a token


class ExpertLora(NamedTuple):
    """Any subset. `gate_up` adapts both halves of the stacked weight through one `a`, as PEFT does."""

    gate: Factors | None = None
    up: Factors | None = None
    down: Factors | None = None
    gate_up: Factors | None = None

    def stacked(self) -> Factors | None:
        """Those of gate, up and gate_up as one adapter of the stacked weight."""
        parts = [] if self.gate_up is None else [self.gate_up]
        for own, before in ((self.gate, 0), (self.up, 1)):
            if own is not None:
                half = own.b.shape[-2]
                parts.append(own._replace(b=F.pad(own.b, (0, 0, before * half, (1 - before) * half))))
        return side_by_side(parts)


def side_by_side(parts: Sequence[Factors]) -> Factors | None:
    """The sum of adapters of one weight, as one of their summed rank."""
    if len(parts) < 2:
        return parts[0] if parts else None
    _, _, scale, keep = parts[0]
    if any(own.keep is not keep or isinstance(own.scale, Tensor) for own in parts):
        raise ValueError("adapters of one weight must share their `keep` and have a number as their scale")
    if any(own.scale != scale for own in parts):
        parts, scale = [own._replace(b=wide(own.b) * own.scale) for own in parts], 1.0
    return Factors(torch.cat([own.a for own in parts], -2), torch.cat([own.b for own in parts], -1), scale, keep)
