"""What a run shows and records of each step: a progress bar, `log.jsonl` and TensorBoard's curves."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

from .display import escape
from .folder import RunFolder
from .run_record import LOG_FILE
from .settings import Settings

logger = logging.getLogger(__name__)

RecordType = TypeVar("RecordType")


class Record(NamedTuple):
    """The metrics of one step."""

    step: int  # from 1
    loss: float  # before the step
    grad_norm: float  # before clipping
    lr: float
    tokens_per_second: float
    held_out_loss: float | None = None  # after the step, if it was evaluated


@dataclass(frozen=True, kw_only=True)
class StepReport(Generic[RecordType]):
    """All that a step of any kind of run hands to the logger and the saver."""

    step: int  # from 1
    record: RecordType  # what the run returns of this step
    metrics: Mapping[str, float | None]  # for the log and the curves, which leave out what is None
    summary: str  # a few words beside the progress bar
    cursor: dict[str, Any]  # the place in the data where the next step begins
    held_out_loss: float | None = None
    held_out_reward: float | None = None
    optimiser_steps: int | None = None  # since the run began, if they are not one to a step
    texts: Mapping[str, str] = field(default_factory=dict)  # for TensorBoard's page of texts, by their titles


@dataclass(frozen=True)
class Evaluation:
    """What the weights after a step of RL get on the held-out prompts."""

    held_out_reward: float | None  # None if no reward gave a number
    metrics: Mapping[str, float]  # for the log and the curves
    texts: Mapping[str, str]  # for TensorBoard's page of texts, by their titles


@contextmanager
def open_logger(
    folder: RunFolder,
    settings: Settings,
    *,
    completed_steps: int,
    num_steps: int,
    late_evaluation: Evaluation | None = None,
) -> Iterator[Callable[[StepReport[Any]], None]]:
    """Yield a function that logs a step.

    An interrupted run may have logged steps beyond its last checkpoint, so all after `completed_steps` is dropped.
    A `late_evaluation` is added to what has been logged of the last completed step.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    progress = Progress(
        "Training",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True, quiet=settings.quiet, highlight=False),
        redirect_stdout=False,
    )
    with ExitStack() as files, progress:
        with folder.explaining_write_errors("the log"):
            log_file = files.enter_context(open(folder.path / LOG_FILE, "a+b", buffering=0))
            _drop_later_steps(log_file, completed_steps)
            curves = _Curves(files.enter_context(open(folder.new_curves_file(), "xb", buffering=0)), completed_steps)
            if late_evaluation is not None:
                _add_to_last_step(log_file, completed_steps, late_evaluation.metrics)
                curves.add(completed_steps, late_evaluation.metrics)
                for title, text in late_evaluation.texts.items():
                    curves.add_text(completed_steps, title, text)
        task = progress.add_task("", total=num_steps, completed=completed_steps)

        def log_step(report: StepReport[Any]) -> None:
            metrics = {name: value for name, value in report.metrics.items() if value is not None}
            with folder.explaining_write_errors("the log"):
                log_file.write(json.dumps({"step": report.step} | metrics).encode() + b"\n")
                curves.add(report.step, metrics)
                for title, text in report.texts.items():
                    curves.add_text(report.step, title, text)
            progress.update(task, completed=report.step, description=report.summary)
            for name, result in (("loss", report.held_out_loss), ("reward", report.held_out_reward)):
                if result is not None and not settings.quiet:
                    logger.info("step %d: %s, held-out %s %.4f", report.step, report.summary, name, result)

        yield log_step


def _drop_later_steps(log_file: BinaryIO, completed_steps: int) -> None:
    """Cut the log after its last whole line of a completed step. The user may have removed earlier lines."""
    log_file.seek(0)
    lines = log_file.read().splitlines(keepends=True)
    while lines:
        with suppress(ValueError, KeyError, TypeError):  # a kill or a full disk has damaged the line
            if lines[-1].endswith(b"\n") and json.loads(lines[-1])["step"] <= completed_steps:
                break
        lines.pop()
    log_file.truncate(sum(map(len, lines)))


def _add_to_last_step(log_file: BinaryIO, step: int, metrics: Mapping[str, float]) -> None:
    """Add metrics to the line of a step, after which the log has been cut. The user may have removed that line."""
    log_file.seek(0)
    lines = log_file.read().splitlines(keepends=True)
    entry = {"step": step}
    if lines and json.loads(lines[-1])["step"] == step:
        entry = json.loads(lines.pop())
        log_file.truncate(sum(map(len, lines)))
    log_file.write(json.dumps({**entry, **metrics}).encode() + b"\n")


class _Curves:
    """An event file of TensorBoard's. torch's `SummaryWriter` would meet a full disk in a thread, with a traceback."""

    def __init__(self, file: BinaryIO, completed_steps: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_class = Event
        self._writer = RecordWriter(file)
        self._write(file_version="brain.Event:2")
        # At the start of a session, TensorBoard drops what earlier files hold from that step on.
        self._write(step=completed_steps + 1, session_log={"status": "START"})

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add a point to the curve of each metric."""
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write(step=step, summary={"value": values})

    def add_text(self, step: int, title: str, text: str) -> None:
        """Add a text that TensorBoard shows letter for letter."""
        tensor = {"dtype": "DT_STRING", "string_val": [_as_code_block(text).encode(errors="backslashreplace")]}
        value = {"tag": title, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}
        self._write(step=step, summary={"value": [value]})

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._event_class(wall_time=time.time(), **fields).SerializeToString())


def _as_code_block(text: str) -> str:
    """Fence a text for TensorBoard, which reads Markdown and would otherwise fetch an image that a sample names."""
    # The renderer drops some control characters, which could join short runs of backticks into a closing fence.
    text = escape(text)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text}\n{fence}"
