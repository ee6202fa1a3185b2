"""E1 over HTTP beside E1 offline, on one engine, and then a soak."""

import os
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import torch
from typer import BadParameter, Option

from twinpass import LLM
from twinpass.children import Child
from twinpass.server import host
from twinpass.server.messages import Settings

from .engine import tokens_per_second, warm_engine
from .models import Workload, many_requests
from .report import Row, print_cells, print_header, verdict

BAR, SOAK = 0.8, 2000


def serve(repeats: Annotated[int, Option(min=1, help="Runs behind each median.")] = 3) -> None:
    """Measure the server against the offline engine."""
    if not torch.cuda.is_available():
        raise BadParameter("this needs a GPU")
    with tempfile.TemporaryDirectory() as scratch, warm_engine(Path(scratch), "0.6B") as llm:
        measure(llm, many_requests(), repeats, SOAK)


def measure(llm: LLM, workload: Workload, repeats: int, soak: int) -> None:
    listener, clients = socket.create_server(("127.0.0.1", 0), backlog=2048), Child("benchmarks.clients")
    clients.send((listener.getsockname()[1], "model"))
    offline = median(tokens_per_second(llm, workload) for _ in range(repeats))

    def ask(*call: Any) -> Any:
        clients.send(call)
        return clients.receive()

    def drive() -> None:
        try:
            ask("stream_all", [[1, 2, 3]] * 4, [4] * 4)
            rates, waits = [], []
            for _ in range(repeats):
                llm.reset_prefix_cache()
                seconds, firsts = ask("stream_all", *workload)
                rates.append(sum(workload.lengths) / seconds)
                waits += firsts
            print_header()
            what = f"E1 from {len(workload.prompts)} streaming clients, against offline"
            print_cells(Row("S1", what, "tok/s", rates, offline, None, BAR * offline).cells())
            middle, slow = np.percentile(waits, [50, 99]) * 1e3
            print(f"\nTime to first token: median {middle:,.0f} ms, 99th percentile {slow:,.0f} ms.")
            ends = ", ".join(f"{count:,} {end}" for end, count in ask("soak", soak).items())
            held = ask("pages_held")
            print(f"Of {soak:,} mixed requests: {ends}. Pages held afterwards: {held:g}; {verdict('bar 0', not held)}.")
        finally:
            clients.kill()
            os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        driven = pool.submit(drive)
        host.serve(llm, listener, Settings("model"))
        driven.result()
