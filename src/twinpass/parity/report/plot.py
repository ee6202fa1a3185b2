"""A plot of error against budget by layer, with a panel for each phase."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .rows import Row

_MAX_LABELS = 24  # along the axis of a panel
_FAILURE_COLOR = "#d62728"
_MARKER_STYLES = {
    "ok": {"marker": "o", "c": "#1f6fb2", "s": 12},
    "flip": {"marker": "D", "c": "#e69f00", "s": 26},
    "fail": {"marker": "X", "c": _FAILURE_COLOR, "s": 70},
}


def save_plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Draw the rows and write the image, in the format that the path's suffix names."""
    from matplotlib.figure import Figure  # an optional dependency

    phases = list(dict.fromkeys(row.phase for row in rows))
    figure = Figure(figsize=(11, 0.7 + 3.9 * len(phases)), layout="constrained")
    figure.suptitle(textwrap.fill(title, 125), fontsize=10, parse_math=False)
    panels = figure.subplots(len(phases), squeeze=False)[:, 0]
    for axes, phase in zip(panels, phases, strict=True):
        _draw_panel(axes, [row for row in rows if row.phase == phase])
        axes.set_ylabel(f"{phase}: relative error")
    figure.savefig(path, dpi=150)


def _draw_panel(axes: Any, rows: list[Row]) -> None:
    """Draw the budgets as a shaded area, the accumulated errors as a line and the isolated errors as markers."""
    values = [value for row in rows for value in (row.error, row.budget, row.accumulated)]
    plottable = [value for value in values if value and math.isfinite(value)]
    bottom = min(plottable, default=1e-7) / 2
    top = max(plottable, default=1) * 3

    def height(error: float) -> float:
        """Put an error of zero at the bottom of the logarithmic axis, and NaN at the top."""
        return max(error, bottom) if math.isfinite(error) else top

    budgets = [height(row.budget) if math.isfinite(row.budget) else bottom for row in rows]
    edges = [index - 0.5 for index in range(len(rows) + 1)]
    axes.stairs(budgets, edges, baseline=bottom / 2, fill=True, color="#d5ead5", label="isolated: budget")

    accumulated = {index: height(row.accumulated) for index, row in enumerate(rows) if row.accumulated is not None}
    if accumulated:
        axes.plot(list(accumulated), list(accumulated.values()), color="0.55", linewidth=0.9, label="accumulated")
    for status, style in _MARKER_STYLES.items():
        errors = {index: height(row.error) for index, row in enumerate(rows) if row.status == status}
        if errors:
            axes.scatter(list(errors), list(errors.values()), zorder=3, label=f"isolated: {status}", **style)

    _label_rows(axes, rows)
    axes.set(yscale="log", ylim=(bottom / 1.5, top * 1.5), xlim=(-1, len(rows)))
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _label_rows(axes: Any, rows: list[Row]) -> None:
    """Name evenly spaced rows along the axis. The first failure is always among them, and is marked."""
    first_failure = next((index for index, row in enumerate(rows) if row.status == "fail"), None)
    stride = math.ceil(len(rows) / _MAX_LABELS)
    ticks = range((first_failure or 0) % stride, len(rows), stride)
    labels = [rows[index].label.removeprefix("model.") for index in ticks]
    axes.set_xticks(ticks, labels, rotation=35, ha="right", rotation_mode="anchor", fontsize=7, parse_math=False)
    if first_failure is not None:
        axes.axvline(first_failure, color=_FAILURE_COLOR, linewidth=0.7, linestyle=":")
        axes.get_xticklabels()[ticks.index(first_failure)].set(color=_FAILURE_COLOR, fontweight="bold")
