"""The kernels that decode a weight inside its product, and when they beat dequantising it first."""

from torch import Tensor

from ..matmul.sizes import MAX_ONE_ROW_FEATURES
from ..norm.arguments import ResidualTransform, RowNorm
from ..runtime.backend import next_pow2
from . import sizes
from .formats import CHUNK_COLUMNS
from .weight import QuantizedWeight

_RUN_BYTES = sizes.RUN_BITS // 8


def has_whole_runs(weight: QuantizedWeight) -> bool:
    """Return whether the codes of a contiguous weight fall into aligned runs of 16 bytes that each have one scale."""
    run_columns = sizes.RUN_BITS // weight.bits
    if weight.group_size % run_columns and weight.group_size != weight.columns:
        return False
    return (
        weight.codes.shape[-1] * weight.codes.itemsize % _RUN_BYTES == 0 and weight.codes.data_ptr() % _RUN_BYTES == 0
    )


def suits_one_row(weight: QuantizedWeight) -> bool:
    """Return whether `one_row` can take this contiguous weight."""
    if weight.rounds_input and weight.group_size not in (weight.columns, next_pow2(weight.group_size)):
        return False
    return max(weight.columns, weight.in_features) <= MAX_ONE_ROW_FEATURES and has_whole_runs(weight)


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
    """Do what `matmul.kernels.one_row` does, for a quantised weight, which must be at rest."""
    from ..runtime.launch import multiprocessors
    from . import kernels_one_row

    tiles = sizes.one_row(len(weight), weight.columns, weight.bits, multiprocessors(x.device))
    return kernels_one_row.one_row(
        x, weight, bias, gated, tiles, activation, residual=residual, transform=transform, norm=norm
    )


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
    from ..runtime.launch import INTERPRETED, can_launch_gluon, multiprocessors
    from . import kernels_few_rows

    has_whole_chunks = weight.group_size % CHUNK_COLUMNS == 0 or weight.group_size == weight.columns
    if x.itemsize != 2 or not len(x) or not has_whole_chunks:
        return None
    allow_split_k = allow_split_k and not exact
    multiprocessor_count = multiprocessors(x.device)
    if weight.bits == 4 and weight.columns % 8 == 0 and has_whole_runs(weight) and can_launch_gluon(x):
        from . import kernels_hopper

        hopper_tiles = sizes.hopper_few_rows(len(x), len(weight), weight.columns, allow_split_k, multiprocessor_count)
        if hopper_tiles is None:
            return None
        return kernels_hopper.few_rows(x, weight, bias, gated, hopper_tiles, activation)
    if exact and not (INTERPRETED or can_launch_gluon(x)):
        return None  # For the tensor cores of other chips, Triton takes the columns of narrow codes in another order.
    tiles = sizes.few_rows(len(x), len(weight), weight.bits, allow_split_k, multiprocessor_count)
    return None if tiles is None else kernels_few_rows.few_rows(x, weight, bias, gated, tiles, activation)
