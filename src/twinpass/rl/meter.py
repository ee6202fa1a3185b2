"""The time and the peak memory of the phases of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class StepMeter:
    """Measures one step, which begins when the meter is made."""

    def __init__(self, device: torch.device) -> None:
        self.start_time = time.perf_counter()
        self.seconds: dict[str, float] = defaultdict(float)  # by the name of the phase
        self.peak_bytes = 0  # on a GPU
        self._device = device

    @contextmanager
    def measuring(self, phase: str, pool_bytes: int = 0) -> Iterator[None]:
        """Measure a phase. `pool_bytes` is memory that the phase holds and that torch's statistics do not count."""
        is_on_gpu = self._device.type == "cuda"
        if is_on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
        start_time = time.perf_counter()
        yield
        if is_on_gpu:
            torch.cuda.synchronize(self._device)
            self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(self._device) + pool_bytes)
        self.seconds[phase] += time.perf_counter() - start_time
