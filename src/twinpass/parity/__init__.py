"""Finding the first place where a fast model differs from a plain one. docs/parity.md has the method."""

from .alignment.align import align
from .gradients import finite_differences as slope_check  # noqa: F401 (tests/models/test_rwkv.py imports this name)
from .gradients.gradcheck import gradcheck
from .kernels.check import check
from .kernels.error_rule import check_op
from .report import Report, Row

__all__ = ["Report", "Row", "align", "check", "check_op", "gradcheck"]
