"""What a check found.

- `rows.py` has one error with its budget, and the `Row` that shows it.
- `plot.py` draws rows.
- `report.py` has `Report`, which holds the rows and writes them as text, HTML, JSON or a plot.
"""

from .report import PLOT_SUFFIXES, Report, check_destination
from .rows import ROOT, Measurement, Row

__all__ = ["PLOT_SUFFIXES", "ROOT", "Measurement", "Report", "Row", "check_destination"]
