"""Measuring how much of an adapter's update is left once the merged weights are rounded to 16 bits."""

import logging

import torch
from torch import Tensor

from ..ops import Factors

logger = logging.getLogger(__name__)

MIN_KEPT_SHARE = 0.9  # below which a merge warns
_SAMPLED_ROWS = 32  # about this many of each matrix are measured, on the host


class RoundingMeter:
    """Projects what a merge changes in the rounded weights onto the updates that it was meant to add."""

    def __init__(self) -> None:
        self._kept = 0.0
        self._total = 0.0
        self._dtype: torch.dtype | None = None

    @torch.no_grad()
    def measure(self, weight: Tensor, factors: Factors, dtype: torch.dtype) -> None:
        """Count a `weight[..., out, in]` that has yet to get its update, and will then be rounded to `dtype`."""
        is_sharded = type(weight.data) is not Tensor
        if dtype.itemsize > 2 or is_sharded:
            return
        stride = max(weight.shape[-2] // _SAMPLED_ROWS, 1)
        rows, b = (matrix[..., ::stride, :].cpu().float() for matrix in (weight, factors.b))
        with torch.autocast("cpu", enabled=False):
            update = float(factors.scale) * b @ factors.a.cpu().float()
        change = (rows + update).to(dtype).float() - rows.to(dtype).float()
        self._kept += stride * (change * update).sum().item()
        self._total += stride * update.square().sum().item()
        self._dtype = dtype

    def warn_if_lossy(self, remedy: str) -> None:
        """Warn if too little of the updates was kept."""
        if self._kept < MIN_KEPT_SHARE * self._total:
            logger.warning(
                "The merged model keeps only about %.1f%% of the adapter's update, since %s rounds the rest away. %s",
                100 * self._kept / self._total,
                str(self._dtype).removeprefix("torch."),
                remedy,
            )
