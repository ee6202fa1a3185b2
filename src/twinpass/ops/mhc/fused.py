"""A whole hyper-connection in two halves, which fuse more than the three ops can: `enter`, the sublayer, `leave`."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.backend import EXACT, expect_floats, use_triton, wide
from . import reference
from .checks import check_gates
from .layout import flatten_tokens, for_kernels
from .types import MHCSettings, MHCWeights


class PendingMix(NamedTuple):
    """What waits for the sublayer's output. Use it for one `leave` and nothing else."""

    x: Tensor  # [T, n, C]
    h_post: Tensor
    h_res: Tensor
    triton: bool
    deferred: bool = False  # x is carried from `enter`, which will mix its gradient
    exact: bool = False


def enter(
    x: Tensor, gates: MHCWeights, settings: MHCSettings, backend: str, sums: Tensor | None = None
) -> tuple[Tensor, PendingMix]:
    """The sublayer's input `[T, C]`. `sums` are those of the `leave` that made x."""
    check_gates(x, gates)
    if not use_triton(backend, x):
        h_pre, h_post, h_res = reference.coeffs(x, gates, settings)
        return reference.pre(x, h_pre), PendingMix(x, h_post, h_res, False)
    from .functions import Coefficients

    exact = backend == EXACT
    x_in, h_post, h_res, carried = Coefficients.apply(
        flatten_tokens(x, 2), *for_kernels(gates), sums, settings, True, exact
    )
    return x_in, PendingMix(carried, h_post, h_res, True, True, exact)


def leave(waiting: PendingMix, update: Tensor, following: MHCWeights | None = None) -> tuple[Tensor, Tensor | None]:
    """The new streams, and given the gates that follow, sums that spare their `enter` a pass over them.

    The update is `[T, C]`, or without gradients the parts that `ops.linear_parts` gives.
    """
    x, h_post, h_res, triton, deferred, exact = waiting
    expect_floats("the sublayer's output", update, (*update.shape[:-2][:1], x.shape[0], x.shape[2]), x)
    if update.ndim == 3 and (not triton or update.requires_grad or x.requires_grad):
        update = wide(update).sum(0).to(x.dtype)
    if not triton:
        return reference.post_res(x, update, h_post, h_res), None
    from .functions import Post

    phi = None
    if following is not None:
        check_gates(x, following)
        phi = for_kernels(following).phi.detach()
    return Post.apply(*(tensor.contiguous() for tensor in (x, update, h_post, h_res)), phi, deferred, exact)
