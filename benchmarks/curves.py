"""The loss curves of the Triton and torch back ends, for each shipped config."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
import torch
from typer import BadParameter, Option

from twinpass.train import CONFIGS, Record, train

from .report import print_cells, print_machine

BACKENDS, STEPS, WINDOW = ("triton", "torch"), 200, 20


def curves(plot: Annotated[Path | None, Option(help="Draw the curves into this file.")] = None) -> None:
    """Pretrain each config on Python's manual with both back ends, from the same weights and batches."""
    if not torch.cuda.is_available():
        raise BadParameter("this needs a GPU")
    runs, context = [(name, backend) for name in CONFIGS for backend in BACKENDS], multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(runs), context) as pool:
        records = dict(zip(runs, pool.map(_run, runs), strict=True))
    print_machine()
    print_cells(["Config", "First loss", "Last held-out loss: Triton", "torch", f"Largest gap of {WINDOW}-step means"])
    print_cells(["---"] * 5)
    for name in CONFIGS:
        ours, twins = (np.reshape([own.loss for own in records[name, backend]], (-1, WINDOW)) for backend in BACKENDS)
        last = [f"{records[name, backend][-1].held_out_loss:.3f}" for backend in BACKENDS]
        print_cells([name, f"{ours[0, 0]:.3f}", *last, f"{abs(ours.mean(1) / twins.mean(1) - 1).max():.2%}"])
    if plot is not None:
        _draw(records, plot)


def _run(run: tuple[str, str]) -> list[Record]:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "manual.txt")
        data.write_text("\n".join(" ".join(topic.split()) for topic in topics.values()), "utf-8")
        return train(run[0], data, Path(scratch, "run"), STEPS, backend=run[1], held_out=0.05, quiet=True)


def _draw(records: dict[tuple[str, str], list[Record]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 3), layout="constrained")
    for name, axes in zip(CONFIGS, figure.subplots(1, len(CONFIGS), sharey=True), strict=True):
        for backend, width in zip(BACKENDS, (2.2, 0.8), strict=True):
            axes.plot(*np.array([own[:2] for own in records[name, backend]]).T, linewidth=width, label=backend)
        axes.set(title=name, xlabel="step")
    figure.axes[0].set_ylabel("loss, nats a byte")
    figure.axes[0].legend()
    figure.savefig(file, dpi=90)
