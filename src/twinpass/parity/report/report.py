"""What a check found, as text, HTML, JSON and a plot."""

import dataclasses
import html
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

from ..alignment.errors import Measure

FORMAT_VERSION = 1
PLOTS = (".png", ".svg")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Row:
    """One call of a layer in one direction, one parameter or one kernel case. Errors are relative."""

    name: str
    phase: str
    status: Literal["ok", "flip", "fail"]
    error: float  # of the layer by itself; NaN if there was nothing to measure
    budget: float
    reason: str = ""
    accumulated: float | None = None  # with the errors of the layers before it
    accumulated_budget: float | None = None
    call: int = 0

    @classmethod
    def of(cls, name: str, phase: str, measure: Measure, total: Measure | None = None, call: int = 0) -> "Row":
        status: Literal["ok", "flip", "fail"] = "fail" if measure.reason else "flip" if measure.flips else "ok"
        reason = f"a near-tie went the other way (rows: {measure.flips})" if status == "flip" else measure.reason
        accumulated, its_budget = (None, None) if total is None else (total.error, total.budget)
        return cls(name, phase, status, measure.error, measure.budget, reason, accumulated, its_budget, call)

    @classmethod
    def failure(cls, name: str, phase: str, reason: str) -> "Row":
        return cls.of(name, phase, Measure.failure(reason))

    @property
    def ratio(self) -> float:
        """Error over budget."""
        return Measure(self.error, self.budget).ratio

    @property
    def label(self) -> str:
        return f"{self.name} (call {self.call + 1})" if self.call else self.name


@dataclass(repr=False)
class Report:
    title: str
    rows: list[Row]  # in the order of execution, so the first that fails is the cause
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rows = self.rows or [Row.failure("(root)", "forward", "nothing was compared")]

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.status == "fail"]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def first_failure(self) -> str | None:
        return next((row.name for row in self.failures), None)

    @property
    def verdict(self) -> str:
        """One line."""
        if self.failures:
            row = self.failures[0]
            figures = f"; error {row.error:.1e}, budget {row.budget:.1e}" if math.isfinite(row.ratio) else ""
            count = f"{len(self.failures)} of {len(self.rows)} checks fail"
            return f"FAIL ({self.title}): first at {row.label}, {row.phase}: {row.reason}{figures}; {count}"
        judged = [row for row in self.rows if row.status == "ok" or row.ratio <= 1] or self.rows
        closest, flips = max(judged, key=lambda row: row.ratio), sum(row.status == "flip" for row in self.rows)
        count = f"{len(self.rows)} checks" + f", {flips} with flips" * bool(flips)
        return f"PASS ({self.title}): {count}; the closest is {closest.label} at {closest.ratio:.0%} of its budget"

    def raise_if_failed(self) -> None:
        if not self.passed:
            raise AssertionError(self.table(most=10))

    def table(self, most: int | None = None) -> str:
        """Markdown, ending in the verdict. With `most`: the first failures, filled up with the closest other rows."""
        ranked = sorted(range(len(self.rows)), key=lambda i: _urgency(self.rows[i]))
        cells = self._cells(self.rows[index] for index in sorted(ranked[:most]))
        cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in cells]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        widths[-1] = len(cells[0][-1])  # one long reason should not widen every line
        cells.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]
        hidden = [f"{len(self.rows) - most} more rows are not shown."] if most and most < len(self.rows) else []
        return "\n".join([*lines, "", *hidden, *self.notes, self.verdict])

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write JSON or a plot, as the suffix says: .json, .png or .svg."""
        path = check_destination(file, (".json", *PLOTS))
        if path.suffix.lower() in PLOTS:
            from .plot import draw

            draw(self).savefig(path, dpi=150)
        else:
            path.write_text(self.to_json(), encoding="utf-8")

    def to_json(self) -> str:
        """Figures that are not finite become null."""
        rows = [
            {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in items}
            for items in (dataclasses.asdict(row).items() for row in self.rows)
        ]
        summary = {name: getattr(self, name) for name in ("title", "passed", "first_failure", "verdict", "notes")}
        return json.dumps({"format_version": FORMAT_VERSION, **summary, "rows": rows}, indent=1) + "\n"

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return self.table(most=10)

    def __bool__(self) -> bool:
        return self.passed  # else `assert align(...)` could never fail

    def _repr_html_(self) -> str:
        head, *body = self._cells(self.rows)
        lines = ["<tr>" + "".join(f"<th>{cell}</th>" for cell in head) + "</tr>"]
        for row, cells in zip(self.rows, body, strict=True):
            tint = {"ok": "", "flip": ";background:#fa03", "fail": ";background:#f003"}[row.status]
            own = "".join(f'<td style="text-align:left{tint}">{html.escape(cell)}</td>' for cell in cells)
            lines.append(f"<tr>{own}</tr>")
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        table = f'<div style="max-height:30em;overflow:auto"><table>{"".join(lines)}</table></div>'
        return f"<p><b>{html.escape(self.verdict)}</b></p>{notes}{table}"

    def _cells(self, rows: Iterable[Row]) -> list[list[str]]:
        totals = any(row.accumulated is not None for row in self.rows)
        lines = [["name", "phase", "error", "budget", *["accumulated"] * totals, "status"]]
        for row in rows:
            figures = (row.error, row.budget, *[row.accumulated] * totals)
            texts = ["" if figure is None or math.isnan(figure) else f"{figure:.1e}" for figure in figures]
            status = "FAIL" if row.status == "fail" else row.status
            lines.append([row.label, row.phase, *texts, f"{status}: {row.reason}" if row.reason else status])
        return lines


def _urgency(row: Row) -> tuple[int, float]:
    return (0, 0) if row.status == "fail" else (1 + (row.status == "ok"), -row.ratio)


def check_destination(file: str | os.PathLike[str], suffixes: tuple[str, ...]) -> Path:
    """Commands call this before their work, so that a result is not lost to a typing mistake."""
    path = Path(file).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{file} must end in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir():
        raise FileNotFoundError(f"{file} cannot be written: give a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"{file} cannot be written: permission denied")
    if path.suffix.lower() in PLOTS and find_spec("matplotlib") is None:
        raise ValueError("plots need matplotlib; run pip install 'twinpass[plot]'")
    return path
