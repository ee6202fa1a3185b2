"""`Report`: the rows of a check, as text, HTML, JSON or a plot."""

import dataclasses
import html
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .plot import save_plot
from .rows import ROOT, Row

FORMAT_VERSION = 1  # of the JSON
PLOT_SUFFIXES = (".png", ".svg")

_SHORT_TABLE_ROWS = 10
_HTML_CELL_STYLES = {
    "ok": "text-align:left",
    "flip": "text-align:left;background:#fa03",
    "fail": "text-align:left;background:#f003",
}


@dataclass(repr=False)
class Report:
    """What a check found. It is true if the check passed, and a report without rows fails."""

    title: str
    rows: list[Row]  # in the order of execution, so the first that fails is the cause
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rows = self.rows or [Row.failure(ROOT, "forward", "nothing was compared")]

    @property
    def failures(self) -> list[Row]:
        """The rows that fail, in order."""
        return [row for row in self.rows if row.status == "fail"]

    @property
    def passed(self) -> bool:
        """Whether no row fails."""
        return not self.failures

    @property
    def first_failure(self) -> str | None:
        """The name of the first row that fails, or None."""
        return next((row.name for row in self.failures), None)

    @property
    def verdict(self) -> str:
        """One line that names the first failure or, if there is none, the row that comes closest to its budget."""
        if self.failures:
            first = self.failures[0]
            cause = f"first at {first.label}, {first.phase}: {first.reason}"
            if math.isfinite(first.ratio):
                cause += f"; error {first.error:.1e}, budget {first.budget:.1e}"
            return f"FAIL ({self.title}): {cause}; {len(self.failures)} of {len(self.rows)} checks fail"

        # A flip may pass with an error over its budget, which says nothing about how close the check was.
        within_budget = [row for row in self.rows if row.status == "ok" or row.ratio <= 1]
        closest = max(within_budget or self.rows, key=lambda row: row.ratio)
        counts = f"{len(self.rows)} checks"
        num_flips = sum(row.status == "flip" for row in self.rows)
        if num_flips:
            counts += f", {num_flips} with flips"
        return f"PASS ({self.title}): {counts}; the closest is {closest.label} at {closest.ratio:.0%} of its budget"

    def raise_if_failed(self) -> None:
        """Raise an AssertionError with a short table if any row fails."""
        if not self.passed:
            raise AssertionError(self.table(most=_SHORT_TABLE_ROWS))

    def table(self, most: int | None = None) -> str:
        """Return a Markdown table, followed by the notes and the verdict.

        `most` limits the rows to the first failures, filled up with the flips and then the rows closest to failing.
        """
        by_importance = sorted(range(len(self.rows)), key=lambda index: _importance(self.rows[index]))
        shown_rows = [self.rows[index] for index in sorted(by_importance[:most])]
        lines = [*_markdown_table(self._cells(shown_rows)), ""]
        if most and most < len(self.rows):
            lines.append(f"{len(self.rows) - most} more rows are not shown.")
        return "\n".join([*lines, *self.notes, self.verdict])

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write JSON or a plot, as the suffix says: .json, .png or .svg."""
        path = check_destination(file, (".json", *PLOT_SUFFIXES))
        if path.suffix.lower() in PLOT_SUFFIXES:
            save_plot(self.rows, self.verdict, path)
        else:
            path.write_text(self.to_json(), encoding="utf-8")

    def to_json(self) -> str:
        """Return the report as strict JSON, in which figures that are not finite are null."""
        rows = [{key: _finite_or_none(value) for key, value in dataclasses.asdict(row).items()} for row in self.rows]
        document = {
            "format_version": FORMAT_VERSION,
            "title": self.title,
            "passed": self.passed,
            "first_failure": self.first_failure,
            "verdict": self.verdict,
            "notes": self.notes,
            "rows": rows,
        }
        return json.dumps(document, indent=1) + "\n"

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return self.table(most=_SHORT_TABLE_ROWS)

    def __bool__(self) -> bool:
        return self.passed  # else `assert align(...)` could never fail

    def _repr_html_(self) -> str:
        """Return the report as a notebook shows it."""
        header, *body = self._cells(self.rows)
        lines = ["".join(f"<th>{cell}</th>" for cell in header)]
        for row, cells in zip(self.rows, body, strict=True):
            style = _HTML_CELL_STYLES[row.status]
            lines.append("".join(f'<td style="{style}">{html.escape(cell)}</td>' for cell in cells))
        table_rows = "".join(f"<tr>{line}</tr>" for line in lines)
        table = f'<div style="max-height:30em;overflow:auto"><table>{table_rows}</table></div>'
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<p><b>{html.escape(self.verdict)}</b></p>{notes}{table}"

    def _cells(self, rows: Iterable[Row]) -> list[list[str]]:
        """Return the text of a table's cells: the header, and then a line for each of `rows`."""
        figure_columns = ["error", "budget"]
        if any(row.accumulated is not None for row in self.rows):
            figure_columns.append("accumulated")
        lines = [["name", "phase", *figure_columns, "status"]]
        for row in rows:
            figures = [_format_figure(getattr(row, column)) for column in figure_columns]
            status = "FAIL" if row.status == "fail" else row.status
            lines.append([row.label, row.phase, *figures, f"{status}: {row.reason}" if row.reason else status])
        return lines


def check_destination(file: str | os.PathLike[str], suffixes: tuple[str, ...]) -> Path:
    """Return the path of a file that a report can be saved to, or raise with the reason why it cannot.

    The commands call this before their work, so that a result is not lost to a typing mistake.
    """
    path = Path(file).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{file} must end in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir():
        raise FileNotFoundError(f"{file} cannot be written: give a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"{file} cannot be written: permission denied")
    if path.suffix.lower() in PLOT_SUFFIXES and find_spec("matplotlib") is None:
        raise ValueError("plots need matplotlib; run pip install matplotlib")
    return path


def _importance(row: Row) -> tuple[int, float]:
    """Return a sort key: failures first and in their order, then flips, then the rest, each by how close to failing."""
    if row.status == "fail":
        return 0, 0
    return (2 if row.status == "ok" else 1), -row.ratio


def _markdown_table(cells: list[list[str]]) -> list[str]:
    """Return the lines of a Markdown table whose header is the first line of `cells`."""
    header, *body = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in cells]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    widths[-1] = len(header[-1])  # one long reason should not widen every line
    separator = ["-" * width for width in widths]
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in (header, separator, *body)]


def _format_figure(figure: float | None) -> str:
    return "" if figure is None or math.isnan(figure) else f"{figure:.1e}"


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
