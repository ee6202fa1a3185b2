"""The residual stream, with each addition put off until the next norm, where it is free."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from .. import ops
from ..ops.norm.reference import add_residual
from .hooks import has_hooks, is_unmodified
from .linear import Stacked
from .norm import LayerNorm, RMSNorm


class ResidualStream(NamedTuple):
    """The value `base + update`. After a sublayer, `base` is the stream that entered it.

    The update may be in parts, as `ops.linear_parts` gives it.
    """

    base: Tensor
    update: Tensor | None = None

    def total(self) -> Tensor:
        return self.base if self.update is None else add_residual(self.base, self.update)


class Sublayer(nn.Module):
    """A sublayer that begins with projections of its input. `forward` calls its modules one by one.

    After `stack()`, `finish` continues from the output of one fused norm and projection.
    """

    ENTRY: ClassVar[tuple[str, ...]]
    GATED: ClassVar[bool] = False

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.stacked: Stacked | None = None

    def stack(self) -> None:
        self.stacked = Stacked([getattr(self, name) for name in self.ENTRY])

    def fusable(self) -> bool:
        return self.stacked is not None and self.stacked.stands_for([getattr(self, name) for name in self.ENTRY])

    def finish(self, projected: Tensor, *args: Any) -> Tensor:
        raise NotImplementedError


def add_and_normalise(stream: ResidualStream, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The norm of the stream's value, and that value."""
    if stream.update is not None and isinstance(norm, RMSNorm) and is_unmodified(norm, RMSNorm):
        return ops.add_rms_norm(stream.base, stream.update, norm.weight, norm.eps, backend=norm.backend)
    if stream.update is not None and isinstance(norm, LayerNorm) and is_unmodified(norm, LayerNorm):
        return ops.add_layer_norm(stream.base, stream.update, norm.weight, norm.bias, norm.eps, backend=norm.backend)
    total = stream.total()
    return norm(total), total


def add_branch(stream: ResidualStream, norm: RMSNorm | LayerNorm, sublayer: nn.Module, *args: Any) -> ResidualStream:
    """`x + sublayer(norm(x), *args)`, fused as far as hooks allow."""
    if (
        isinstance(sublayer, Sublayer)
        and is_unmodified(norm, RMSNorm)
        and not has_hooks(sublayer)
        and sublayer.fusable()
    ):
        assert sublayer.stacked is not None
        projected, total = ops.norm_linear(
            stream.base, stream.update, norm.weight, norm.eps, sublayer.stacked.weight, sublayer.stacked.bias,
            gated=sublayer.GATED, backend=sublayer.backend,
        )  # fmt: skip
        return ResidualStream(total, sublayer.finish(projected, *args))
    h, total = add_and_normalise(stream, norm)
    return ResidualStream(total, sublayer(h, *args))
