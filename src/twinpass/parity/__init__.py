"""Finding the first place where a fast model differs from a plain one. docs/parity.md has the method."""

from .alignment import align
from .differences import gradcheck
from .op_check import check
from .op_rule import check_op
from .report import Report, Row

__all__ = ["Report", "Row", "align", "check", "check_op", "gradcheck"]
