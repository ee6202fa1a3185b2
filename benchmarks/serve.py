"""The HTTP server against the same engine offline, and then a soak test of mixed, malformed and cancelled requests."""

import os
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
from typer import Option

from twinpass import LLM
from twinpass.children import Child
from twinpass.server import host
from twinpass.server.messages import ServerSettings

from .engine import add_rate_row, tokens_per_second, warm_engine
from .models import Workload, many_requests
from .report import MarkdownTable, print_machine, require_gpu

SOAK_REQUESTS = 2000


def serve(repeats: Annotated[int, Option(min=1, help="Runs behind each median.")] = 3) -> None:
    """Measure the HTTP server against the offline engine."""
    require_gpu()
    with tempfile.TemporaryDirectory() as scratch, warm_engine(Path(scratch), "0.6B") as llm:
        measure(llm, many_requests(), repeats, SOAK_REQUESTS)


def measure(llm: LLM, workload: Workload, repeats: int, soak_requests: int) -> None:
    """Run the workload offline, then with a streaming client for each request, and then run the soak test.

    The server takes the main thread, as in `twinpass serve`. A second thread directs the clients' process, and stops
    the server with SIGTERM when it is done.
    """
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    port = listener.getsockname()[1]
    clients = Child("benchmarks.clients")
    clients.send((port, "model"))
    offline_rate = median(tokens_per_second(llm, workload) for _ in range(repeats))

    def call_clients(method: str, *args: Any) -> Any:
        clients.send((method, *args))
        return clients.receive()

    def measure_streaming() -> None:
        call_clients("stream_all", [[1, 2, 3]] * 4, [4] * 4)  # warm-up
        rates = []
        first_token_seconds = []
        for _ in range(repeats):
            llm.reset_prefix_cache()
            seconds, waits = call_clients("stream_all", workload.prompts, workload.output_lengths)
            rates.append(sum(workload.output_lengths) / seconds)
            first_token_seconds += waits
        print_machine()
        table = MarkdownTable("Workload", "Over HTTP", "Range", "Against", "Ratio")
        add_rate_row(table, f"{len(workload.prompts)} streaming clients", rates, "offline", offline_rate)
        median_ms, p99_ms = np.percentile(first_token_seconds, [50, 99]) * 1e3
        print(f"\nTime to first token: median {median_ms:,.0f} ms, 99th percentile {p99_ms:,.0f} ms.")

    def soak() -> None:
        outcomes = call_clients("soak", soak_requests)
        summary = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
        pages_held = call_clients("pages_held")
        print(f"Of {soak_requests:,} mixed requests: {summary}. KV pages held afterwards: {pages_held:g}.")

    def direct_clients() -> None:
        try:
            measure_streaming()
            soak()
        finally:
            clients.kill()
            os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        directing = pool.submit(direct_clients)
        host.serve(llm, listener, ServerSettings("model"))
        directing.result()
