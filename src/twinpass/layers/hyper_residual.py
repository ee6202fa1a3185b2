"""Hyper-connections as the residual strategy of a block. Each mix is put off until the next connection's projection."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import ops
from ..ops.mhc import fused
from ..ops.mhc.types import MHCSettings, MHCWeights
from ..ops.runtime.backend import EXACT, expect_floats, use_triton
from .hooks import is_unmodified
from .mhc import Gated
from .norm import RMSNorm
from .residual import ResidualStream, add_branch


class HyperStreams(NamedTuple):
    """The n residual streams `[T, n, hidden]`. After a sublayer, `base` entered it, and the update still waits."""

    base: Tensor
    update: Tensor | None = None
    waiting: fused.PendingMix | None = None

    def total(self) -> Tensor:
        return self.settle(None)[0]

    def settle(self, following: MHCWeights | None) -> tuple[Tensor, Tensor | None]:
        if self.waiting is None or self.update is None:
            return self.base, None
        return fused.leave(self.waiting, self.update, following)


class HyperConnection(Gated):
    """The residual strategy of one sublayer in a block. Its alphas are `[1]`, since FSDP cannot shard scalars."""

    def __init__(self, hc: int, c: int, tmax: int, index: int, backend: str) -> None:
        super().__init__(hc, c, MHCSettings(tmax), index, backend, (1,))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The sublayer's input, `h_post` and `h_res`."""
        h_pre, h_post, h_res = self.coefficients(x)
        return ops.mhc_pre(x, h_pre, backend=self.backend), h_post, h_res

    def add_branch(
        self, streams: ResidualStream | HyperStreams, norm: RMSNorm, sublayer: nn.Module, *args: Any
    ) -> HyperStreams:
        """As `residual.add_branch`. Hooks select the three separate ops."""
        streams = streams if isinstance(streams, HyperStreams) else HyperStreams(streams.total())
        if is_unmodified(self, HyperConnection):
            x, sums = streams.settle(self.gates)
            x_in, waiting = fused.enter(x, self.gates, self.settings, self.backend, sums)
        else:
            x = streams.total()
            x_in, h_post, h_res = self(x)
            expect_floats("h_post", h_post, x.shape[:2], x)
            expect_floats("h_res", h_res, (*x.shape[:2], self.hc), x)
            waiting = fused.PendingMix(x, h_post, h_res, use_triton(self.backend, x), exact=self.backend == EXACT)
        return HyperStreams(x, add_branch(ResidualStream(x_in), norm, sublayer, *args).update, waiting)
