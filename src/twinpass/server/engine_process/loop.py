"""The engine process's main loop, which takes commands between steps and reports after each step."""

import logging
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import torch

from ...children import Channel
from ...engine.llm import LLM
from ..messages import (
    INTERNAL_ERROR,
    Done,
    EngineStats,
    Failure,
    Job,
    JobEvent,
    LoadAdapter,
    Pause,
    ResetPrefixCache,
    Resume,
    UnloadAdapter,
    UpdateWeights,
    unknown_model,
)
from .generation import Generation
from .preparation import CheckedAdapter, CheckedWeights, Preparer
from .served_adapters import ServedAdapters

_log = logging.getLogger(__name__)
_PREPARING_THREADS = 4

_ReadyControl = Pause | Resume | ResetPrefixCache | CheckedWeights | CheckedAdapter | UnloadAdapter


class EngineLoop:
    """Runs the jobs and the controls that arrive from the HTTP process.

    Only the thread that calls `run` steps the engine or changes what is served. Another thread receives commands, and
    a pool prepares jobs, so that chat templates, tokenising and reading adapters never hold up a step. Both hand their
    results to the inbox. Large jobs have a thread to themselves, since a few of them would fill the pool for seconds,
    and so have updates.

    New weights wait until the running jobs have ended, and new jobs are held back meanwhile. So a job meets two
    versions only if a `Pause` has kept it.
    """

    def __init__(self, llm: LLM, http: Channel, adapter_folders: Mapping[str, str]) -> None:
        self._llm = llm
        self._http = http
        self._adapters = ServedAdapters(llm, adapter_folders)
        self._preparer = Preparer(llm, self._adapters)
        # A command's id with what was prepared, with its failure, or with None to cancel it. A bare None ends the loop.
        self._inbox: SimpleQueue[tuple[int, Generation | _ReadyControl | Failure | None] | None] = SimpleQueue()
        self._preparing: set[int] = set()  # ids of the commands that are being prepared and have not been cancelled
        self._held: dict[int, Generation] = {}  # the jobs that have yet to enter the engine, by id
        self._generations: dict[int, Generation] = {}  # the jobs in the engine, by id
        self._pause: Pause | None = None  # the one in force
        self._waiting_controls: deque[tuple[int, Pause | CheckedWeights]] = deque()  # for the running jobs to end
        self._version = 0  # counts the updates, of the weights and of adapters
        self._weights_version = 0  # the last of those that changed the weights
        self._unsent_events: list[tuple[int, JobEvent | Done]] = []

    def run(self) -> None:
        """Step the engine until the HTTP process ends.

        Running out of memory in a step fails the jobs in the engine, and the loop goes on. Any other error is raised.
        """
        threading.Thread(target=self._receive_commands, daemon=True).start()
        while self._process_inbox():
            try:
                while self._waiting_controls and not self._has_running_jobs:
                    self._finish_control(*self._waiting_controls.popleft())
                if self._held and self._pause is None and not self._waiting_controls:
                    self._admit_held_jobs()
                if self._has_running_jobs:
                    self._llm.engine.step()
            except torch.OutOfMemoryError:
                _log.exception("A step failed")
            finally:
                self._send_report()

    @property
    def _has_running_jobs(self) -> bool:
        """Whether the engine has jobs that no pause has frozen."""
        return bool(self._generations) and not (self._pause is not None and self._pause.mode == "keep")

    def _receive_commands(self) -> None:
        """Pass each command to the pool that prepares it, or else to the inbox, until the HTTP process ends."""
        small_jobs = ThreadPoolExecutor(_PREPARING_THREADS)
        large_jobs = ThreadPoolExecutor(1)
        updates = ThreadPoolExecutor(1)
        with suppress(EOFError):
            while True:
                command_id, command = self._http.receive()
                if command is not None:
                    self._preparing.add(command_id)
                if isinstance(command, Job):
                    pool = large_jobs if command.is_large else small_jobs
                    pool.submit(self._prepare, command_id, command)
                elif isinstance(command, UpdateWeights | LoadAdapter):
                    updates.submit(self._prepare, command_id, command)
                else:
                    self._inbox.put((command_id, command))
        self._preparing.clear()  # so that the pools skip the commands that still wait
        for pool in (small_jobs, large_jobs, updates):
            pool.shutdown()
        self._inbox.put(None)

    def _prepare(self, command_id: int, command: Job | UpdateWeights | LoadAdapter) -> None:
        """Put the command in the inbox, either ready for the engine or as a failure."""
        if command_id not in self._preparing:  # cancelled while it waited for a thread
            return
        if isinstance(command, Job):
            self._inbox.put((command_id, self._preparer.prepare_job(command)))
        else:
            self._inbox.put((command_id, self._preparer.prepare_update(command)))

    def _process_inbox(self) -> bool:
        """Take in all that the inbox holds, and return whether the loop should go on.

        While the engine has nothing to do, this waits for a message.
        """
        must_wait = not (self._has_running_jobs or self._waiting_controls)
        while must_wait or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            must_wait = False
            command_id, prepared = message
            if prepared is None:
                self._abort(command_id)
            elif command_id not in self._preparing:  # cancelled while it was prepared
                continue
            elif isinstance(prepared, Generation):
                self._held[command_id] = prepared
            elif isinstance(prepared, Failure):
                self._unsent_events.append((command_id, prepared))
            else:
                self._start_control(command_id, prepared)
            self._preparing.discard(command_id)
        return True

    def _admit_held_jobs(self) -> None:
        """Add the held jobs to the engine, each with the newest version of its adapter."""
        requests = []
        for job_id, generation in self._held.items():
            if self._adapters.has_replaced(generation.job.model, generation.adapter):
                prepared = self._preparer.prepare_job(generation.job)
                if isinstance(prepared, Failure):
                    self._unsent_events.append((job_id, prepared))
                    continue
                generation = prepared
            generation.record_version(max(self._weights_version, self._adapters.version_of(generation.adapter)))
            self._generations[job_id] = generation
            self._unsent_events.append((job_id, generation.acceptance()))
            requests += generation.requests
        self._held = {}
        self._llm.engine.add(requests)

    def _abort(self, job_id: int) -> None:
        """Drop a job that is held or in the engine."""
        self._held.pop(job_id, None)
        generation = self._generations.pop(job_id, None)
        if generation is not None:
            self._llm.engine.abort(generation.requests)

    def _start_control(self, command_id: int, control: _ReadyControl) -> None:
        """Carry a control out, or if it must wait for the running jobs, queue it for `_finish_control`."""
        if isinstance(control, Pause):
            self._pause = control
            if control.mode == "abort":
                for generation in self._generations.values():
                    self._llm.engine.abort(generation.requests)
        if isinstance(control, Pause | CheckedWeights):
            self._waiting_controls.append((command_id, control))
            return

        match control:
            case Resume():
                self._pause = None
            case ResetPrefixCache(recompute_running=False):
                self._llm.reset_prefix_cache()
            case ResetPrefixCache():
                self._llm.update_weights({})  # which drops all that the weights have computed
            case CheckedAdapter(name, adapter):
                self._version += 1
                self._adapters.add(name, adapter, self._version)
            case UnloadAdapter(name) if name in self._adapters:
                self._adapters.remove(name)
            case UnloadAdapter(name):
                self._unsent_events.append((command_id, unknown_model(name, param="lora_name")))
                return
        self._unsent_events.append((command_id, Done(self._version)))

    def _finish_control(self, command_id: int, control: Pause | CheckedWeights) -> None:
        """Carry out a control that has waited until no job runs."""
        if isinstance(control, CheckedWeights):
            try:
                self._llm.update_weights(control.tensors)
            except Exception as error:  # even running out of memory, since the weights are now of two versions
                self._unsent_events.append((command_id, INTERNAL_ERROR))
                raise RuntimeError("an update of the weights failed halfway") from error
            self._version += 1
            self._weights_version = self._version
            for generation in self._generations.values():
                generation.record_version(self._version)
        elif control.clear_cache:
            self._llm.reset_prefix_cache()
        self._unsent_events.append((command_id, Done(self._version)))

    def _send_report(self) -> None:
        """Send the HTTP process all that has happened since the last report, and forget the jobs that have ended."""
        events = self._unsent_events
        self._unsent_events = []
        unfinished_choices = sum(len(generation.unfinished) for generation in self._held.values())
        for job_id, generation in list(self._generations.items()):
            error = generation.error
            if error is not None:
                # Logits that are not finite are the one cause that a client is told.
                failure = Failure(500, str(error)) if isinstance(error, FloatingPointError) else INTERNAL_ERROR
                events.append((job_id, failure))
                self._abort(job_id)
                continue
            events += [(job_id, delta) for delta in generation.take_deltas()]
            unfinished_choices += len(generation.unfinished)
            if not generation.unfinished:
                del self._generations[job_id]

        scheduler = self._llm.engine.scheduler
        running = len(scheduler.running)
        stats = EngineStats(
            running=running,
            waiting=unfinished_choices - running,
            pages_held=scheduler.pages.num_held_pages,
            cache_usage=scheduler.pages.usage,
            preemptions=scheduler.preemptions,
        )
        with suppress(OSError):  # the HTTP process has ended, which `_receive_commands` reports
            self._http.send((events, stats))
