"""A whole hyper-connection in two halves: call `enter`, run the sublayer on its result, and call `leave`.

The halves read the streams less often than the three separate ops do. `enter` makes the coefficients and the sublayer's
input in one kernel, `leave` can project the new streams for the next connection while it writes them, and the backward
pass forms the whole gradient of the streams in one kernel.
"""

from typing import NamedTuple

from torch import Tensor

from ..runtime.backend import EXACT, expect_floats, use_triton, wide
from . import reference
from .arguments import MHCSettings, MHCWeights, check_gates, flatten_tokens, gates_for_kernels


class PendingMix(NamedTuple):
    """The streams and coefficients that wait for the sublayer's output. Use it for one `leave` and nothing else."""

    x: Tensor  # [T, n, C]
    h_post: Tensor  # [T, n]
    h_res: Tensor  # [T, n, n]
    triton: bool  # whether the kernels run, or their twins
    deferred: bool = False  # x came out of `MHCEnterFunction`, whose backward pass will apply `h_res` to its gradient
    exact: bool = False  # whether a token's bits must be the same in any batch


def enter(
    x: Tensor, gates: MHCWeights, settings: MHCSettings, backend: str, sums: Tensor | None = None
) -> tuple[Tensor, PendingMix]:
    """Return the sublayer's input `[T, C]` for the streams `x[T, n, C]`, and what `leave` will need.

    `sums` is the second result of the `leave` that made x, if that call was given these gates.
    """
    check_gates(x, gates)
    if not use_triton(backend, x):
        h_pre, h_post, h_res = reference.coeffs(x, gates, settings)
        return reference.pre(x, h_pre), PendingMix(x, h_post, h_res, triton=False)
    from .functions import MHCEnterFunction

    exact = backend == EXACT
    x_in, h_post, h_res, x_carried = MHCEnterFunction.apply(
        flatten_tokens(x, 2), *gates_for_kernels(gates), sums, settings, exact
    )
    return x_in, PendingMix(x_carried, h_post, h_res, triton=True, deferred=True, exact=exact)


def leave(waiting: PendingMix, update: Tensor, following: MHCWeights | None = None) -> tuple[Tensor, Tensor | None]:
    """Return the new streams `[T, n, C]`, and the `sums` for the next `enter` or None.

    `update` is the sublayer's output `[T, C]`, or the split-K parts `[parts, T, C]` that `ops.linear_parts` gives.
    `following` holds the next connection's weights. Given them, the kernels also project the new streams, and the
    resulting sums spare that connection's `enter` a pass over them.
    """
    x, h_post, h_res, triton, deferred, exact = waiting
    update_shape: tuple[int, ...] = (x.shape[0], x.shape[2])
    if update.ndim > 2:
        update_shape = (update.shape[0], *update_shape)
    expect_floats("the sublayer's output", update, update_shape, x)
    if update.ndim == 3 and (not triton or update.requires_grad or x.requires_grad):
        update = wide(update).sum(0).to(x.dtype)  # only the forward kernels can add up the parts themselves
    if not triton:
        return reference.post_res(x, update, h_post, h_res), None
    from .functions import MHCLeaveFunction

    next_phi = None
    if following is not None:
        check_gates(x, following)
        next_phi = gates_for_kernels(following).phi.detach()  # its gradient comes from the next `enter`
    return MHCLeaveFunction.apply(
        x.contiguous(), update.contiguous(), h_post.contiguous(), h_res.contiguous(), next_phi, deferred, exact
    )
