"""The kernels that decode a weight inside its product, and when they beat dequantising it first."""

from torch import Tensor

from ..norm.arguments import ResidualTransform, RowNorm
from .weight import QuantizedWeight


def suits_one_row(weight: QuantizedWeight) -> bool:
    """Return whether `one_row` can take this weight."""
    return False


def one_row(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    gated: bool,
    activation: str = "silu",
    *,
    residual: Tensor | None = None,
    transform: ResidualTransform | None = None,
    norm: RowNorm | None = None,
) -> tuple[Tensor, Tensor]:
    """Do what `matmul.kernels.one_row` does, for a quantised weight."""
    raise NotImplementedError


def few_rows(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    *,
    gated: bool,
    activation: str,
    allow_split_k: bool,
    exact: bool,
) -> Tensor | None:
    """Return the projection of `x[T, K]` or its split-K parts, or None where dequantising first is faster.

    The weight has no input order, and does not round its input. If `exact`, the bits are those of the exact back end's
    product with the dequantised weight.
    """
    return None
