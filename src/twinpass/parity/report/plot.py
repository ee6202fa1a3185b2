"""Error against budget by layer, with a panel for each phase."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

if TYPE_CHECKING:
    from .report import Report, Row

_LABELS = 24  # at most, along an axis
_MARKS = {"ok": ("o", "#1f6fb2", 12), "flip": ("D", "#e69f00", 26), "fail": ("X", "#d62728", 70)}


def draw(report: "Report") -> Figure:
    phases = list(dict.fromkeys(row.phase for row in report.rows))
    figure = Figure(figsize=(11, 0.7 + 3.9 * len(phases)), layout="constrained")
    figure.suptitle(textwrap.fill(report.verdict, 125), fontsize=10, parse_math=False)
    for axes, phase in zip(figure.subplots(len(phases), squeeze=False)[:, 0], phases, strict=True):
        _panel(axes, [row for row in report.rows if row.phase == phase])
        axes.set_ylabel(f"{phase}: relative error")
    return figure


def _panel(axes: Any, rows: "list[Row]") -> None:
    figures = [x for row in rows for x in (row.error, row.budget, row.accumulated) if x and math.isfinite(x)]
    low, high = min(figures, default=1e-7) / 2, max(figures, default=1) * 3
    places = range(len(rows))

    def height(value: float) -> float:  # an exact result sits on the floor, a NaN at the top
        return max(value, low) if math.isfinite(value) else high

    budgets = [height(row.budget) if math.isfinite(row.budget) else low for row in rows]
    edges = [place - 0.5 for place in range(len(rows) + 1)]
    axes.stairs(budgets, edges, baseline=low / 2, fill=True, color="#d5ead5", label="isolated: budget")
    if totals := [(at, height(row.accumulated)) for at, row in enumerate(rows) if row.accumulated is not None]:
        axes.plot(*zip(*totals, strict=True), color="0.55", linewidth=0.9, label="accumulated")
    for status, (marker, color, size) in _MARKS.items():
        if marks := [(at, height(row.error)) for at, row in enumerate(rows) if row.status == status]:
            axes.scatter(*zip(*marks, strict=True), size, color, marker=marker, zorder=3, label=f"isolated: {status}")
    failed = next((at for at in places if rows[at].status == "fail"), None)
    stride = math.ceil(len(rows) / _LABELS)
    ticks = places[(failed or 0) % stride :: stride]
    labels = [rows[at].label.removeprefix("model.") for at in ticks]
    axes.set_xticks(ticks, labels, rotation=35, ha="right", rotation_mode="anchor", fontsize=7, parse_math=False)
    if failed is not None:
        axes.axvline(failed, color=_MARKS["fail"][1], linewidth=0.7, linestyle=":")
        axes.get_xticklabels()[ticks.index(failed)].set(color=_MARKS["fail"][1], fontweight="bold")
    axes.set(yscale="log", ylim=(low / 1.5, high * 1.5), xlim=(-1, len(rows)))
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
