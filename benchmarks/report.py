"""What all commands share: checking their arguments, and printing the machine and a table of results."""

import os
import platform
from collections.abc import Collection, Sequence
from importlib.metadata import version

import torch
from typer import BadParameter


def choose_workloads(names: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """Return the named workloads in the order of `known`, or all of them if none is named."""
    unknown = sorted(set(names or ()) - set(known))
    if unknown:
        raise BadParameter(f"there is no workload {', '.join(unknown)}; choose among {', '.join(known)}")
    return [name for name in known if not names or name in names]


def require_gpu() -> None:
    """End the command with a usage error unless there is a CUDA GPU."""
    if not torch.cuda.is_available():
        raise BadParameter("this needs a GPU")


def print_machine(peer_packages: Sequence[str] = ()) -> None:
    """Print the GPU, the CPU cores and the versions of the packages that the figures depend on."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    packages = ["torch", "triton", "transformers", *peer_packages]
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    print(f"{gpu}; {os.cpu_count()} {platform.machine()} cores; {versions}\n")


class MarkdownTable:
    """A table that is printed row by row, so that a run that is cut short still shows what it has measured."""

    def __init__(self, *header: str) -> None:
        self.columns = len(header)
        self.add_row(*header)
        self.add_row(*["---"] * self.columns)

    def add_row(self, *cells: str) -> None:
        """Print a row. Cells that are missing at its end are left blank."""
        assert len(cells) <= self.columns
        blanks = [""] * (self.columns - len(cells))
        print("|", " | ".join([*cells, *blanks]), "|", flush=True)


def format_figure(value: float) -> str:
    """Format a figure with one decimal below 100, and with none from there on."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def format_range(runs: Sequence[float]) -> str:
    """Format the lowest and the highest figure of several runs."""
    return f"{format_figure(min(runs))} to {format_figure(max(runs))}"
