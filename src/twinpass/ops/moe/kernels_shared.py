"""Adding a shared expert's output, times the sigmoid of its gate, to that of the routed experts."""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch

_MAX_BLOCK = 2048  # the most columns that a program takes at a time


@triton.jit
def _moe_add_shared(
    Routed: tl.tensor, Shared: tl.tensor, GateLogits: tl.tensor,  # inputs: [T, H], [PARTS, T, H], and [T] or None
    Y: tl.tensor,  # output: [T, H]
    H: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Add the gated sum of the shared expert's parts to the routed output. The grid is (T, blocks of H)."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    routed = tl.load(Routed + token * H + column, column < H, other=0.0).to(tl.float32)
    shared = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        shared += tl.load(Shared + (part * tl.num_programs(0) + token) * H + column, column < H, other=0.0)
    if PARTS > 1:
        shared = shared.to(Y.dtype.element_ty).to(tl.float32)  # as a projection that is not split rounds it
    if GateLogits is not None:
        shared *= tl.sigmoid(tl.load(GateLogits + token).to(tl.float32))
    tl.store(Y + token * H + column, routed + shared, column < H)


@triton.jit
def _moe_add_shared_backward(
    GradOutput: tl.tensor, Shared: tl.tensor, GateLogits: tl.tensor,  # inputs: [T, H], [T, H] and [T]
    GradShared: tl.tensor, GradGateLogits: tl.tensor,  # outputs: [T, H] and [T]
    H: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Take one token's gradient back to the shared expert's output and to its gate's logit."""
    token = tl.program_id(0).to(tl.int64)
    join(PDL)
    gate = tl.sigmoid(tl.load(GateLogits + token).to(tl.float32))
    grad_gate_terms = tl.zeros([BLOCK], tl.float32)
    for first_column in tl.static_range(0, H, BLOCK):
        column = first_column + tl.arange(0, BLOCK)
        grad_output = tl.load(GradOutput + token * H + column, column < H, other=0.0).to(tl.float32)
        grad_gate_terms += grad_output * tl.load(Shared + token * H + column, column < H, other=0.0)
        tl.store(GradShared + token * H + column, grad_output * gate, column < H)
    tl.store(GradGateLogits + token, tl.sum(grad_gate_terms) * gate * (1 - gate))


@compilable
def moe_add_shared(routed: Tensor, shared: Tensor, gate_logits: Tensor | None) -> Tensor:
    """Return `routed[T, H] + sigmoid(gate_logits[T, 1]) * shared`, where `shared` is `[T, H]` or parts `[S, T, H]`."""
    tokens = routed.shape[0]
    hidden_size = int(routed.shape[1])
    parts = int(shared.shape[0]) if shared.ndim == 3 else 1
    block = min(next_pow2(hidden_size), _MAX_BLOCK)
    y = routed.new_empty(routed.shape)
    launch(
        _moe_add_shared, (tokens, ceil_div(hidden_size, block)),
        routed, shared, gate_logits, y,
        H=hidden_size, PARTS=parts, BLOCK=block, num_warps=max(block // 256, 1),
    )  # fmt: skip
    return y


@compilable
def moe_add_shared_backward(grad_output: Tensor, shared: Tensor, gate_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `shared[T, H]` and of `gate_logits[T, 1]`, given that of the sum `[T, H]`."""
    hidden_size = int(shared.shape[1])
    block = min(next_pow2(hidden_size), _MAX_BLOCK)
    grad_shared = shared.new_empty(shared.shape)
    grad_gate_logits = gate_logits.new_empty(gate_logits.shape)
    launch(
        _moe_add_shared_backward, (shared.shape[0],),
        grad_output, shared, gate_logits, grad_shared, grad_gate_logits,
        H=hidden_size, BLOCK=block, num_warps=max(block // 256, 1),
    )  # fmt: skip
    return grad_shared, grad_gate_logits
