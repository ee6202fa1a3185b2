"""What a check found."""

from .report import PLOTS, Report, Row, check_destination

__all__ = ["PLOTS", "Report", "Row", "check_destination"]
