"""The table that a benchmark prints."""

import os
import platform
from importlib.metadata import version
from statistics import median
from typing import NamedTuple

import torch


class Row(NamedTuple):
    name: str
    what: str
    unit: str
    runs: list[float]
    peer: float | None
    floor: float | None
    bar: float

    @property
    def ours(self) -> float:
        return median(self.runs)

    def cells(self) -> list[str]:
        def number(value: float | None) -> str:
            return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"

        def ratio(other: float | None) -> float | None:
            return None if other is None else other / self.ours if self.unit == "s" else self.ours / other

        over_peer, of_floor, met = ratio(self.peer), ratio(self.floor), (ratio(self.bar) or 0) >= 1
        return [
            *(self.name, self.what, f"{number(self.ours)} {self.unit}"),
            f"{number(min(self.runs))} to {number(max(self.runs))}",
            *(number(self.peer), "" if over_peer is None else f"{over_peer:.2f}x"),
            *(number(self.floor), "" if of_floor is None else f"{of_floor:.0%}"),
            verdict(number(self.bar), met),
        ]


def verdict(bar: str, met: bool) -> str:
    return f"{bar} {'met' if met else 'MISSED'}"


def print_machine(*more: str) -> None:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    packages = ", ".join([*(f"{name} {version(name)}" for name in ("torch", "triton", "transformers")), *more])
    print(f"{gpu}; {os.cpu_count()} {platform.machine()} cores; {packages}\n")


def print_header() -> None:
    print_machine()
    print_cells(["#", "Workload", "Ours", "Range", "Peer", "Ratio", "Floor", "Of floor", "Bar"])
    print_cells(["---"] * 9)


def print_cells(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)
