"""Measuring one step on the GPU: its time, its memory, and how the time divides among its kernels."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

TimedStep = Callable[[], Any]

CUBLAS_KERNEL_PREFIXES = ("nvjet", "sm90_xmma")
LONG_GAP_NS = 20_000


def milliseconds(step: TimedStep) -> float:
    """Return the step's median time over 300 ms of runs, with the L2 cache flushed before each."""
    from triton.testing import do_bench

    for _ in range(3):
        step()
    return float(do_bench(step, warmup=50, rep=300, return_mode="median"))


def peak_mib(step: TimedStep) -> float:
    """Return the most GPU memory that the step holds at once, above what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def time_and_memory(step: TimedStep) -> str:
    """Measure the step, and return its time and peak memory as a table cell."""
    return f"{milliseconds(step):.2f} ms, {peak_mib(step):,.0f} MiB"


def times_on_calling_thread(steps: Sequence[TimedStep]) -> list[str]:
    """Time each step with its backward pass on the calling thread, and return the times as table cells.

    By default torch hands the backward pass to another thread, which can double the host's time for a short step.
    """
    with torch.autograd.set_multithreading_enabled(False):
        return [f"{milliseconds(step):.2f} ms" for step in steps]


def forward_and_backward_steps(inputs: list[Tensor], forwards: Sequence[Callable[..., Tensor]]) -> list[TimedStep]:
    """Make a step of each forward function, which returns its output and then the gradient of each input.

    All steps share the inputs and a random grad_output. An output must have the shape of the first input.
    """
    leaves = [tensor.requires_grad_() for tensor in inputs]
    grad_output = torch.randn_like(inputs[0])

    def make_step(forward: Callable[..., Tensor]) -> TimedStep:
        def step() -> tuple[Tensor, ...]:
            output = forward(*leaves)
            return output, *torch.autograd.grad(output, leaves, grad_output)

        return step

    return [make_step(forward) for forward in forwards]


def assert_agrees(ours: Tensor, peers: Tensor, tolerance: float) -> None:
    """Check that a peer computes our result, by the relative error of the whole tensor."""
    error = float((ours.detach().float() - peers.detach()).norm() / peers.detach().float().norm())
    assert error < tolerance, f"the peer computes something else: the relative error is {error:.3g}"


def assert_most_rows_agree(ours: Tensor, peers: Tensor, tolerance: float) -> None:
    """Check that a peer computes our result, by the median relative error of the rows along the last dimension.

    This suits routed ops. Where two scores nearly tie, rounding decides the route, and that row differs altogether.
    """
    row_errors = (ours.detach() - peers.detach()).norm(dim=-1) / peers.detach().norm(dim=-1)
    error = float(row_errors.nanmedian())  # A row of zeros has no relative error.
    assert error < tolerance, f"the peer computes something else: the median row's relative error is {error:.3g}"


def print_profiles(steps: Mapping[str, TimedStep], runs: int = 10) -> None:
    """Run each named step under the profiler, and print its time by kernel."""
    for name, step in steps.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            for _ in range(runs):
                step()
            torch.cuda.synchronize()
        print(f"\n{name}, {runs} runs")
        print_kernel_shares(trace, max_lines=22)


def print_kernel_shares(trace: torch.profiler.profile, max_lines: int) -> None:
    """Print the kernels that take the most time in a trace, and the idle time between kernels.

    Kernels overlap, so each is charged the time from the end of all earlier ones to its own end.
    """
    events = trace.profiler.kineto_results.events()
    gpu_events = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
    spans = sorted((event.end_ns(), event.start_ns(), event.name()) for event in gpu_events)
    nanoseconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()

    def charge(label: str, duration: int) -> None:
        if duration > 0:
            nanoseconds[label] += duration
            calls[label] += 1

    _, previous_end, _ = spans[0]  # The clock starts with the first kernel.
    for end, start, kernel in spans:
        gap = start - previous_end
        charge("idle, over 20 us" if gap > LONG_GAP_NS else "idle, between kernels", gap)
        label = "cuBLAS" if kernel.startswith(CUBLAS_KERNEL_PREFIXES) else kernel[:50]
        charge(label, end - max(start, previous_end))
        previous_end = end
    for label, total in nanoseconds.most_common(max_lines):
        share = total / nanoseconds.total()
        microseconds_each = total / calls[label] / 1e3
        print(f"{total / 1e6:9.1f} ms {share:6.1%} {calls[label]:7} x {microseconds_each:8.1f} us  {label}")
