"""The plain PyTorch twin of the LoRA kernels. It is also the CPU's back end."""

import torch
from torch import Tensor

from ..activation.reference import gated_activation
from .arguments import NO_ADAPTER, DenseLora


def add_lora(y: Tensor, x: Tensor, lora: DenseLora, gated: bool, activation: str = "silu") -> Tensor:
    """Return `y[T, N]` or its parts `[S, T, N]` plus the LoRA term of each row of `x[T, K]`, perhaps `gated`."""
    if lora.slots is None:
        term = _term(x, lora, slot=0)
    else:
        term = x.new_zeros(y.shape[-2:])
        for slot in set(lora.slots.tolist()) - {NO_ADAPTER}:
            rows = lora.slots == slot
            term[rows] = _term(x[rows], lora, slot)
    if y.ndim == 3:
        return torch.cat([y[:1] + term, y[1:]])
    if not gated:
        return y + term
    gate, up = (y + term).chunk(2, -1)
    return gated_activation(gate, up, activation)


def _term(x: Tensor, lora: DenseLora, slot: int) -> Tensor:
    """Return `[T, N]`, the term that the adapter in this slot gives the rows `x[T, K]`."""
    low_ranks = (x @ lora.a[slot].T).split(lora.rank, 1)
    parts = zip(low_ranks, lora.scales[slot], lora.b[slot].split(lora.widths), strict=True)
    terms = [(low_rank * scale) @ b.T for low_rank, scale, b in parts]
    return terms[0] if len(terms) == 1 else torch.cat(terms, 1)
