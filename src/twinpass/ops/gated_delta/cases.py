"""The inputs on which the kernels of the gated delta rule are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import DeltaBatch, DeltaSlots, delta_gates, gated_delta_rule, gated_delta_slots
from .arguments import KEPT_GATES, DeltaWeights
from .layout import DeltaHeads
from .sizes import CHUNK
from .step import gated_delta_step

_HEADS = DeltaHeads(key_heads=16, value_heads=32, key_dim=128, value_dim=128)  # those of Qwen3.5-9B
_CONV_WIDTH = 4


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a whole sequence from an initial state, the gates, and two steps that continue sequences in slots."""
    tokens = new.size(200, 70)
    dim = new.size(128, 16)
    heads = DeltaHeads(key_heads=1, value_heads=2, key_dim=dim, value_dim=dim)
    q, k = new(2, 1, tokens, 1, dim)
    v = new(1, tokens, 2, dim)
    g = -0.1 * F.softplus(new(1, tokens, 2))
    beta = new(1, tokens, 2).sigmoid()
    yield Case("gated_delta_rule", _from_initial_state, [q, k, v, g, beta, new(1, 2, dim, dim, std=0.1)])
    yield Case("delta_gates", delta_gates, [new(tokens, 2), new(tokens, 2), new(2), new(2)])

    kept_gates = torch.stack([-0.1 * F.softplus(new(2, 2, CHUNK)), new(2, 2, CHUNK).sigmoid()], 2)
    slots = [new(2, 2, dim, dim, std=0.1), new(2, 1, CHUNK, dim), new(2, 2, CHUNK, dim), kept_gates]
    yield Case("gated_delta_slots", _prefill_and_decode, [q[0], k[0], v[0], g[0], beta[0], *slots], grad=False)
    channels = heads.conv_channels
    weights = [new(channels, _CONV_WIDTH, std=0.5), new(2) - 3, new(2), new(dim)]
    conv_state = new(2, _CONV_WIDTH, channels)
    yield Case("gated_delta_step", _decode_step, [new(2, sum(heads.widths)), *weights, conv_state, *slots], grad=False)


def _from_initial_state(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Call `gated_delta_rule` with the initial state by position, so that its gradient is checked too.

    The final state is scaled down to an output's size, or its gradient would dwarf theirs.
    """
    output, final = gated_delta_rule(q, k, v, g, beta, initial_state=initial_state, qk_l2norm=True, backend=backend)
    return output, final / final.shape[2]


def _copied_slots(states: Tensor, keys: Tensor, values: Tensor, gates: Tensor) -> DeltaSlots:
    """Return slots in which no token's write is known, given g and beta as `gates`."""
    gates = F.pad(wide(gates), (0, 0, 0, 1))
    writes = torch.empty_like(values)
    return DeltaSlots(wide(states).clone(), states.clone(), keys.clone(), values.clone(), gates, writes)


def _prefill_and_decode(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *tensors: Tensor, backend: str
) -> tuple[Tensor, ...]:
    """Continue two sequences that have pending tokens, on a copy of the slots. Return the outputs and the states."""
    slots = _copied_slots(*tensors)
    batch = DeltaBatch.build(counts=[1, len(q) - 1], earlier=[CHUNK + 5, CHUNK + 9], slots=[1, 0], device=q.device)
    return gated_delta_slots(q, k, v, g, beta, slots, batch, backend=backend), slots.states


def _decode_step(
    stacked: Tensor,
    conv: Tensor,
    log_rate: Tensor,
    bias: Tensor,
    norm: Tensor,
    conv_state: Tensor,
    *tensors: Tensor,
    backend: str,
) -> tuple[Tensor, ...]:
    """Decode a token within a chunk and one that ends its chunk. Return the outputs and the states."""
    slots = _copied_slots(*tensors)
    weights = DeltaWeights(conv, log_rate, bias, norm, eps=1e-6)
    batch = DeltaBatch.build(counts=[1, 1], earlier=[CHUNK + 5, 2 * CHUNK - 1], slots=[1, 0], device=stacked.device)
    return gated_delta_step(stacked, weights, conv_state.clone(), slots, batch, backend=backend), slots.states


def launch_at_real_shapes() -> None:
    """Launch a training step, and an engine's steps of each kind."""
    _launch_training(tokens=4096)
    _launch_serving(sequences=256, prompt=1000)


def launch_at_other_lengths() -> None:
    """Launch them with other token counts."""
    _launch_training(tokens=1001)
    _launch_serving(sequences=3, prompt=37)


def _meta_inputs(tokens: int) -> list[Tensor]:
    """Return q, k, v, g and beta as a layer makes them."""
    qkv = meta_tensor(tokens, _HEADS.conv_channels).requires_grad_()
    a, b = (meta_tensor(tokens, _HEADS.value_heads).requires_grad_() for _ in range(2))
    log_rate, bias = (meta_tensor(_HEADS.value_heads) for _ in range(2))
    return [*_HEADS.split(qkv), *delta_gates(a, b, log_rate, bias, backend="triton")]


def _launch_training(tokens: int) -> None:
    """Launch the forward and backward passes of one sequence."""
    output, _ = gated_delta_rule(*(tensor[None] for tensor in _meta_inputs(tokens)), qk_l2norm=True, backend="triton")
    output.sum().backward()


@torch.no_grad()
def _launch_serving(sequences: int, prompt: int) -> None:
    """Launch a step with a prompt, and a decode step on the separate kernels and on the single one."""
    key_heads, heads, key_dim, value_dim = _HEADS
    slots = DeltaSlots(
        states=meta_tensor(sequences, heads, value_dim, key_dim, dtype=torch.float32),
        rounded_states=meta_tensor(sequences, heads, value_dim, key_dim),
        keys=meta_tensor(sequences, key_heads, CHUNK, key_dim),
        values=meta_tensor(sequences, heads, CHUNK, value_dim),
        gates=meta_tensor(sequences, heads, KEPT_GATES, CHUNK, dtype=torch.float32),
        writes=meta_tensor(sequences, heads, CHUNK, value_dim),
    )
    for last_count in (prompt, 1):
        counts = [1] * (sequences - 1) + [last_count]
        batch = DeltaBatch.build(counts, earlier=[prompt] * sequences, slots=range(sequences), device="meta")
        q, k, v, g, beta = _meta_inputs(sum(counts))
        gated_delta_slots(q, k, v, g, beta, slots, batch, backend="triton")
    channels = _HEADS.conv_channels
    conv = meta_tensor(channels, _CONV_WIDTH)
    weights = DeltaWeights(conv, meta_tensor(heads), meta_tensor(heads), meta_tensor(value_dim), eps=1e-6)
    conv_state = meta_tensor(sequences, _CONV_WIDTH, channels)
    gated_delta_step(meta_tensor(sequences, sum(_HEADS.widths)), weights, conv_state, slots, batch, backend="triton")
