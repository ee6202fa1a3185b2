from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import torch

from tests.support.oracle import assert_idle
from twinpass import LLM
from twinpass.children import Channel
from twinpass.server.loop import Loop
from twinpass.server.messages import Failure, Job


def test_running_out_of_memory_fails_what_is_open_and_no_more(tiny):
    llm, (ours, theirs) = LLM(tiny(), device="cpu"), Pipe()
    engine = Channel(ours)

    def last_event(number):
        engine.send((number, Job("tiny", ["a"], {"max_tokens": 3}, False, False, {})))
        while True:
            for _, event in engine.receive()[0]:
                if isinstance(event, Failure) or getattr(event, "finish_reason", None):
                    return event

    def exhaust(*_):
        raise torch.OutOfMemoryError

    with ThreadPoolExecutor(1) as pool, ours:
        running = pool.submit(Loop(llm, Channel(theirs), {}).run)
        with llm.model.lm_head.register_forward_hook(exhaust):
            assert last_event(0).status == 500
        assert last_event(1).finish_reason == "length"
    running.result()
    assert_idle(llm)
