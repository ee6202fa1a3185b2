"""The twins of the sampling ops. They hash the same noise as the kernels, so they sample the same tokens."""

import torch
from torch import Tensor

from ..runtime.backend import wide

HASH_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # those of the lowbias32 integer hash


def penalize(logits: Tensor, seen: Tensor, slots: Tensor, penalties: Tensor) -> Tensor:
    """Return `logits[R, V]` in at least fp32, with the penalties applied. `ops.penalize` describes the arguments."""
    logits = wide(logits)
    has_history = slots >= 0
    history = seen[slots.clamp(min=0)] * has_history[:, None]
    times_generated = history // 2
    repetition, presence, frequency = penalties.T[:, :, None]
    discouraged = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(history > 0, discouraged, logits)
    return logits - presence * (times_generated > 0) - frequency * times_generated


def cutoff(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Return the threshold `[R]` below which top-k, top-p and min-p remove `logits[R, V]`. The settings are `[R]`."""
    vocab_size = logits.shape[1]
    sorted_logits = wide(logits).sort(descending=True).values
    max_logit = sorted_logits[:, 0]
    is_random = temperature > 0
    temperature = torch.where(is_random, temperature, 1)

    kept_by_top_k = torch.where((top_k > 0) & (top_k < vocab_size), top_k, vocab_size)
    top_k_threshold = sorted_logits.gather(1, kept_by_top_k.long()[:, None] - 1)

    # Top-p keeps tokens up to the first at which their mass reaches its share of all the mass that top-k has left.
    mass = ((sorted_logits - max_logit[:, None]) / temperature[:, None]).exp()
    cumulative_mass = (mass * (sorted_logits >= top_k_threshold)).cumsum(1)
    total_mass = cumulative_mass[:, -1:]
    first_to_reach = (cumulative_mass < top_p[:, None] * total_mass).sum(1, keepdim=True)
    last_kept = torch.where(top_p[:, None] < 1, first_to_reach, vocab_size - 1)
    top_p_threshold = sorted_logits.gather(1, last_kept)

    min_p_threshold = max_logit + temperature * min_p.log()
    threshold = torch.maximum(top_k_threshold, top_p_threshold)[:, 0].maximum(min_p_threshold)
    return torch.where(is_random, threshold, -torch.inf)


def sample(logits: Tensor, temperature: Tensor, keys: Tensor, lowest: Tensor | None) -> Tensor:
    """Sample int32 tokens `[R]` from `logits[R, V]` by the Gumbel-max trick. `ops.sample` describes the arguments."""
    logits = wide(logits)
    max_logit = logits.amax(1, keepdim=True)
    scores = logits
    if lowest is not None:
        scores = logits.masked_fill(logits < lowest[:, None], -torch.inf)
    is_random = temperature > 0
    scaled_scores = (scores - max_logit)[is_random] / temperature[is_random, None]
    noise = _gumbel_noise(keys[is_random], vocab_size=logits.shape[1], dtype=logits.dtype)
    scores = scores.index_put((is_random,), scaled_scores + noise)
    return torch.where(max_logit[:, 0].isfinite(), scores.argmax(1), -1).int()


def _gumbel_noise(keys: Tensor, vocab_size: int, dtype: torch.dtype) -> Tensor:
    """Return standard Gumbel noise `[R, V]`, which is a hash of each row's `keys[R, 2]` and each token's id."""
    first_seed = _hash32(keys[:, :1])
    # The second key is hashed twice. Otherwise, if it were zero, it would cancel the hash of token 0.
    second_seed = _hash32(_hash32(keys[:, 1:] ^ first_seed) + 1)
    token_ids = torch.arange(vocab_size, dtype=torch.int32, device=keys.device)
    random_bits = _hash32(_hash32(token_ids + first_seed) ^ second_seed) & 0x7FFFFFFF
    uniform = ((random_bits.to(dtype) + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    # With `1 - uniform` under the log, the largest noise comes from values near 0, where a float keeps all the bits.
    exponential = -(-uniform).log1p()
    return -exponential.log()


def _hash32(x: Tensor) -> Tensor:
    """Return the lowbias32 hash of int32 values, as if they were unsigned.

    Products wrap around, and the masks undo the sign extension of the shifts.
    """
    x = (x ^ ((x >> 16) & 0xFFFF)) * HASH_MULTIPLIERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * (HASH_MULTIPLIERS[1] - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)
