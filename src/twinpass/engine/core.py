"""The loop that joins the scheduler and the model runner."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ..layers.hooks import has_hooks
from ..models import CausalLM
from ..ops.quantized import Weight
from .cache.groups import Cache
from .config import EngineConfig
from .execution.runner import ModelRunner, PendingStep
from .execution.warm_up import start_runner
from .quantized_updates import QuantizedUpdates
from .scheduling.pages import PageManager, PagePool
from .scheduling.prefixes import Prefixes
from .scheduling.request import Adapter, Request
from .scheduling.scheduler import Scheduler, Step
from .scheduling.slots import CPU_SPACING, GPU_SPACING, SlotManager
from .weights import (
    ModelFingerprint,
    NamedTensors,
    check_new_weights,
    checksum_weights,
    move_weights,
    move_weights_to_host,
    weight_named,
)

_NOT_FINITE = "the logits are not finite; check the weights, or use bfloat16 or float32 if float16 overflows"
_INTERRUPTED = "the request was dropped when the engine was interrupted by"


class Engine:
    """Holds the requests in progress, and advances them by one scheduled batch at each call of `step`.

    Whoever calls `step` advances every request, so calls from several threads or generators share batches.
    """

    def __init__(self, model: CausalLM, config: EngineConfig, *, enforce_eager: bool, prefix_caching: bool) -> None:
        self._model = model
        self.device = model.device
        self.asleep = False
        on_gpu = model.device.type == "cuda"
        self._gpu_index = model.device.index if on_gpu else -1
        self._use_graphs = on_gpu and model.backend == "triton" and not enforce_eager and not config.enable_cpu_offload
        with torch.cuda.device(self._gpu_index):
            self.runner = self._start_runner(config, compile_kernels=True)

        self.config = _with_cache_size(config, self.runner.cache)
        self._prefix_caching = prefix_caching
        self.scheduler = self._make_scheduler()

        # With overlap, step n + 1 is launched before the tokens of step n are read. An eager engine has little to
        # gain, and its hooks would see one step too many.
        self.overlap = self._use_graphs
        self.observer: Callable[[Step], None] | None = None  # sees each step before it runs
        self._fingerprint = ModelFingerprint.of(model)  # as of the last `add`
        self._captured_fingerprint = self._fingerprint  # as the graphs have it
        self._graphs_are_stale = False
        self._in_flight: PendingStep | None = None
        self._unfinished: set[Request] = set()
        self._model_is_shared = False
        self._checksum: Tensor | None = None  # of the weights as of the last `add`, once the model is shared
        self._was_paused = False  # since the last `add`
        self._abandoned: deque[Request] = deque()
        self._lock = threading.RLock()
        self._is_busy = False  # the lock's holder is in the middle of a change

    @property
    def model(self) -> CausalLM:
        """The model that the engine runs. Whoever takes it may change it, so this is `share_model`."""
        return self.share_model()

    @property
    def whole_model(self) -> CausalLM:
        """A model with the names and shapes that users' weights and adapters have. It must not be changed."""
        return self._model

    def share_model(self) -> CausalLM:
        """Return the model for a user, who may change its weights in ways that torch does not record.

        From then on `add` reads all the weights to see whether the prefix cache is still right.
        """
        with self._exclusive():
            if not self._model_is_shared:
                self._model_is_shared = True
                if self.scheduler.prefixes.enabled and not self.asleep:
                    self._checksum = checksum_weights(self._model)
            return self._model

    def own_adapter(self) -> Adapter | None:
        """Return the adapter of the requests that name none. Only the engine of a program's own model has one."""
        return None

    def resume_after_pause(self) -> None:
        """Take note that the user's code has run between two steps, as it does between the pieces of a stream.

        It may have changed a shared model, and may undo that before `add` looks. So the prefix cache rests until then.
        """
        with self._exclusive():
            if self._model_is_shared:
                self._was_paused = True
                self.scheduler.prefixes.enabled = False

    def add(self, requests: Iterable[Request]) -> None:
        """Queue requests, which later calls of `step` advance."""
        with self._fail_all_on_error():
            if self.asleep:
                raise ValueError("the engine is asleep; call wake_up() first")
            if not hasattr(self, "runner"):
                raise RuntimeError("the engine was closed")
            self._follow_model_changes()
            for request in requests:
                self._unfinished.add(request)
                self.scheduler.add(request)

    def abort(self, requests: Iterable[Request], error: BaseException | None = None) -> None:
        """End those of the requests that have not ended, and free their pages."""
        with self._fail_all_on_error():
            self._abort(requests, error)

    def abandon(self, request: Request) -> None:
        """Abort a request now if the engine is free, and otherwise as soon as it is.

        Python's collector closes a dropped stream between any two lines of any thread, even one that is in the middle
        of a step or that a step waits for. So this never waits, and never changes what a step is using.
        """
        self._abandoned.append(request)
        if self._lock.acquire(blocking=False):
            try:
                with self._fail_all_on_error():
                    pass  # leaving it aborts what was abandoned, unless this thread was inside already
            finally:
                self._lock.release()

    def step(self) -> None:
        """Schedule and launch one step. Then take its tokens, or with overlap, those of the step before."""
        with self._fail_all_on_error(), torch.cuda.device(self._gpu_index):
            overlap = self.overlap and not self._graphs_are_stale
            if not overlap:
                self._finish_in_flight()
            step = self.scheduler.schedule()
            launched = self._launch(step) if step.chunks else None
            self._finish_in_flight()
            self._in_flight = launched
            if not overlap:
                self._finish_in_flight()

    def forget_prefixes(self) -> None:
        """Empty the prefix cache."""
        with self._exclusive():
            self.scheduler.forget_prefixes()

    def check_weights(self, named_tensors: NamedTensors) -> None:
        """Raise `ValueError` if `update_weights` would refuse these. It may be called while another thread steps."""
        check_new_weights(self.whole_model, named_tensors, QuantizedUpdates(self._model))

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrite weights in place, and have running sequences recomputed with them."""
        with self._exclusive():
            quantized = QuantizedUpdates(self._model)
            values = check_new_weights(self.whole_model, named_tensors, quantized)
            with self._fail_all_on_error(), torch.no_grad():
                self._finish_in_flight()
                self.scheduler.restart()
                self._write_weights((name, quantized.convert(name, value)) for name, value in values.items())

    def sleep(self) -> None:
        """Give up memory until `wake_up`. It is refused while requests run."""
        with self._exclusive():
            if self._unfinished:
                raise ValueError(f"{len(self._unfinished)} requests are running; finish or close them before sleep()")
            if not self.asleep:
                self._fail_all(RuntimeError("the engine fell asleep"))
                self.asleep = True
                self._give_up_memory()

    @torch.inference_mode(False)
    def wake_up(self) -> None:
        """Undo `sleep`. If that fails, the engine stays asleep."""
        with self._exclusive(), torch.cuda.device(self._gpu_index):
            if not self.asleep:
                return
            try:
                move_weights(self._model, self.device)
                self.runner = self._start_runner(self.config, compile_kernels=False)
            except BaseException:
                self._free_device()
                raise
            preemptions = self.scheduler.preemptions
            self.scheduler = self._make_scheduler()  # the pools of short windows take what memory there is now
            self.scheduler.preemptions = preemptions
            self._fingerprint = ModelFingerprint.of(self._model)
            self._captured_fingerprint = self._fingerprint
            self.asleep = False

    def close(self) -> None:
        """Fail the requests that are left, and let go of the model and the runner."""
        with self._exclusive():
            self._fail_all(RuntimeError("the engine was closed"))
            self.asleep = False
            vars(self).pop("runner", None)
            self._checksum = None
            del self._model

    # An engine over several ranks overrides the next three.

    def _start_runner(self, config: EngineConfig, *, compile_kernels: bool) -> ModelRunner:
        return start_runner(self._model, config, use_graphs=self._use_graphs, compile_kernels=compile_kernels)

    def _write_weights(self, named_values: Iterable[tuple[str, Weight]]) -> None:
        for name, value in named_values:
            weight_named(self._model, name).copy_(value)

    def _free_device(self) -> None:
        move_weights_to_host(self._model)

    def _give_up_memory(self) -> None:
        """Drop the cache and the graphs, and move the weights to the host."""
        del self.runner
        self._checksum = None
        self._free_device()

    def _make_scheduler(self) -> Scheduler:
        """Return a scheduler that hands out the pages and slots of the runner's cache."""
        cache = self.runner.cache
        config = self.config
        prefixes = Prefixes(config.block_size, enabled=self._prefix_caching)
        pools = [PagePool(group.num_units, config.block_size, group.window) for group in cache.paged_groups]
        spacing = GPU_SPACING if self.device.type == "cuda" else CPU_SPACING
        return Scheduler(
            PageManager(pools, prefixes),
            SlotManager(cache.num_slots, prefixes, spacing) if cache.slot_groups else None,
            max_step_tokens=config.max_step_tokens,
            max_num_seqs=config.max_num_seqs,
            max_loras=config.max_loras,
        )

    def _abort(self, requests: Iterable[Request], error: BaseException | None) -> None:
        for request in self._unfinished.intersection(requests):
            request.error = error
            for sequence in request.sequences:
                sequence.finish_reason = sequence.finish_reason or "abort"
                self.scheduler.remove(sequence)
            self._unfinished.remove(request)
        if not self._unfinished:
            self.scheduler.waiting.clear()

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            self._abort([self._abandoned.popleft()], None)

    def _update_checksum(self) -> bool:
        """Read the weights of a shared model, and return whether they differ from what the prefix cache rests on."""
        earlier, self._checksum = self._checksum, None
        if not (self._model_is_shared and self.scheduler.prefixes.enabled):
            return False
        self._checksum = checksum_weights(self._model)
        return earlier is None or not torch.equal(earlier, self._checksum)

    def _launch(self, step: Step) -> PendingStep:
        if self.observer is not None:
            self.observer(step)
        forward = self.runner.forward(step, use_graphs=not self._graphs_are_stale)
        return self.runner.sample(forward)

    def _finish_in_flight(self) -> None:
        """Wait for the step that is in flight, if there is one, and give each of its sequences its token."""
        pending, self._in_flight = self._in_flight, None
        if pending is None:
            return
        token_ids = pending.wait()
        pending.readouts.deliver()
        for chunk, token_id in zip(pending.step.sampling_chunks, token_ids, strict=True):
            sequence = chunk.sequence
            sequence.num_pending -= 1
            if sequence.finish_reason:  # it ended while this step was in flight
                continue
            if token_id < 0:
                self._abort([sequence.request], FloatingPointError(_NOT_FINITE))
                continue
            sequence.append(token_id)
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
                if sequence.request.done:
                    self._unfinished.remove(sequence.request)

    def _follow_model_changes(self) -> None:
        """Drop whatever the user's changes to the model have made stale: prefixes, adapters or the use of graphs."""
        # A fingerprint takes a millisecond, so it is spared while no user has been given the model. Only torch's
        # global hooks can reach such a model, and they show on its root module.
        may_have_changed = self._model_is_shared or self._fingerprint.has_hooks or has_hooks(self._model)
        fingerprint = ModelFingerprint.of(self._model) if may_have_changed else self._fingerprint
        # A hook must see every token, and may answer the same prompt differently each time.
        self.scheduler.prefixes.enabled = self._prefix_caching and not fingerprint.has_hooks
        values_changed = self._update_checksum()
        if values_changed or fingerprint != self._fingerprint:
            self.scheduler.forget_prefixes()
        elif self._was_paused:
            self.scheduler.stop_publishing()
        self._was_paused = False
        if fingerprint.structure != self._fingerprint.structure:
            self.runner.drop_adapters()
        self._fingerprint = fingerprint
        differs_from_graphs = fingerprint.has_hooks or fingerprint.structure != self._captured_fingerprint.structure
        self._graphs_are_stale = self.runner.graphs is not None and differs_from_graphs
        if self._graphs_are_stale:
            cause = "has hooks" if fingerprint.has_hooks else "has replaced modules or weights"
            warnings.warn(f"CUDA graphs are off while the model {cause}; pass enforce_eager=True", stacklevel=5)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Hold the lock. The outermost use aborts abandoned requests before and after its work."""
        with self._lock:
            if self._is_busy:
                yield
                return
            try:
                self._is_busy = True
                self._abort_abandoned()
                yield
                self._abort_abandoned()
            finally:
                self._is_busy = False

    @contextmanager
    def _fail_all_on_error(self) -> Iterator[None]:
        """Hold the lock. An exception or Ctrl-C can strike with pages published and not written, so it drops all."""
        with self._lock:
            try:
                with self._exclusive():
                    yield
            except BaseException as error:
                self._is_busy = True
                try:
                    self._fail_all(RuntimeError(f"{_INTERRUPTED} {error!r}"))
                finally:
                    self._is_busy = False
                raise

    def _fail_all(self, error: BaseException) -> None:
        for request in self._unfinished:
            request.error = error
            for sequence in request.sequences:
                sequence.finish_reason = "abort"
        self._unfinished = set()
        self._in_flight = None
        self.scheduler.reset()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _with_cache_size(config: EngineConfig, cache: Cache) -> EngineConfig:
    """Return the config with the cache's size fixed, so that the engine takes the same requests after it has slept."""
    if cache.slot_groups:
        config = replace(config, num_state_snapshots=cache.num_slots - config.max_num_seqs)
    if not cache.paged_groups:
        return config
    if config.enable_cpu_offload:
        return replace(config, num_host_blocks=cache.num_pages)
    return replace(config, num_kv_blocks=cache.num_pages, max_kv_blocks=None)
