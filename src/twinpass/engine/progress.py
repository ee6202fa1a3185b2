"""The progress bar of `generate`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .scheduling.request import Request

INTERVAL = 0.2  # seconds


@contextmanager
def progress_bar(requests: list[Request], shown: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The bar goes to standard error."""
    if not shown:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = "Generating", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    began = drawn = time.perf_counter()
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("", total=len(requests))

        def draw() -> None:
            nonlocal drawn
            drawn = time.perf_counter()
            tokens = sum(len(sample.tokens) - len(r.prompt) for r in requests for sample in r.samples)
            rate = f"{tokens / (drawn - began):,.0f} tok/s"
            bar.update(task, completed=sum(r.done for r in requests), description=rate, refresh=True)

        yield lambda: draw() if time.perf_counter() - drawn > INTERVAL else None
        draw()
