"""LoRA adapters of experts, as `moe_experts` takes them and as it hands them to its kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import contiguous_or_none, wide


class Factors(NamedTuple):
    """One adapter of rank r, which adds `(((x * keep) @ a.T) * scale) @ b.T` to each expert's projection of x.

    a and b are rounded to x's dtype as they are applied.
    """

    a: Tensor  # [E, r, in]
    b: Tensor  # [E, out, r]
    scale: float | Tensor = 1.0  # or [T, r], with which tokens choose among adapters that are laid side by side
    keep: Tensor | None = None  # the dropout mask: bool [T, in], the same for all experts of a token


class ExpertLora(NamedTuple):
    """The adapters of the experts' projections, of which any may be absent.

    `gate_up` adapts both halves of the stacked weight through one `a`, as PEFT does.
    """

    gate: Factors | None = None
    up: Factors | None = None
    down: Factors | None = None
    gate_up: Factors | None = None

    def stacked(self) -> Factors | None:
        """Return `gate_up`, `gate` and `up` as one adapter of the stacked weight, or None if all are absent."""
        parts = [] if self.gate_up is None else [self.gate_up]
        # The b of one half gets rows of zeros for the other half.
        if self.gate is not None:
            half = self.gate.b.shape[-2]
            parts.append(self.gate._replace(b=F.pad(self.gate.b, (0, 0, 0, half))))
        if self.up is not None:
            half = self.up.b.shape[-2]
            parts.append(self.up._replace(b=F.pad(self.up.b, (0, 0, half, 0))))
        return side_by_side(parts)


def side_by_side(parts: Sequence[Factors]) -> Factors | None:
    """Return the sum of several adapters of one weight as one adapter of their summed rank, or None for no parts."""
    if len(parts) < 2:
        return parts[0] if parts else None
    scale = parts[0].scale
    keep = parts[0].keep
    if any(part.keep is not keep or isinstance(part.scale, Tensor) for part in parts):
        raise ValueError("adapters of one weight must share their `keep` and have a number as their scale")
    if any(part.scale != scale for part in parts):
        parts = [part._replace(b=wide(part.b) * part.scale) for part in parts]
        scale = 1.0
    a = torch.cat([part.a for part in parts], -2)
    b = torch.cat([part.b for part in parts], -1)
    return Factors(a, b, scale, keep)


class FlatLora(NamedTuple):
    """An adapter as five arguments of a launcher, each of one type. Its a and b are None if there is no adapter."""

    a: Tensor | None = None
    b: Tensor | None = None
    keep: Tensor | None = None
    token_scales: Tensor | None = None  # `Factors.scale`, if that is a tensor
    scale: float = 1.0  # `Factors.scale`, if that is a number


_NO_LORA = FlatLora()


def flatten_lora(factors: Factors | None) -> FlatLora:
    """Return an adapter, or the absence of one, as the launchers take it. Its tensors are contiguous."""
    if factors is None:
        return _NO_LORA
    a = factors.a.contiguous()
    b = factors.b.contiguous()
    keep = contiguous_or_none(factors.keep)
    if isinstance(factors.scale, Tensor):
        return FlatLora(a, b, keep, token_scales=factors.scale.contiguous())
    return FlatLora(a, b, keep, scale=float(factors.scale))
