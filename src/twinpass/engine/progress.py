"""The progress bar of `generate`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .scheduling.request import Request

REDRAW_SECONDS = 0.2


@contextmanager
def progress_bar(requests: list[Request], shown: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. The bar goes to standard error."""
    if not shown:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = "Generating", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    start_time = time.perf_counter()
    last_redraw = start_time
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("", total=len(requests))

        def redraw() -> None:
            nonlocal last_redraw
            last_redraw = time.perf_counter()
            rate = sum(map(_count_generated_tokens, requests)) / (last_redraw - start_time)
            num_done = sum(request.done for request in requests)
            bar.update(task, completed=num_done, description=f"{rate:,.0f} tok/s", refresh=True)

        def redraw_if_due() -> None:
            if time.perf_counter() - last_redraw > REDRAW_SECONDS:
                redraw()

        yield redraw_if_due
        redraw()


def _count_generated_tokens(request: Request) -> int:
    return sum(len(sequence.token_ids) - len(request.prompt) for sequence in request.sequences)
