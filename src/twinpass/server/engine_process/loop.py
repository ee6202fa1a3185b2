"""The engine process's main loop, which takes jobs between steps and reports after each step."""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from weakref import WeakKeyDictionary

import torch

from ...children import Channel
from ...engine.input_processor import PromptTooLong
from ...engine.llm import LLM
from ...engine.scheduling.request import Adapter
from ..messages import INTERNAL_ERROR, Accepted, EngineStats, Failure, Job, JobEvent
from .generation import Generation
from .logprobs import TokenBytes

_log = logging.getLogger(__name__)
_PREPARING_THREADS = 4


class EngineLoop:
    """Runs the jobs that arrive from the HTTP process.

    Only the thread that calls `run` steps the engine. Another thread receives commands, and a pool prepares jobs, so
    that chat templates, tokenising and reading adapters never hold up a step. Both hand their results to the inbox.
    Large jobs have a thread to themselves, since a few of them would fill the pool for seconds.
    """

    def __init__(self, llm: LLM, http: Channel, adapter_folders: Mapping[str, str]) -> None:
        self._llm = llm
        self._http = http
        self._adapter_folders = adapter_folders
        self._model_token_bytes = TokenBytes(llm.tokenizer)
        self._adapter_token_bytes: WeakKeyDictionary[Adapter, TokenBytes] = WeakKeyDictionary()
        # A job's id with the prepared job, with its failure, or with None to cancel it. A bare None ends the loop.
        self._inbox: SimpleQueue[tuple[int, Generation | Failure | None] | None] = SimpleQueue()
        self._preparing: set[int] = set()  # ids of the jobs that are being prepared and have not been cancelled
        self._generations: dict[int, Generation] = {}  # the jobs in the engine, by id
        self._unsent_events: list[tuple[int, JobEvent]] = []

    def run(self) -> None:
        """Step the engine until the HTTP process ends.

        Running out of memory fails the jobs in the engine, and the loop goes on. Any other error is raised.
        """
        threading.Thread(target=self._receive_commands, daemon=True).start()
        while self._process_inbox():
            try:
                if self._generations:
                    self._llm.engine.step()
            except torch.OutOfMemoryError:
                _log.exception("A step failed")
            finally:
                self._send_report()

    def _receive_commands(self) -> None:
        """Pass new jobs to the pools and cancellations to the inbox, until the HTTP process ends."""
        small_jobs = ThreadPoolExecutor(_PREPARING_THREADS)
        large_jobs = ThreadPoolExecutor(1)
        with suppress(EOFError):
            while True:
                job_id, job = self._http.receive()
                if job is None:
                    self._inbox.put((job_id, None))
                else:
                    self._preparing.add(job_id)
                    pool = large_jobs if job.is_large else small_jobs
                    pool.submit(self._prepare, job_id, job)
        self._preparing.clear()  # so that the pools skip the jobs that still wait
        small_jobs.shutdown()
        large_jobs.shutdown()
        self._inbox.put(None)

    def _prepare(self, job_id: int, job: Job) -> None:
        """Put the job in the inbox, either ready for the engine or as a failure."""
        if job_id not in self._preparing:  # cancelled while it waited for a thread
            return
        try:
            # Even a `ValueError` from an adapter counts as internal: it names a folder, which clients must not see.
            folder = self._adapter_folders.get(job.model)
            (adapter,) = self._llm.adapters.resolve(folder, 1, self._llm.engine.whole_model)
            prepared = self._make_generation(job, adapter)
        except Exception:
            _log.exception("A request could not be prepared")
            prepared = INTERNAL_ERROR
        self._inbox.put((job_id, prepared))

    def _make_generation(self, job: Job, adapter: Adapter | None) -> Generation | Failure:
        """Return the job's generation, or a failure with status 400 if the client has made a mistake."""
        try:
            return Generation(job, self._llm, adapter, self._token_bytes(adapter))
        except PromptTooLong as error:
            param = "messages" if job.chat else "prompt"
            return Failure(400, str(error), param=param, code="context_length_exceeded")
        except ValueError as error:
            # A message about one parameter begins with its name.
            first_word = str(error).partition(" ")[0]
            param_names = {*job.params, "prompt", "echo", "chat_template_kwargs"}
            return Failure(400, str(error), param=first_word if first_word in param_names else None)

    def _token_bytes(self, adapter: Adapter | None) -> TokenBytes:
        """Return the bytes of the tokens in an adapter's vocabulary, which is the model's unless it carries one."""
        if adapter is None or adapter.tokenizer is None:
            return self._model_token_bytes
        if adapter not in self._adapter_token_bytes:
            self._adapter_token_bytes[adapter] = TokenBytes(adapter.tokenizer)
        return self._adapter_token_bytes[adapter]

    def _process_inbox(self) -> bool:
        """Add and cancel jobs as the inbox says, and return whether the loop should go on.

        While the engine has nothing to do, this waits for a message.
        """
        admitted: dict[int, Generation] = {}
        must_wait = not self._generations
        while must_wait or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            must_wait = False
            job_id, prepared = message
            if prepared is None:
                admitted.pop(job_id, None)
                self._abort(job_id)
            elif job_id in self._preparing:
                if isinstance(prepared, Generation):
                    admitted[job_id] = prepared
                else:
                    self._unsent_events.append((job_id, prepared))
            self._preparing.discard(job_id)
        if admitted:
            self._generations |= admitted
            for job_id, generation in admitted.items():
                prompt_lengths = [len(request.prompt) for request in generation.requests]
                self._unsent_events.append((job_id, Accepted(prompt_lengths)))
            self._llm.engine.add([request for generation in admitted.values() for request in generation.requests])
        return True

    def _abort(self, job_id: int) -> None:
        """Take a job out of the engine, if it is there."""
        generation = self._generations.pop(job_id, None)
        if generation is not None:
            self._llm.engine.abort(generation.requests)

    def _send_report(self) -> None:
        """Send the HTTP process all that has happened since the last report, and forget the jobs that have ended."""
        events = self._unsent_events
        self._unsent_events = []
        unfinished_choices = 0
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
