"""From logits to sampled tokens, in three ops: `penalize`, then `cutoff`, then `sample`.

Each row of `logits[R, V]` has its own settings and random keys, and no row affects another.
"""

import torch
from torch import Tensor

from ..runtime.backend import contiguous_or_none, expect, use_triton
from . import reference


def penalize(logits: Tensor, seen: Tensor, slots: Tensor, penalties: Tensor, *, backend: str = "auto") -> Tensor:
    """Return `logits[R, V]` in at least fp32, with each row's repetition, presence and frequency penalty applied.

    seen: int32 `[histories, V]`. An entry is twice the number of times that the token was generated, plus one if it
        is in the prompt. Only the repetition penalty counts the prompt.
    slots: int32 `[R]`. Row r has the history `seen[slots[r]]`, or none if its slot is -1.
    penalties: fp32 `[R, 3]`, with the repetition, presence and frequency penalty in that order.
    """
    rows, vocab_size = _checked_shape(logits)
    expect("seen", seen, (len(seen), vocab_size), logits, torch.int32)
    expect("slots", slots, (rows,), logits, torch.int32)
    expect("penalties", penalties, (rows, 3), logits, torch.float32)
    if not use_triton(backend, logits):
        return reference.penalize(logits, seen, slots, penalties)
    from . import kernels

    return kernels.penalize(logits.contiguous(), seen.contiguous(), slots.contiguous(), penalties.contiguous())


def cutoff(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, *, backend: str = "auto"
) -> Tensor:
    """Return a threshold `[R]`, below which lie exactly those `logits[R, V]` that top-k, top-p and min-p remove.

    The filters apply in that order, and logits that tie with a kept one are kept. The settings are `[R]`: `top_k` is
    int32, with 0 for off, and the others are fp32. A row of temperature 0 is greedy, and loses nothing.
    """
    rows, _ = _checked_shape(logits)
    expect("temperature", temperature, (rows,), logits, torch.float32)
    expect("top_p", top_p, (rows,), logits, torch.float32)
    expect("min_p", min_p, (rows,), logits, torch.float32)
    expect("top_k", top_k, (rows,), logits, torch.int32)
    if not use_triton(backend, logits):
        return reference.cutoff(logits, temperature, top_k, top_p, min_p)
    from . import kernels

    return kernels.cutoff(
        logits.contiguous(), temperature.contiguous(), top_k.contiguous(), top_p.contiguous(), min_p.contiguous()
    )


def sample(
    logits: Tensor, temperature: Tensor, keys: Tensor, lowest: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """Sample int32 tokens `[R]` from `softmax(logits[R, V] / temperature[R])`, among logits of at least `lowest[R]`.

    `lowest` is the threshold that `cutoff` returns. A row of temperature 0 takes its first maximum. A row with a NaN,
    or without a finite maximum, gives -1.

    Sampling is by the Gumbel-max trick, with noise that is hashed from the token id and the row's int32 `keys[R, 2]`.
    So there is no generator state, and rounding in the logits rarely changes the sampled token.
    """
    rows, _ = _checked_shape(logits)
    expect("temperature", temperature, (rows,), logits, torch.float32)
    expect("keys", keys, (rows, 2), logits, torch.int32)
    expect("lowest", lowest, (rows,), logits, None)
    if not use_triton(backend, logits):
        return reference.sample(logits, temperature, keys, lowest)
    from . import kernels

    return kernels.sample(logits.contiguous(), temperature.contiguous(), keys.contiguous(), contiguous_or_none(lowest))


def _checked_shape(logits: Tensor) -> torch.Size:
    """Return the shape `[R, V]` of the logits, or raise if they have another."""
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must be [rows, vocabulary], not {list(logits.shape)}")
    return logits.shape
