"""How far a tensor is from the truth, and how far it may be.

A tensor is viewed as `[rows, channels]`, where a row is usually a token, and each row gets its own relative error. So
one bad token is not diluted by many good ones, and a few huge tokens hide nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..report import Measurement

BUDGET_MULTIPLE = 4  # a budget is this many times the plain reference's error
NOT_MEASURED = -1.0  # stands for the error of a row that a run has not produced

_OUTLIER_CHANNEL = 4  # times the median channel's norm; larger channels are scaled down to that
_CANCELLED_SHARE = 1e-5  # of a gradient's largest row or channel; smaller ones count as zero
_VANISHED_SHARE = 1e-12  # of the typical gradient; a gradient below it is zero but for rounding
_MASK_MAGNITUDE = 1e30  # a value beyond this is a mask's "minus infinity", which each dtype spells in its own way

RowSelection = Tensor | slice  # the indices of some rows, or all rows
ALL_ROWS = slice(None)


class GroundTruth:
    """One tensor of the truth, as `values[rows, channels]`, with the scales that errors against it are relative to.

    Language models have a few channels that are thousands of times larger than the rest. Those are scaled down to the
    size of the others, so that they do not hide an error there.

    For a gradient, `typical_gradient` is the size of the model's other gradients. A gradient that is zero but for
    rounding has no scale of its own, and is measured by that.
    """

    def __init__(self, tensor: Tensor, typical_gradient: float = 0) -> None:
        num_channels = tensor.shape[-1] if tensor.ndim else 1
        self.values = tensor.reshape(-1, num_channels)
        self.nonzero_rows = torch.ones(len(self.values), dtype=torch.bool)  # [rows]
        self.has_nan = False
        self.cancellation = 1.0  # for a gradient of one number, how many times smaller than the typical one it is
        self._is_mask: Tensor | None = None  # [rows, channels], if any value is a mask's
        if tensor.is_floating_point():
            self._channel_weights, self._row_norms = self._find_scales(typical_gradient)

    @property
    def num_rows(self) -> int:
        """How many rows the tensor has."""
        return len(self.values)

    def row_errors(self, tensor: Tensor, rows: RowSelection = ALL_ROWS) -> Tensor:
        """Return the relative errors `[rows]`, on the CPU, of a tensor that holds these rows.

        For integers the error is 1 where a row differs, and 0 elsewhere.
        """
        truth = self.values[rows]
        tensor = tensor.detach().to(truth.device).reshape(truth.shape)
        if not truth.is_floating_point():
            return (tensor != truth).any(1).float().cpu()
        difference = tensor.to(truth.dtype) - truth
        if self._is_mask is not None and tensor.is_floating_point():
            mask_magnitude = min(torch.finfo(tensor.dtype).max / 2, _MASK_MAGNITUDE)
            both_masked = self._is_mask[rows] & (tensor * truth.sign() >= mask_magnitude)
            difference.masked_fill_(both_masked, 0)
        return (difference.mul_(self._channel_weights).norm(dim=1).cpu() / self._row_norms[rows]).float()

    def in_place_of(self, tensor: Tensor, rows: RowSelection = ALL_ROWS) -> Tensor:
        """Return these rows of the truth in the shape, dtype and device of `tensor`, which keeps its mask values."""
        truth = self.values[rows].to(tensor).reshape(tensor.shape)
        if self._is_mask is None:
            return truth
        is_mask = self._is_mask[rows].to(tensor.device).reshape(tensor.shape)
        return torch.where(is_mask, tensor.detach(), truth)

    def _find_scales(self, typical_gradient: float) -> tuple[Tensor, Tensor]:
        """Return the weights `[channels]` of a difference, and the norms `[rows]` that it is then divided by.

        On the way this notes the truth's masks, NaNs and rows of zeros.
        """
        values = self.values
        largest = values.abs().amax()
        if largest < _VANISHED_SHARE * typical_gradient:
            self.nonzero_rows = torch.zeros_like(self.nonzero_rows)
            weight = 1 / (typical_gradient * values.shape[1] ** 0.5)
            return values.new_full((1,), weight), torch.ones(len(values), dtype=torch.float32)
        if values.numel() == 1 and 0 < largest < typical_gradient:
            self.cancellation = typical_gradient / float(largest)
        if not largest < _MASK_MAGNITUDE:  # also true of NaN
            self._is_mask = values.abs() >= _MASK_MAGNITUDE
            self.has_nan = bool(values.isnan().any())
            values = values.masked_fill(self._is_mask, 0).nan_to_num()

        zero_share = _CANCELLED_SHARE if typical_gradient else 0
        channel_norms = torch.linalg.vector_norm(values, dim=0, dtype=torch.float64)
        outlier_norm = max(_OUTLIER_CHANNEL * _nonzero_median(channel_norms, zero_share), 1e-30)
        channel_weights = channel_norms.clamp(min=outlier_norm).reciprocal().to(values.dtype)
        row_norms = (values * channel_weights).norm(dim=1).cpu()
        self.nonzero_rows = row_norms > zero_share * row_norms.max()
        return channel_weights, row_norms.clamp(min=_nonzero_median(row_norms, zero_share))


class BudgetFloors(NamedTuple):
    """The smallest budgets of a tensor, however exact the plain reference happens to be."""

    median_row: float
    worst_row: float


def measure_against_budget(
    errors: Tensor,
    plain_errors: Tensor,
    truth: GroundTruth,
    *,
    floors: BudgetFloors,
    slack: float,
    describe_row: Callable[[int], str],
    flipped_errors: Tensor | None,
) -> Measurement:
    """Compare the candidate's worst row and its median row with the plain reference's, and return the worse result.

    Args:
        errors: The candidate's errors `[rows]`.
        plain_errors: The plain reference's errors `[rows]`, which set the budgets.
        truth: What those errors were taken against.
        floors: The smallest budgets.
        slack: A factor on all budgets.
        describe_row: Names a row in the reason for a failure.
        flipped_errors: The errors `[rows]` of the truth itself when it decides every near-tie the other way. Rows that
            they explain are counted as flips and left out.
    """
    if truth.has_nan:
        return Measurement.failure("the reference gives NaN")
    nonfinite_rows = (~errors.isfinite()).nonzero()
    if len(nonfinite_rows):
        return Measurement.failure(f"NaN or infinity in {describe_row(int(nonfinite_rows[0]))}")
    is_measured = errors != NOT_MEASURED
    has_budget = is_measured & plain_errors.isfinite() & (plain_errors != NOT_MEASURED)
    if not has_budget.any():
        return Measurement.failure("the plain reference is not finite in this dtype, so there is no budget")

    # The ratio of two errors scatters widely when each comes from a few numbers.
    num_values = int(is_measured.sum()) * truth.values.shape[1]
    multiple = slack * BUDGET_MULTIPLE * (1 + 8 / num_values)
    worst_budget = max(multiple * float(plain_errors[has_budget].max()), slack * floors.worst_row)
    if flipped_errors is None:
        is_flip = torch.zeros_like(is_measured)
    else:
        is_flip = _explained_by_flips(errors, flipped_errors, worst_budget)
    errors = errors.masked_fill(is_flip, 0)

    worst_row = int(errors.argmax())
    result = Measurement(float(errors[worst_row]), worst_budget)
    where = describe_row(worst_row)
    in_median = has_budget & truth.nonzero_rows & ~is_flip
    if in_median.any():
        median_budget = max(multiple * float(plain_errors[in_median].median()), slack * floors.median_row)
        median = Measurement(float(errors[in_median].median()), median_budget)
        if median.ratio > 1:
            where = "most rows"
        if median.ratio > result.ratio:
            result = median
    reason = f"off in {where}" if result.ratio > 1 else ""
    return result._replace(reason=reason, flips=int(is_flip.sum()))


def _explained_by_flips(errors: Tensor, flipped_errors: Tensor, budget: float) -> Tensor:
    """Return which rows `[rows]` are off because of a near-tie: they are as far off as the flipped truth is.

    A row with several near-ties may have flipped only some, so any error of that order counts too. But that holds only
    if some rows have no near-tie, since a real bug would then still show in those.
    """
    has_near_tie = flipped_errors > budget / 2
    is_explained = (errors - flipped_errors).abs() <= budget
    if (~has_near_tie & (errors != NOT_MEASURED)).any():
        is_explained |= errors <= BUDGET_MULTIPLE * flipped_errors
    is_off = (errors > budget / BUDGET_MULTIPLE) & (errors > flipped_errors / BUDGET_MULTIPLE**2)
    return is_off & has_near_tie & is_explained


def _nonzero_median(norms: Tensor, zero_share: float) -> float:
    """Return the median of the norms above `zero_share` of the largest.

    If all are zero it is 1, so that an error against a truth of zeros is absolute.
    """
    norms = norms[norms > zero_share * norms.max()]
    return float(norms.median()) if len(norms) else 1.0
