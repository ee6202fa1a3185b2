"""The gated delta rule, the recurrence of Gated DeltaNet.

**The recurrence.** Each value head has a state `S[DK, DV]`. Token t brings a query q and a key k of size DK, a value v
of size DV, and two numbers: the logarithm g of a decay, and a learning rate beta.

    e_t = v_t - exp(g_t) * k_t @ S_{t-1}                       the error of what the state holds under this key
    S_t = exp(g_t) * S_{t-1} + outer(k_t, beta_t * e_t)
    o_t = q_t @ S_t

**The chunked form.** The tokens are taken C at a time, as the rows of matrices. Let `S_0` be the state before the
chunk, `G_t = g_1 + ... + g_t`, and `D[t, s] = exp(G_t - G_s)` for s <= t. A column such as G or beta scales a matrix's
rows, and `beta.T` its columns. Each error depends on the earlier ones, which makes a unit triangular system:

    inverse = (I + (D * (K @ K.T) * beta.T, below the diagonal)) ** -1
    mixing  = (D * (Q @ K.T) * beta.T) @ inverse

These do not depend on the state, so they are computed for all chunks in parallel. Only the rest is a sequential scan:

    R   = V - exp(G) * K @ S_0
    O   = exp(G) * Q @ S_0 + mixing @ R
    E   = inverse @ R
    S_C = exp(G_C) * S_0 + K.T @ (exp(G_C - G) * beta * E)

**The backward pass** is a like scan backward in time. Its inverse has `beta` in place of `beta.T`, and its mixing has
neither, so that nothing is ever divided by beta:

    X    = mixing.T @ dO + inverse.T @ (exp(G_C - G) * K @ dS_C)
    dS_0 = exp(G_C) * dS_C + Q.T @ (exp(G) * dO) - K.T @ (exp(G) * beta * X)

Then `dV = beta * X` and `dbeta_t = X_t @ E_t`. The other gradients are those of linear attention, and need no scan.

**Serving** uses the same chunks. A slot holds the state at its sequence's last chunk boundary and the inputs since,
and a call computes that chunk again with the new tokens. So a token has the bits that it has in training, however the
sequence is divided among calls, and decoding writes the state once a chunk. Where those bits are not needed, `step.py`
decodes faster on the same slots.
"""

import math
from functools import lru_cache

from torch import Tensor

from ..runtime.backend import expect, expect_floats, needs_grad, use_triton, wide_dtype
from ..runtime.packing import Boundaries, sequence_lengths
from . import reference, sizes
from .arguments import DeltaInputs, DeltaSlots, check_inputs, check_slots
from .batch import DeltaBatch

__all__ = ["DeltaBatch", "DeltaSlots", "delta_gates", "gated_delta_packed", "gated_delta_rule", "gated_delta_slots"]

# Every layer of a model asks for the same plan, so the latest plans are kept.
plan_sequences = lru_cache(16)(DeltaBatch.whole)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Boundaries = None,
    qk_l2norm: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run Gated DeltaNet's recurrence over whole sequences. It is differentiable.

    For each head and token, `S = S * exp(g)`, then `S = S + outer(k, beta * (v - k @ S))`, and `o = scale * q @ S`.

    Args:
        q, k: Each is `[B, T, HK, DK]`.
        v: `[B, T, H, DV]` in their dtype. H is a multiple of HK, and each key head serves consecutive value heads.
        g: `[B, T, H]` in any float dtype, the logarithm of the decay. It has no lower bound.
        beta: `[B, T, H]` in any float dtype.
        scale: By default `DK ** -0.5`.
        initial_state: `[sequences, H, DK, DV]`, or None for zeros.
        cu_seqlens: The boundaries of packed sequences. With it, B is 1, and sequence i has the tokens from
            `cu_seqlens[i]` to `cu_seqlens[i + 1]`.
        qk_l2norm: First divide each query and key by `sqrt(sum(x * x) + 1e-6)`.

    Returns:
        o `[B, T, H, DV]`, and the final states `[sequences, H, DK, DV]` in at least fp32.
    """
    check_inputs(q, k, v, g, beta, axes=("batch", "tokens"))
    lengths = sequence_lengths(q.shape[0], q.shape[1], cu_seqlens)
    batch = plan_sequences(lengths, sizes.block_length(q.itemsize), q.device)
    initial = None
    if initial_state is not None:
        expect_floats("initial_state", initial_state, (len(lengths), v.shape[2], k.shape[3], v.shape[3]), q)
        initial = initial_state.to(wide_dtype(q.dtype)).mT.contiguous()
    inputs = _with_wide_gates(*(tensor.flatten(0, 1) for tensor in (q, k, v, g, beta)))
    output, final = _run_whole(
        inputs, initial, batch, scale=_scale(scale, q), qk_l2norm=qk_l2norm, wants_final=True, backend=backend
    )
    return output.reshape(v.shape), final.mT.contiguous()


def gated_delta_packed(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, batch: DeltaBatch, *, backend: str = "auto"
) -> Tensor:
    """Return the outputs of `gated_delta_rule` with `qk_l2norm`, for a `batch` of whole sequences.

    The inputs and the result have no batch axis. The final states are not computed.
    """
    check_inputs(q, k, v, g, beta, axes=("tokens",))
    expect("q", q, (len(batch.owners), *q.shape[1:]), batch.owners, None)
    block_length = sizes.block_length(q.itemsize)
    if batch.block_length != block_length:
        raise ValueError(f"{q.dtype} needs a batch from DeltaBatch.whole with a block length of {block_length}")
    inputs = _with_wide_gates(q, k, v, g, beta)
    output, _ = _run_whole(
        inputs, None, batch, scale=_scale(None, q), qk_l2norm=True, wants_final=False, backend=backend
    )
    return output


def gated_delta_slots(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    slots: DeltaSlots,
    batch: DeltaBatch,
    *,
    backend: str = "auto",
) -> Tensor:
    """Compute `gated_delta_packed` for sequences that continue in `slots`, and update those. It has no gradient."""
    check_inputs(q, k, v, g, beta, axes=("tokens",))
    expect("q", q, (len(batch.owners), *q.shape[1:]), batch.owners, None)
    check_slots(slots, k, v, batch.slots_needed)
    if needs_grad(q, k, v, g, beta, *slots):
        raise ValueError("gated_delta_slots has no gradient; call it under torch.no_grad()")
    inputs = _with_wide_gates(q, k, v, g, beta)
    if not use_triton(backend, q):
        return reference.continue_slots(inputs, slots, batch, _scale(None, q), qk_l2norm=True)
    from .functions import continue_slots

    return continue_slots(inputs, slots, batch, _scale(None, q), qk_l2norm=True)


def delta_gates(
    a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return `g = -exp(log_rate) * softplus(a + bias)` and `beta = sigmoid(b)` in at least fp32. It is differentiable.

    a, b and the results are `[T, H]`. `log_rate` and `bias` are `[H]` in any float dtype: a layer's `A_log` and
    `dt_bias`.
    """
    if a.ndim != 2 or not a.is_floating_point():
        raise ValueError(f"a must be floats [tokens, heads], not {a.dtype} {list(a.shape)}")
    expect("b", b, a.shape, a, a.dtype)
    expect_floats("log_rate", log_rate, a.shape[1:], a)
    expect_floats("bias", bias, a.shape[1:], a)
    if not use_triton(backend, a):
        return reference.gates(a, b, log_rate, bias)
    from .functions import gates

    return gates(a, b, log_rate, bias)


def _run_whole(
    inputs: DeltaInputs,
    initial: Tensor | None,
    batch: DeltaBatch,
    *,
    scale: float,
    qk_l2norm: bool,
    wants_final: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and states `[sequences, H, DV, DK]` like `initial`, which may be empty unless wanted."""
    if not use_triton(backend, inputs.q):
        return reference.whole_sequences(inputs, initial, batch, scale, qk_l2norm)
    from .functions import whole_sequences

    return whole_sequences(inputs, initial, batch, scale, qk_l2norm, wants_final)


def _with_wide_gates(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> DeltaInputs:
    dtype = wide_dtype(q.dtype)
    return DeltaInputs(q, k, v, g.to(dtype), beta.to(dtype))


def _scale(scale: float | None, q: Tensor) -> float:
    if scale is None:
        return q.shape[-1] ** -0.5
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number or None, not {scale!r}")
    return float(scale)
