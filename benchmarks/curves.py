"""The loss curves of the Triton and torch back ends, for each config that ships with the trainer."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
from typer import Option

from twinpass.train import CONFIGS, Record, train

from .report import MarkdownTable, print_machine, require_gpu

BACKENDS = ("triton", "torch")
LINE_WIDTHS = {"triton": 2.2, "torch": 0.8}  # The thin line stays visible where it lies on the thick one.
STEPS = 200
WINDOW = 20  # steps in each mean that is compared

RecordsByRun = dict[tuple[str, str], list[Record]]  # by config and back end


def curves(plot: Annotated[Path | None, Option(help="Draw the curves into this file.")] = None) -> None:
    """Pretrain each config on Python's manual with both back ends, from the same weights and batches."""
    require_gpu()
    runs = [(config, backend) for config in CONFIGS for backend in BACKENDS]
    with ProcessPoolExecutor(len(runs), multiprocessing.get_context("spawn")) as pool:
        futures = {run: pool.submit(_pretrain, *run) for run in runs}
        records = {run: future.result() for run, future in futures.items()}

    print_machine()
    table = MarkdownTable(
        "Config", "First loss", "Last held-out loss: Triton", "torch", f"Largest gap of {WINDOW}-step means"
    )
    for config in CONFIGS:
        on_triton = records[config, "triton"]
        on_torch = records[config, "torch"]
        gaps = abs(_window_means(on_triton) / _window_means(on_torch) - 1)
        table.add_row(
            config,
            f"{on_triton[0].loss:.3f}",
            f"{on_triton[-1].held_out_loss:.3f}",
            f"{on_torch[-1].held_out_loss:.3f}",
            f"{gaps.max():.2%}",
        )
    if plot is not None:
        _plot(records, plot)


def _pretrain(config: str, backend: str) -> list[Record]:
    """Train a config on the reference manual that ships with Python, one topic a record."""
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "manual.txt")
        data.write_text("\n".join(" ".join(topic.split()) for topic in topics.values()), "utf-8")
        return train(config, data, Path(scratch, "run"), STEPS, backend=backend, held_out=0.05, quiet=True)


def _window_means(records: list[Record]) -> np.ndarray:
    """Return the mean loss of each run of `WINDOW` steps."""
    return np.reshape([record.loss for record in records], (-1, WINDOW)).mean(1)


def _plot(records: RecordsByRun, file: Path) -> None:
    """Draw a panel for each config, with a line for each back end."""
    from matplotlib.figure import Figure

    figure = Figure((12, 3), layout="constrained")
    for config, axes in zip(CONFIGS, figure.subplots(1, len(CONFIGS), sharey=True), strict=True):
        for backend in BACKENDS:
            steps = [record.step for record in records[config, backend]]
            losses = [record.loss for record in records[config, backend]]
            axes.plot(steps, losses, linewidth=LINE_WIDTHS[backend], label=backend)
        axes.set(title=config, xlabel="step")
    figure.axes[0].set_ylabel("loss, nats a byte")
    figure.axes[0].legend()
    figure.savefig(file, dpi=90)
