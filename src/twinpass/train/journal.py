"""What a run shows and records: a progress bar, `log.jsonl` and TensorBoard's curves."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .folder import CURVES, LOG
from .settings import Settings


class Record(NamedTuple):
    step: int  # from 1
    loss: float  # before the step
    grad_norm: float
    lr: float
    tokens_per_second: float
    held_out_loss: float | None = None  # after the step


@contextmanager
def journal(out: Path, done: int, settings: Settings) -> Iterator[Callable[[Record], None]]:
    """Drops what was recorded after step `done`."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
    from torch.utils.tensorboard import SummaryWriter

    columns = "Training", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=Console(stderr=True, quiet=settings.quiet, highlight=False), redirect_stdout=False)
    with (
        open(out / LOG, "a+b", buffering=0) as log,
        SummaryWriter(out / CURVES, purge_step=done + 1, flush_secs=10) as curves,
        bar,
    ):
        log.seek(0)
        log.truncate(sum(map(len, log.read().splitlines(True)[:done])))
        task = bar.add_task("", total=settings.steps, completed=done)

        def write(record: Record) -> None:
            values = {name: value for name, value in record._asdict().items() if value is not None}
            log.write(json.dumps(values).encode() + b"\n")
            for name in values.keys() - {"step"}:
                curves.add_scalar(name, values[name], record.step)
            shown = f"loss {record.loss:.4f}, {record.tokens_per_second:,.0f} tok/s"
            bar.update(task, completed=record.step, description=shown)
            if record.held_out_loss is not None:
                bar.console.print(f"step {record.step}: {shown}, held-out loss {record.held_out_loss:.4f}")
            if record.step % settings.save_every == 0:
                curves.flush()

        yield write
