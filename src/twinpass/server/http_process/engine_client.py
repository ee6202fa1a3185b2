"""The HTTP process's connection to the engine process, and the jobs that are open on it."""

import asyncio
import itertools
import logging
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from ...children import Channel
from ..messages import SHUTTING_DOWN, Accepted, ChoiceDelta, Command, Control, Done, Failure, Job, JobEvent, StepReport
from .metrics import ServerMetrics

_log = logging.getLogger(__name__)

CLIENT_GONE = Failure(499, "the client has closed the connection")


class ApiError(Exception):
    """Ends the handling of an HTTP request with an error response."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class JobHandle:
    """What the HTTP process knows of one submitted job.

    Deltas that arrive while the handler is busy or its client is slow wait here, and leave merged. So a slow client
    never holds the engine up.
    """

    def __init__(self, job_id: int, job: Job) -> None:
        self.job_id = job_id
        self.job = job
        self.start_time = time.perf_counter()
        self.unfinished_choices = job.num_choices  # 0 once the job has finished or failed
        self.prompt_lengths: list[int] = []  # empty until the engine has accepted the job
        self.prompt_token_ids: list[list[int]] = []  # and for good unless the job returns them
        self.completion_tokens = 0
        self.cached_tokens = 0
        self._failure: Failure | None = None
        self._deltas_by_choice: dict[int, list[ChoiceDelta]] = {}
        self._has_event = asyncio.Event()

    def add_event(self, event: JobEvent) -> None:
        """Record an event, and wake the handler that waits for one."""
        if isinstance(event, ChoiceDelta):
            self._deltas_by_choice.setdefault(event.choice_index, []).append(event)
            self.completion_tokens += len(event.token_ids)
            self.cached_tokens += event.cached_tokens
            if event.finish_reason is not None:
                self.unfinished_choices -= 1
        elif isinstance(event, Accepted):
            self.prompt_lengths = event.prompt_lengths
            self.prompt_token_ids = event.prompt_token_ids
        else:
            self._failure = event
            self.unfinished_choices = 0
        self._has_event.set()

    async def wait_for_event(self) -> None:
        """Return once an event has arrived since the last call. Raise `ApiError` if the job has failed."""
        await self._has_event.wait()
        self._has_event.clear()
        self._raise_if_failed()

    def take_deltas(self) -> list[ChoiceDelta]:
        """Return one delta for each choice that has grown since the last call, in the order of the choices."""
        self._raise_if_failed()
        deltas_by_choice = self._deltas_by_choice
        self._deltas_by_choice = {}
        return [_merge_deltas(deltas) for _, deltas in sorted(deltas_by_choice.items())]

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise ApiError(self._failure)


def _merge_deltas(deltas: list[ChoiceDelta]) -> ChoiceDelta:
    """Join consecutive deltas of one choice. The first has the prompt's logprobs, and the last has the ending."""
    if len(deltas) == 1:
        return deltas[0]
    text = "".join(delta.text for delta in deltas)
    token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
    logprobs = None
    if deltas[0].logprobs is not None:
        logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
    prompt_logprobs = deltas[0].prompt_logprobs
    return deltas[-1]._replace(text=text, token_ids=token_ids, logprobs=logprobs, prompt_logprobs=prompt_logprobs)


class EngineClient:
    """Submits jobs to the engine process, and passes its events on to their handles.

    One thread sends and another receives, so that the event loop never blocks on the channel. All the rest runs on the
    event loop, and so needs no lock.
    """

    def __init__(self, channel: Channel, num_pages: int) -> None:
        self.metrics = ServerMetrics(num_pages)
        self.queued_choices = 0  # of all jobs from `submit` to `release`, since a finished one still holds its answer
        self.metrics.open_choices.set_function(lambda: self.queued_choices)
        self.is_shut_down = False
        self._channel = channel
        self._command_ids = itertools.count()
        self._open_jobs: dict[int, JobHandle] = {}  # those that have not finished or failed
        self._open_controls: dict[int, asyncio.Future[Done | Failure]] = {}
        self._outbox: SimpleQueue[Command] = SimpleQueue()

    def start(self) -> None:
        """Start the two threads. Call this from the running event loop."""
        event_loop = asyncio.get_running_loop()
        threading.Thread(target=self._send_commands, daemon=True).start()
        threading.Thread(target=self._receive_reports, args=(event_loop,), daemon=True).start()

    def submit(self, job: Job) -> JobHandle:
        """Send a job to the engine, and return the handle at which its events will arrive. `release` it later."""
        handle = JobHandle(next(self._command_ids), job)
        self._open_jobs[handle.job_id] = handle
        self.queued_choices += job.num_choices
        self._outbox.put((handle.job_id, job))
        return handle

    def release(self, handle: JobHandle) -> None:
        """Free a job's room in the queue once its response is sent or its client has left, and stop it if it runs."""
        self.queued_choices -= handle.job.num_choices
        self._cancel(handle, CLIENT_GONE)

    async def control(self, control: Control) -> Done:
        """Send a control to the engine, and wait until it has taken effect. Raise `ApiError` if it fails."""
        if self.is_shut_down:
            raise ApiError(SHUTTING_DOWN)
        command_id = next(self._command_ids)
        outcome = asyncio.get_running_loop().create_future()
        self._open_controls[command_id] = outcome
        self._outbox.put((command_id, control))
        event = await asyncio.shield(outcome)  # the report sets it, even if this task is cancelled
        if isinstance(event, Failure):
            raise ApiError(event)
        return event

    def shut_down(self) -> None:
        """Fail every open job and control. The caller must submit none after this."""
        self.is_shut_down = True
        while self._open_controls:
            _, outcome = self._open_controls.popitem()
            outcome.set_result(SHUTTING_DOWN)
        if self._open_jobs:
            _log.warning("The drain has ended, and unfinished requests get an error: %d", len(self._open_jobs))
        for handle in list(self._open_jobs.values()):
            self._cancel(handle, SHUTTING_DOWN)

    def _cancel(self, handle: JobHandle, failure: Failure) -> None:
        """Take a job out of the engine and end it with the failure. This does nothing if the job has ended."""
        if handle.unfinished_choices:
            self._outbox.put((handle.job_id, None))
            self._deliver_event(handle, failure)

    def _send_commands(self) -> None:
        with suppress(OSError):  # the engine process has ended, and this one ends with it
            while True:
                self._channel.send(self._outbox.get())

    def _receive_reports(self, event_loop: asyncio.AbstractEventLoop) -> None:
        with suppress(EOFError, RuntimeError):  # the engine process or the event loop has ended
            while True:
                event_loop.call_soon_threadsafe(self._deliver_report, self._channel.receive())

    def _deliver_report(self, report: StepReport) -> None:
        """Pass a step's events to their jobs, and count them in the metrics."""
        events, engine_stats = report
        self.metrics.engine_stats = engine_stats
        generated_tokens = 0
        for job_id, event in events:
            if isinstance(event, Done | Failure) and job_id in self._open_controls:
                self._open_controls.pop(job_id).set_result(event)
            handle = self._open_jobs.get(job_id)
            if handle is None or isinstance(event, Done):  # a control, or cancelled while the report was on its way
                continue
            if isinstance(event, ChoiceDelta):
                generated_tokens += len(event.token_ids)
                if event.token_ids and not handle.completion_tokens:
                    self.metrics.time_to_first_token.observe(time.perf_counter() - handle.start_time)
            elif isinstance(event, Accepted):
                self.metrics.prompt_tokens.inc(sum(event.prompt_lengths))
            self._deliver_event(handle, event)
        self.metrics.generated_tokens.inc(generated_tokens)

    def _deliver_event(self, handle: JobHandle, event: JobEvent) -> None:
        """Pass an event to its job, and close the job if the event has ended it."""
        handle.add_event(event)
        if not handle.unfinished_choices:
            del self._open_jobs[handle.job_id]
            status = event.status if isinstance(event, Failure) else 200
            self.metrics.requests.labels(status).inc()
            self.metrics.request_duration.observe(time.perf_counter() - handle.start_time)
