"""Hyper-connections (mHC) in place of a block's plain residual connections.

This mirrors `residual`. There an addition is put off until the next norm. Here the mixing of the streams is put off
until the next connection, whose projection of the new streams can then start in the kernel that mixes them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import ops
from ..ops.mhc import fused
from ..ops.mhc.arguments import MHCSettings, MHCWeights
from ..ops.runtime.backend import EXACT, expect_floats, use_triton
from .hooks import is_unmodified
from .mhc import HyperConnectionBase
from .norm import RMSNorm
from .residual import ResidualStream, add_branch


class HyperStreams(NamedTuple):
    """The n residual streams `[T, n, hidden]`, into which a sublayer's output may still have to be mixed."""

    base: Tensor  # [T, n, hidden]; after a sublayer, the streams that entered it
    update: Tensor | None = None  # the sublayer's output: [T, hidden], or split-K parts [S, T, hidden]
    pending_mix: fused.PendingMix | None = None  # the coefficients with which to mix the two

    def total(self) -> Tensor:
        """Return the streams `[T, n, hidden]` with the update mixed in."""
        streams, _ = self.mix(next_gates=None)
        return streams

    def mix(self, next_gates: MHCWeights | None) -> tuple[Tensor, Tensor | None]:
        """Return the streams with the update mixed in, and perhaps sums for the next connection's `fused.enter`.

        The kernels compute those sums if they are given that connection's weights, which saves it a pass over the
        streams.
        """
        if self.pending_mix is None or self.update is None:
            return self.base, None
        return fused.leave(self.pending_mix, self.update, next_gates)


class HyperConnection(HyperConnectionBase):
    """The hyper-connection around one sublayer of a block, for `hc` streams of width `c`.

    Unlike `MHC`, it does not own the sublayer, whose weights therefore keep their usual names. Its alphas have the
    shape `[1]`, since FSDP cannot shard scalars.
    """

    def __init__(self, hc: int, c: int, tmax: int, index: int, backend: str) -> None:
        super().__init__(hc=hc, c=c, settings=MHCSettings(tmax=tmax), index=index, backend=backend, alpha_shape=(1,))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sublayer's input `[T, c]`, `h_post[T, n]` and `h_res[T, n, n]`, for the streams `x[T, n, c]`."""
        h_pre, h_post, h_res = self.coefficients(x)
        return ops.mhc_pre(x, h_pre, backend=self.backend), h_post, h_res

    def add_branch(
        self, streams: ResidualStream | HyperStreams, norm: RMSNorm | None, sublayer: Callable[..., Tensor], *args: Any
    ) -> HyperStreams:
        """Run `sublayer(norm(x_in), *args)` on a weighted sum `x_in` of the streams, and leave its output pending.

        If this module has hooks, it is called, and the separate ops run in place of the fused ones.
        """
        if not isinstance(streams, HyperStreams):
            streams = HyperStreams(streams.total())
        if is_unmodified(self, HyperConnection):
            gates = self.gates
            x, sums = streams.mix(next_gates=gates)
            x_in, pending_mix = fused.enter(x, gates, self.settings, self.backend, sums)
        else:
            x = streams.total()
            x_in, h_post, h_res = self(x)
            # A hook may have replaced the coefficients, and the kernels trust their shapes.
            expect_floats("h_post", h_post, x.shape[:2], x)
            expect_floats("h_res", h_res, (*x.shape[:2], self.hc), x)
            pending_mix = fused.PendingMix(x, h_post, h_res, use_triton(self.backend, x), exact=self.backend == EXACT)
        branch = add_branch(ResidualStream(x_in), norm, sublayer, *args)
        return HyperStreams(x, branch.update, pending_mix)
