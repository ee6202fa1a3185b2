"""The loop that joins scheduler and runner."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ..models import CausalLM
from .changes import Snapshot
from .config import EngineConfig
from .execution.runner import Launched, ModelRunner
from .execution.warm_up import start
from .scheduling.request import Request
from .scheduling.scheduler import Scheduler, Step
from .weights import Named, matched, move, vacate


class Engine:
    """Whoever calls `step` advances every request, so calls from several threads or generators share batches."""

    def __init__(self, model: CausalLM, limits: EngineConfig, enforce_eager: bool, prefix_caching: bool) -> None:
        graphs = model.device.type == "cuda" and model.backend == "triton" and not (enforce_eager or limits.offload)
        self.model, self.device, self.asleep, self._graphs = model, model.device, False, graphs
        self._gpu = model.device.index if model.device.type == "cuda" else -1
        with torch.cuda.device(self._gpu):
            self.runner = self._start(limits, False)
        pages = self.runner.cache.pages
        self.limits = replace(limits, num_host_blocks=pages) if limits.offload else replace(limits, num_kv_blocks=pages)
        recurrent = bool(self.runner.needs.recurrent)
        prefix_caching = prefix_caching and not recurrent  # no state is kept for the end of a cached page
        self.scheduler = Scheduler(
            self.runner.cache.pages, limits.page_tokens, limits.step_tokens, limits.max_num_seqs, prefix_caching,
            limits.max_loras, recurrent,
        )  # fmt: skip
        # With overlap, step n + 1 is launched before the tokens of step n are read. An eager engine has little to
        # gain, and its hooks would see one step too many.
        self.overlap = graphs
        self.observer: Callable[[Step], None] | None = None  # sees each step before it runs
        self._prefix_caching, self._eager = prefix_caching, False
        self._captured = self._seen = Snapshot.of(model)
        self._in_flight: Launched | None = None
        self._live: set[Request] = set()
        self._lock = threading.RLock()

    @property
    def whole(self) -> CausalLM:
        """A model with the names and shapes that users' weights and adapters have."""
        return self.model

    def add(self, requests: Iterable[Request]) -> None:
        with self._guard():
            if self.asleep:
                raise ValueError("the engine is asleep; call wake_up() first")
            if not hasattr(self, "runner"):
                raise RuntimeError("the engine was closed")
            self._follow_changes()
            for request in requests:
                self._live.add(request)
                self.scheduler.add(request)

    def abort(self, requests: Iterable[Request], error: BaseException | None = None) -> None:
        """End those that have not ended, and free their pages."""
        with self._guard():
            for request in self._live.intersection(requests):
                request.error = error
                for sample in request.samples:
                    sample.finish_reason = sample.finish_reason or "abort"
                    self.scheduler.remove(sample)
                self._live.remove(request)
            if not self._live:
                self.scheduler.waiting.clear()

    def step(self) -> None:
        with self._guard(), torch.cuda.device(self._gpu):
            overlap = self.overlap and not self._eager
            if not overlap:
                self._land()
            step = self.scheduler.schedule()
            if self.observer is not None and step.chunks:
                self.observer(step)
            launched = self.runner.launch(step, not self._eager) if step.chunks else None
            if overlap:
                launched, self._in_flight = self._in_flight, launched
            self._collect(launched)

    def forget_prefixes(self) -> None:
        with self._lock:
            self.scheduler.forget_prefixes()

    def update_weights(self, named: Named) -> None:
        with self._lock:
            values = matched(self.whole, named)
            with self._guard(), torch.no_grad():
                self._land()
                self.scheduler.restart()
                self._write(values)

    def sleep(self) -> None:
        with self._lock:
            if self._live:
                raise ValueError(f"{len(self._live)} requests are running; finish or close them before sleep()")
            if not self.asleep:
                self._fail(RuntimeError("the engine fell asleep"))
                self.asleep = True
                del self.runner
                self._vacate()

    @torch.inference_mode(False)
    def wake_up(self) -> None:
        with self._lock, torch.cuda.device(self._gpu):
            if self.asleep:
                try:
                    move(self.model, self.device)
                    self.runner = self._start(self.limits, True)
                except BaseException:
                    self._vacate()
                    raise
                self._captured = self._seen = Snapshot.of(self.model)
                self.asleep = False

    def close(self) -> None:
        with self._lock:
            self._fail(RuntimeError("the engine was closed"))
            self.asleep = False
            vars(self).pop("runner", None)
            del self.model

    def _start(self, limits: EngineConfig, compiled: bool) -> ModelRunner:
        return start(self.model, limits, self._graphs, compiled)

    def _write(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.model.get_parameter(name).copy_(value)

    def _vacate(self) -> None:
        vacate(self.model)

    def _land(self) -> None:
        launched, self._in_flight = self._in_flight, None
        self._collect(launched)

    def _follow_changes(self) -> None:
        now = Snapshot.of(self.model)
        if now != self._seen:
            self.scheduler.forget_prefixes()
        if now.layout != self._seen.layout:
            self.runner.drop_adapters()
        # A hook must see every token, and may answer the same prompt differently each time.
        self.scheduler.prefix_caching = self._prefix_caching and not now.hooked
        self._eager = self.runner.graphs is not None and (now.hooked or now.layout != self._captured.layout)
        self._seen = now
        if self._eager:
            cause = "has hooks" if now.hooked else "has replaced modules or weights"
            warnings.warn(f"CUDA graphs are off while the model {cause}; pass enforce_eager=True", stacklevel=5)

    def _collect(self, launched: Launched | None) -> None:
        if launched is None:
            return
        tokens = launched.wait()
        launched.readouts.hand_over()
        for (sample, *_), token in zip(launched.step.draws, tokens, strict=True):
            sample.pending -= 1
            if sample.finish_reason:  # it ended while this step was in flight
                continue
            if token < 0:
                cause = "the logits are not finite; check the weights, or use bfloat16 or float32 if float16 overflows"
                self.abort([sample.request], FloatingPointError(cause))
                continue
            sample.append(token)
            if sample.finish_reason:
                self.scheduler.remove(sample)
                if sample.request.done:
                    self._live.remove(sample.request)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """An exception or Ctrl-C can strike between any two lines, with pages published and not yet written."""
        with self._lock:
            try:
                yield
            except BaseException as error:
                self._fail(RuntimeError(f"the request was dropped when the engine was interrupted by {error!r}"))
                raise

    def _fail(self, error: BaseException) -> None:
        for request in self._live:
            request.error = error
            for sample in request.samples:
                sample.finish_reason = "abort"
        self._live, self._in_flight = set(), None
        self.scheduler.reset(self.scheduler.pool.size)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
