"""The engine's loop on a thread, with the test in the place of the HTTP process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import Pipe

import torch

from tests.support.oracle import assert_idle
from twinpass import LLM
from twinpass.children import Channel
from twinpass.server.engine_process.logprobs import LogprobFormatter
from twinpass.server.engine_process.loop import EngineLoop
from twinpass.server.messages import ChoiceDelta, Failure, Job


def test_running_out_of_memory_fails_what_is_open_and_no_more(tiny):
    llm = LLM(tiny(), device="cpu")
    http_end, engine_end = Pipe()
    engine = Channel(http_end)

    def last_event(job_id):
        job = Job("tiny", ["a"], {"max_tokens": 3}, chat=False, echo=False, template_kwargs={})
        engine.send((job_id, job))
        while True:
            events, _stats = engine.receive()
            for _, event in events:
                if isinstance(event, Failure) or getattr(event, "finish_reason", None):
                    return event

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    with ThreadPoolExecutor(1) as pool, http_end:
        running = pool.submit(EngineLoop(llm, Channel(engine_end), adapter_folders={}).run)
        with llm.model.lm_head.register_forward_hook(run_out_of_memory):
            assert last_event(0).status == 500
        assert last_event(1).finish_reason == "length"
    running.result()
    assert_idle(llm)


@contextmanager
def running_loop(llm):
    """Run the loop on a thread, and yield the channel to it."""
    http_end, engine_end = Pipe()
    with ThreadPoolExecutor(1) as pool, http_end:
        running = pool.submit(EngineLoop(llm, Channel(engine_end), adapter_folders={}).run)
        yield Channel(http_end)
    running.result()


def finished_choices(engine, count):
    """Return the job's id and the last delta of each of the next `count` choices to finish."""
    finished = []
    while len(finished) < count:
        events, _stats = engine.receive()
        assert not any(isinstance(event, Failure) for _, event in events), events
        finished += [entry for entry in events if isinstance(entry[1], ChoiceDelta) and entry[1].finish_reason]
    return finished


def test_large_jobs_hold_up_no_small_one_and_a_cancelled_one_is_not_tokenised(tiny, monkeypatch):
    llm = LLM(tiny(), device="cpu")
    make_requests = llm.input_processor.make_requests
    may_go_on = threading.Event()
    tokenised = []

    def slow_for_large_prompts(prompts, *args, **options):
        if prompts != ["small"]:
            may_go_on.wait(30)
        tokenised.append(prompts[0])
        return make_requests(prompts, *args, **options)

    monkeypatch.setattr(llm.input_processor, "make_requests", slow_for_large_prompts)
    small = Job("tiny", ["small"], {"max_tokens": 1}, chat=False, echo=False, template_kwargs={})
    with running_loop(llm) as engine:
        for job_id in range(6):
            engine.send((job_id, small._replace(prompts=[f"large {job_id}"], is_large=True)))
        engine.send((4, None))
        engine.send((6, small))
        finished_choices(engine, 1)
        may_go_on.set()
        finished_choices(engine, 5)
    assert tokenised == ["small", "large 0", "large 1", "large 2", "large 3", "large 5"]


def test_an_echo_is_formatted_once_and_a_step_at_a_time(tiny, monkeypatch):
    llm = LLM(tiny(), device="cpu", max_num_batched_tokens=64, max_num_seqs=8)
    format_tokens = LogprobFormatter.format
    counts = []

    def counting(formatter, token_ids, *args):
        counts.append(len(token_ids))
        return format_tokens(formatter, token_ids, *args)

    monkeypatch.setattr(LogprobFormatter, "format", counting)
    params = {"max_tokens": 1, "n": 8, "logprobs": 0, "prompt_logprobs": 0}
    with running_loop(llm) as engine:
        engine.send((0, Job("tiny", ["雪<|turn|>" * 100], params, chat=False, echo=True, template_kwargs={})))
        finished = finished_choices(engine, 8)
    offsets = [9 * repeat + offset for repeat in range(100) for offset in (0, 0, 0, 1)] + [900]
    assert all([entry.offset for entry in delta.logprobs] == offsets for _, delta in finished)
    assert sum(counts) == 400 + 8
    assert max(counts) <= 64
