"""The engine's loop on a thread, with the test in the place of the HTTP process."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import torch

from tests.support.oracle import assert_idle
from twinpass import LLM
from twinpass.children import Channel
from twinpass.server.engine_process.loop import EngineLoop
from twinpass.server.messages import Failure, Job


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
