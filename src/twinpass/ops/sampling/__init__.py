"""From logits to tokens: penalties, then the cutoff of top-k, top-p and min-p, then a draw. Rows never interact."""

import torch
from torch import Tensor

from ..runtime.backend import contiguous_or_none, expect, use_triton
from . import reference


def penalize(logits: Tensor, seen: Tensor, slots: Tensor, penalties: Tensor, *, backend: str = "auto") -> Tensor:
    """Return `logits[R, V]` in at least fp32, less the fp32 `penalties[R, 3]`: repetition, presence and frequency.

    Row r's history is `seen[slots[r]]`, or none for a slot of -1; both are int32. An entry of `seen` is twice the
    times that the token was generated, plus one if it is in the prompt. Only repetition counts the prompt.
    """
    rows = _rows(logits)
    expect("seen", seen, (len(seen), logits.shape[1]), logits, torch.int32)
    expect("slots", slots, (rows,), logits, torch.int32)
    expect("penalties", penalties, (rows, 3), logits, torch.float32)
    if not use_triton(backend, logits):
        return reference.penalize(logits, seen, slots, penalties)
    from . import kernels

    return kernels.penalize(*(t.contiguous() for t in (logits, seen, slots, penalties)))


def cutoff(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, *, backend: str = "auto"
) -> Tensor:
    """A bound `[R]` below which lie exactly the logits that top-k, then top-p, then min-p remove. Ties stay.

    The settings are `[R]`: int32 `top_k` (0 for off), the others fp32. Greedy rows lose nothing.
    """
    rows = _rows(logits)
    for name, setting in (("temperature", temperature), ("top_p", top_p), ("min_p", min_p)):
        expect(name, setting, (rows,), logits, torch.float32)
    expect("top_k", top_k, (rows,), logits, torch.int32)
    if not use_triton(backend, logits):
        return reference.cutoff(logits, temperature, top_k, top_p, min_p)
    from . import kernels

    return kernels.cutoff(*(t.contiguous() for t in (logits, temperature, top_k, top_p, min_p)))


def sample(
    logits: Tensor, temperature: Tensor, keys: Tensor, lowest: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """Draw int32 tokens `[R]` from `softmax(logits / temperature)` over the logits of at least `lowest[R]`.

    Temperature 0 takes the first maximum. The draw is Gumbel-max, with noise hashed from the token id and the row's
    int32 `keys[R, 2]`, so rounding in the logits rarely changes it. A row with NaN or no finite maximum gives -1.
    """
    rows = _rows(logits)
    expect("temperature", temperature, (rows,), logits, torch.float32)
    expect("keys", keys, (rows, 2), logits, torch.int32)
    expect("lowest", lowest, (rows,), logits, None)
    if not use_triton(backend, logits):
        return reference.sample(logits, temperature, keys, lowest)
    from . import kernels

    return kernels.sample(logits.contiguous(), temperature.contiguous(), keys.contiguous(), contiguous_or_none(lowest))


def _rows(logits: Tensor) -> int:
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must be [rows, vocabulary], not {list(logits.shape)}")
    return logits.shape[0]
