"""The twins of the gated delta rule and its gates. The package's docstring has the equations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide, wide_dtype
from .arguments import L2_NORM_EPS, DeltaInputs, DeltaSlots
from .batch import DeltaBatch
from .sizes import CHUNK


def gates(a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return g and beta `[T, H]` in at least fp32."""
    dtype = wide_dtype(a.dtype)
    # torch's default threshold of 20 would cost float64 its precision.
    g = -log_rate.to(dtype).exp() * F.softplus(a.to(dtype) + bias.to(dtype), threshold=40)
    return g, b.to(dtype).sigmoid()


def whole_sequences(
    inputs: DeltaInputs, initial: Tensor | None, batch: DeltaBatch, scale: float, qk_l2norm: bool
) -> tuple[Tensor, Tensor]:
    """Return the outputs `[T, H, DV]`, and the final states. Those and `initial` are `[sequences, H, DV, DK]`."""
    _, heads, value_dim = inputs.v.shape
    if initial is None:
        initial = inputs.g.new_zeros(len(batch.counts), heads, value_dim, inputs.k.shape[2])
    outputs, finals = [], []
    for group in batch.groups:
        output, final = scan([tensor[group.rows] for tensor in inputs], initial[group.slots], scale, qk_l2norm)
        outputs.append(output.flatten(0, 1))
        finals.append(final)
    row_order = torch.cat([group.rows.flatten() for group in batch.groups]).argsort()
    slot_order = torch.cat([group.slots for group in batch.groups]).argsort()
    return torch.cat(outputs)[row_order], torch.cat(finals)[slot_order]


def continue_slots(inputs: DeltaInputs, slots: DeltaSlots, batch: DeltaBatch, scale: float, qk_l2norm: bool) -> Tensor:
    """Return the outputs `[T, H, DV]`, and update the slots."""
    output = inputs.v.new_empty(inputs.v.shape)
    stores = slots.keys, slots.values, slots.gates[:, :, 0], slots.gates[:, :, 1]  # each [slots, heads, CHUNK, ...]
    for rows, slot_ids, earlier, pending in batch.groups:
        joined = [F.pad(inputs.q[rows], (0, 0, 0, 0, pending, 0))]
        for store, new in zip(stores, inputs[1:], strict=True):
            joined.append(torch.cat([store[slot_ids, :, :pending].transpose(1, 2), new[rows]], 1))
        still_pending = joined[0].shape[1] % CHUNK
        boundary = joined[0].shape[1] - still_pending

        state = torch.where(earlier[:, None, None, None] < CHUNK, 0, slots.states[slot_ids])
        before_boundary, state = scan([tensor[:, :boundary] for tensor in joined], state, scale, qk_l2norm)
        after_boundary, _ = scan([tensor[:, boundary:] for tensor in joined], state, scale, qk_l2norm)
        output[rows] = torch.cat([before_boundary, after_boundary], 1)[:, pending:]
        if boundary:
            slots.states[slot_ids] = state
            slots.rounded_states[slot_ids] = state.to(output.dtype)
        for store, tensor in zip(stores, joined[1:], strict=True):
            store[slot_ids, :, :still_pending] = tensor[:, boundary:].transpose(1, 2)
        slots.gates[slot_ids, :, 2] = 0  # The twin keeps no writes.
    return output


def scan(inputs: list[Tensor], state: Tensor, scale: float, qk_l2norm: bool) -> tuple[Tensor, Tensor]:
    """Take `state[B, H, DV, DK]` through q, k, v, g and beta of `[B, T, ...]`, and return the outputs and the state."""
    values = inputs[2]
    _, tokens, heads, _ = values.shape
    if not tokens:
        return values, state
    with torch.autocast("cuda" if values.is_cuda else "cpu", enabled=False):
        q, k, v, g, beta = (_in_chunks(wide(tensor)) for tensor in inputs)  # [chunks, B, heads, C, ...]
        if qk_l2norm:
            q, k = (x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q * scale, k))
        beta = beta[..., None]

        # Each sum of g is taken afresh. A difference of running sums would cancel after a large g.
        is_after = torch.ones(g.shape[-1], g.shape[-1], dtype=torch.bool, device=g.device).tril(-1)
        decay = torch.where(is_after, g[..., None], 0).cumsum(-2).exp().tril()
        from_start = g.cumsum(-1).exp()[..., None]
        to_end = decay[..., -1, :, None]
        erasures = (beta * decay * (k @ k.mT)).tril(-1)
        identity = torch.eye(g.shape[-1], dtype=g.dtype, device=g.device)
        inverse = torch.linalg.solve_triangular(erasures, identity, upper=False, unitriangular=True)
        scores = decay * (q @ k.mT)

        outputs = []
        chunks = zip(q * from_start, k * from_start, k * to_end, v, inverse * beta.mT, scores, from_start, strict=True)
        for queries, readers, writers, chunk_values, solver, chunk_scores, chunk_decay in chunks:
            written = solver @ (chunk_values - readers @ state.mT)
            outputs.append(queries @ state.mT + chunk_scores @ written)
            state = state * chunk_decay[..., -1:, :] + written.mT @ writers
    return torch.cat(outputs, 2)[:, :, :tokens].transpose(1, 2).to(values.dtype), state


def _in_chunks(x: Tensor) -> Tensor:
    """Return `x[B, T, heads, ...]` as `[chunks, B, heads, C, ...]`, padded with tokens of zeros, which do nothing."""
    length = min(x.shape[1], CHUNK)
    padding = x.new_zeros(len(x), -x.shape[1] % length, *x.shape[2:])
    return torch.cat([x, padding], 1).unflatten(1, (-1, length)).transpose(0, 1).transpose(2, 3)
