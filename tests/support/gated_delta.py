"""Inputs and empty slots for the gated delta rule, and its recurrence as it is defined, token by token."""

import torch
import torch.nn.functional as F

from twinpass.ops.gated_delta import DeltaSlots
from twinpass.ops.gated_delta.layout import DeltaHeads
from twinpass.ops.gated_delta.sizes import CHUNK
from twinpass.ops.runtime.backend import wide_dtype


def heads_for(device):
    """Return two key heads of Qwen3.5 on a GPU, and a small one for the interpreter."""
    return DeltaHeads(2, 4, 128, 128) if device == "cuda" else DeltaHeads(1, 2, 16, 16)


def delta_inputs(tokens, heads, *, decay=0.05, device="cpu", dtype=torch.float64):
    """Return q, k, v, g and beta of one row `[1, tokens, ...]`. `decay` is the typical size of -g."""
    q, k = torch.randn(2, 1, tokens, heads.key_heads, heads.key_dim)
    v = torch.randn(1, tokens, heads.value_heads, heads.value_dim)
    g = -decay * F.softplus(torch.randn(1, tokens, heads.value_heads))
    beta = torch.randn(1, tokens, heads.value_heads).sigmoid()
    return [x.to(device, dtype) for x in (q, k, v, g, beta)]


def random_states(sequences, heads, like):
    """Return states `[sequences, H, DK, DV]` with the dtype and device of the tensor `like`."""
    return torch.randn(sequences, heads.value_heads, heads.key_dim, heads.value_dim).to(like)


def poisoned_slots(count, heads, device, dtype):
    """Return slots that hold NaN, since a new sequence must not read what it finds there."""

    def poisoned(*shape, dtype):
        return torch.full((count, *shape), torch.nan, device=device, dtype=dtype)

    state_shape = heads.value_heads, heads.value_dim, heads.key_dim
    return DeltaSlots(
        states=poisoned(*state_shape, dtype=wide_dtype(dtype)),
        rounded_states=poisoned(*state_shape, dtype=dtype),
        keys=poisoned(heads.key_heads, CHUNK, heads.key_dim, dtype=dtype),
        values=poisoned(heads.value_heads, CHUNK, heads.value_dim, dtype=dtype),
        gates=poisoned(heads.value_heads, 3, CHUNK, dtype=wide_dtype(dtype)),
        writes=poisoned(heads.value_heads, CHUNK, heads.value_dim, dtype=dtype),
    )


def recurrence(q, k, v, g, beta, state):
    """Return the outputs and the final state of `gated_delta_rule` with `qk_l2norm`."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q * q.shape[-1] ** -0.5, k))
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], beta[:, t, :, None] * error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1), state
