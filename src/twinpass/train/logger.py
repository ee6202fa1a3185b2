"""What a run shows and records of each step: a progress bar, `log.jsonl` and TensorBoard's curves."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .folder import TENSORBOARD_FOLDER, RunFolder
from .run_record import LOG_FILE
from .settings import Settings

logger = logging.getLogger(__name__)


class Record(NamedTuple):
    """The metrics of one step."""

    step: int  # from 1
    loss: float  # before the step
    grad_norm: float  # before clipping
    lr: float
    tokens_per_second: float
    held_out_loss: float | None = None  # after the step, if it was evaluated


@contextmanager
def open_logger(
    folder: RunFolder, settings: Settings, *, completed_steps: int, num_steps: int
) -> Iterator[Callable[[Record], None]]:
    """Yield a function that logs a step.

    An interrupted run may have logged steps beyond its last checkpoint, so all after `completed_steps` is dropped.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
    from torch.utils.tensorboard import SummaryWriter

    progress = Progress(
        "Training",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True, quiet=settings.quiet, highlight=False),
        redirect_stdout=False,
    )
    with (
        open(folder.path / LOG_FILE, "a+b", buffering=0) as log_file,
        SummaryWriter(
            folder.path / TENSORBOARD_FOLDER,
            purge_step=completed_steps + 1,
            flush_secs=10,
            filename_suffix=folder.curves_suffix,
        ) as tensorboard,
        progress,
    ):
        log_file.seek(0)
        kept_lines = log_file.read().splitlines(keepends=True)[:completed_steps]
        log_file.truncate(sum(len(line) for line in kept_lines))
        task = progress.add_task("", total=num_steps, completed=completed_steps)

        def log_step(record: Record) -> None:
            metrics = {name: value for name, value in record._asdict().items() if value is not None}
            log_file.write(json.dumps(metrics).encode() + b"\n")
            for name, value in metrics.items():
                if name != "step":
                    tensorboard.add_scalar(name, value, record.step)
            summary = f"loss {record.loss:.4f}, {record.tokens_per_second:,.0f} tok/s"
            progress.update(task, completed=record.step, description=summary)
            if record.held_out_loss is not None and not settings.quiet:
                logger.info("step %d: %s, held-out loss %.4f", record.step, summary, record.held_out_loss)
            if record.step % settings.save_every == 0:  # so that the curves reach as far as the checkpoint
                tensorboard.flush()

        yield log_step
