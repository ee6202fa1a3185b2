"""The PyTorch twin of WKV-7. It uses the chunked form of the package's docstring, so it is fast enough to train."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide
from .batch import StateBatch

MAX_CHUNK = 32
MAX_LOG_DECAY = 40.0  # summed over a chunk. The keys are scaled up by its exponential, which must not overflow.


class _ChunkTerms(NamedTuple):
    """All that the scan needs and that does not depend on the state. Shapes are those of one chunk of C tokens."""

    u_reader: Tensor  # [B, H, C, N], inverse(I - ab) @ A
    u_from_values: Tensor  # [B, H, C, N], inverse(I - ab) @ ak @ V
    y_reader: Tensor  # [B, H, C, N], R
    rb: Tensor  # [B, H, C, C]
    y_from_values: Tensor  # [B, H, C, N], rk @ V
    v: Tensor  # [B, H, C, N]
    writers: Tensor  # [B, H, 2 * C, N], B above K
    decay: Tensor  # [B, H, 1, N], over the whole chunk


def wkv7_packed(inputs: list[Tensor], states: Tensor | None, batch: StateBatch) -> tuple[Tensor, list[Tensor]]:
    """Run packed sequences from their slots of `states[slots, H, N, N]`, or from zeros. `states` is not changed.

    `inputs` are r, log_w, k, v, a and b, each `[T, H, N]`. Returns y `[T, H, N]`, and for each of `batch.groups` the
    final states `[sequences, H, N, N]`.
    """
    r = inputs[0]
    _, heads, dim = r.shape
    y_by_group = []
    final_by_group = []
    for group in batch.groups:
        initial = wide(r.new_zeros(len(group.rows), heads, dim, dim))
        if states is not None:
            initial = torch.where(group.fresh[:, None, None, None], initial, states[group.slots])
        with torch.autocast(r.device.type, enabled=False):
            y, final = wkv7([tensor[group.rows] for tensor in inputs], initial)
        y_by_group.append(y.flatten(0, 1))
        final_by_group.append(final)
    row_order = torch.cat([group.rows.flatten() for group in batch.groups]).argsort()
    return torch.cat(y_by_group)[row_order], final_by_group


def wkv7(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """Run sequences of one length from `state[B, H, N, N]`, in its dtype, and return y and the final state.

    `inputs` are r, log_w, k, v, a and b. Each of them, and y, is `[B, T, H, N]`.
    """
    r, log_w, *_ = inputs
    length = r.shape[1]
    chunk_size = _chunk_size(log_w)
    terms = _chunk_terms(*(_into_chunks(tensor.to(state.dtype), chunk_size) for tensor in inputs))
    y_by_chunk = []
    for terms_of_chunk in zip(*(term.unbind() for term in terms), strict=True):
        chunk = _ChunkTerms(*terms_of_chunk)
        u = chunk.u_from_values + chunk.u_reader @ state.mT
        y_by_chunk.append(chunk.y_from_values + chunk.y_reader @ state.mT + chunk.rb @ u)
        state = state * chunk.decay + torch.cat([u, chunk.v], -2).mT @ chunk.writers
    if not y_by_chunk:
        return r * 0, state  # y is empty, but autograd must still reach it
    y = torch.cat(y_by_chunk, 2).transpose(1, 2)[:, :length]
    return y.to(r.dtype), state


def _chunk_size(log_w: Tensor) -> int:
    """Return a chunk size at which `log_w[B, T, H, N]` stays within `MAX_LOG_DECAY` after a chunk's first token."""
    strongest = 1.0
    if log_w.numel():
        lowest, highest = log_w.detach().aminmax()
        strongest = max(strongest, float(max(abs(lowest), abs(highest))))
    longest_safe = 1 + int(MAX_LOG_DECAY / strongest)
    return max(min(MAX_CHUNK, log_w.shape[1], longest_safe), 1)


def _into_chunks(tensor: Tensor, chunk_size: int) -> Tensor:
    """Turn `[B, T, H, N]` into `[chunks, B, H, chunk_size, N]`. It pads with zeros, which leave the state as it is."""
    padded = F.pad(tensor, (0, 0, 0, 0, 0, -tensor.shape[1] % chunk_size))
    return padded.unflatten(1, (-1, chunk_size)).permute(1, 0, 3, 2, 4)


def _prepend_token(tensor: Tensor, value: float = 0.0) -> Tensor:
    """Put a row of `value` before the tokens of `[..., tokens, N]`."""
    return F.pad(tensor, (0, 0, 1, 0), value=value)


def _chunk_terms(r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> _ChunkTerms:
    """Compute the terms of all chunks at once, from inputs `[chunks, B, H, C, N]`. Each has `chunks` as its first axis.

    The decay of a chunk's first token acts on the old state alone, so it is kept out of the running sum and is never
    divided by. Chunks of one token can therefore take any decay.
    """
    chunk_size = r.shape[-2]
    first_decay = log_w[..., :1, :].exp()
    log_decay = _prepend_token(log_w[..., 1:, :]).cumsum(-2)
    decay = log_decay.exp()

    # exp(g_t - g_s) is factored into exp(g_t) on the readers and exp(-g_s) on the writers.
    writers = torch.cat([b, k], -2)
    decayed_r = r * decay
    inverse_decay = (-log_decay).exp().repeat(1, 1, 1, 2, 1)
    decayed_a = a * _prepend_token(decay[..., :-1, :])
    ab, ak = (decayed_a @ (writers * inverse_decay).mT).split(chunk_size, -1)
    rb, rk = (decayed_r @ (writers * inverse_decay).mT).split(chunk_size, -1)

    a_from_start = a * _prepend_token(first_decay * decay[..., :-1, :], value=1.0)
    system = -ab.tril(-1)  # I - ab, whose diagonal of ones is implied
    right_sides = torch.cat([a_from_start, ak.tril(-1) @ v], -1)
    solved = torch.linalg.solve_triangular(system, right_sides, upper=False, unitriangular=True)
    last_decay = decay[..., -1:, :]
    u_reader, u_from_values = solved.chunk(2, -1)
    return _ChunkTerms(
        u_reader=u_reader,
        u_from_values=u_from_values,
        y_reader=decayed_r * first_decay,
        rb=rb.tril(),
        y_from_values=rk.tril() @ v,
        v=v,
        writers=writers * (inverse_decay * last_decay),
        decay=first_decay * last_decay,
    )
