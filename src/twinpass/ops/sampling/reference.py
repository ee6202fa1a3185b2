import torch
from torch import Tensor

from ..runtime.backend import wide

MIX = (0x7FEB352D, 0x846CA68B)  # the multipliers of the lowbias32 integer hash


def penalize(logits: Tensor, seen: Tensor, slots: Tensor, penalties: Tensor) -> Tensor:
    x = wide(logits)
    history = seen[slots.clamp(min=0)] * (slots >= 0)[:, None]
    repetition, presence, frequency = penalties.T[:, :, None]
    x = torch.where(history > 0, torch.where(x > 0, x / repetition, x * repetition), x)
    return x - presence * (history > 1) - frequency * (history // 2)


def cutoff(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    x = wide(logits).sort(descending=True).values
    vocab, t = x.shape[1], torch.where(temperature > 0, temperature, 1)
    by_k = x.gather(1, torch.where((top_k > 0) & (top_k < vocab), top_k, vocab).long()[:, None] - 1)
    mass = (((x - x[:, :1]) / t[:, None]).exp() * (x >= by_k)).cumsum(1)
    short = (mass < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    by_p = x.gather(1, torch.where(top_p[:, None] < 1, short, vocab - 1))
    lowest = torch.maximum(by_k, by_p)[:, 0].maximum(x[:, 0] + t * min_p.log())
    return torch.where(temperature > 0, lowest, -torch.inf)


def sample(logits: Tensor, temperature: Tensor, keys: Tensor, lowest: Tensor | None) -> Tensor:
    x = wide(logits)
    top = x.amax(1, keepdim=True)
    score = x if lowest is None else x.masked_fill(x < lowest[:, None], -torch.inf)
    warm = temperature > 0
    noisy = (score - top)[warm] / temperature[warm, None] + _gumbel(keys[warm], x.shape[1], x.dtype)
    score = score.index_put((warm,), noisy)
    return torch.where(top[:, 0].isfinite(), score.argmax(1), -1).int()


def _gumbel(keys: Tensor, vocab: int, dtype: torch.dtype) -> Tensor:
    first = _mix(keys[:, :1])
    second = _mix(_mix(keys[:, 1:] ^ first) + 1)  # mixed twice, or with a zero key it would cancel token 0's hash
    bits = _mix(_mix(torch.arange(vocab, dtype=torch.int32, device=keys.device) + first) ^ second)
    # Winners come from the smallest draws, so that is the end where the float keeps all the bits.
    draw = (((bits & 0x7FFFFFFF).to(dtype) + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -(-(-draw).log1p()).log()


def _mix(x: Tensor) -> Tensor:
    """Unsigned 32-bit arithmetic on int32: products wrap, and masks undo the sign extension of shifts."""
    x = (x ^ (x >> 16) & 0xFFFF) * MIX[0]
    x = (x ^ (x >> 15) & 0x1FFFF) * (MIX[1] - 2**32)
    return x ^ (x >> 16) & 0xFFFF
