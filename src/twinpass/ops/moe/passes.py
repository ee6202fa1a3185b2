"""The experts' forward and backward pass, each as one launcher, so that the host replays it in one step.

A pair is a token with one of its experts, and rows are the pairs sorted by expert. The routing weight is applied to
the hidden row, so no product after that needs it. Of the rows, only gate and up and the adapters' middles are saved.
An adapter is five arguments, `_in` for gate and up and `_out` for down. Its a and b are None if there is none.
"""

from typing import Any

from torch import Tensor

from ..runtime.launch import compilable
from .kernels import moe_combine, moe_gate_up, moe_scatter, moe_shrink
from .kernels_backward import moe_gate_up_backward, moe_weight_backward
from .kernels_route import moe_sort

X, GATE_UP, DOWN, WEIGHTS, A_IN, B_IN, A_OUT, B_OUT = DIFFERENTIABLE = 0, 1, 2, 4, 5, 6, 10, 11  # places of arguments


@compilable
def moe_forward(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor,
    a_in: Tensor | None, b_in: Tensor | None, keep_in: Tensor | None, scales_in: Tensor | None, scale_in: float,
    a_out: Tensor | None, b_out: Tensor | None, keep_out: Tensor | None, scales_out: Tensor | None, scale_out: float,
    saving: bool,
) -> list[Tensor]:  # fmt: skip
    """The result. If `saving`, then the order, the offsets, gate and up, and the middle of each adapter there is."""
    groups = (*moe_sort(ids, down.shape[0]), int(ids.shape[1]))
    z_in = None if a_in is None else moe_shrink(x, *groups, True, a_in, False, keep_in, scales_in, scale_in)
    hidden, *projected = moe_gate_up(x, *groups, gate_up, z_in, b_in, weights, saving)
    z_out = None if a_out is None else moe_shrink(hidden, *groups, False, a_out, False, keep_out, scales_out, scale_out)
    pairs = moe_scatter(hidden, *groups, down, z_out, b_out, None, False)
    del hidden
    y = moe_combine(pairs, None, ids, down.shape[0])
    return [*y, *groups[:2], *projected, *(z for z in (z_in, z_out) if z is not None)] if saving else y


@compilable
def moe_backward(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor,
    a_in: Tensor | None, b_in: Tensor | None, keep_in: Tensor | None, scales_in: Tensor | None, scale_in: float,
    a_out: Tensor | None, b_out: Tensor | None, keep_out: Tensor | None, scales_out: Tensor | None, scale_out: float,
    order: Tensor, offsets: Tensor, projected: Tensor, z_in: Tensor | None, z_out: Tensor | None,
    dy: Tensor, wanted: int,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the arguments whose bits are set in `wanted`, in their order."""
    groups, needs = (order, offsets, int(ids.shape[1])), [place for place in DIFFERENTIABLE if wanted >> place & 1]
    grads: dict[int, Tensor] = {}

    def outer(place: int, like: Any, left: Tensor, right: Any, gather: bool, keep: Any, transpose: bool) -> None:
        if place in needs:
            grads[place] = moe_weight_backward(left, right, *groups, gather, keep, transpose, like.dtype)

    dz = None if z_out is None else moe_shrink(dy, *groups, True, b_out, True, None, scales_out, scale_out)
    dprojected, shares, *hidden = moe_gate_up_backward(
        dy, *groups, down, dz, a_out, keep_out, projected, weights, DOWN in needs or A_OUT in needs
    )
    if hidden:
        outer(DOWN, down, dy, hidden[0], True, None, False)
        outer(A_OUT, a_out, hidden[0], dz, False, keep_out, True)
    del hidden
    outer(B_OUT, b_out, dy, z_out, True, None, False)

    dz = None if z_in is None else moe_shrink(dprojected, *groups, False, b_in, True, None, scales_in, scale_in)
    outer(GATE_UP, gate_up, x, dprojected, True, None, True)
    outer(A_IN, a_in, x, dz, True, keep_in, True)
    outer(B_IN, b_in, dprojected, z_in, False, None, False)
    pairs = moe_scatter(dprojected, *groups, gate_up, dz, a_in, keep_in, True) if X in needs else None
    del dprojected
    if summed := [place for place in (X, WEIGHTS) if place in needs]:
        sums = moe_combine(pairs, shares if WEIGHTS in needs else None, ids, down.shape[0])
        grads.update(zip(summed, sums, strict=True))
    return [grads[place] for place in needs]
