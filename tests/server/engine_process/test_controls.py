"""Updates and pauses that meet running jobs. The loop is on a thread, and each control arrives at a chosen step."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import Pipe

import pytest
import torch
from safetensors.torch import save_file

from tests.support.adapters import loaded_by_peft, save_adapter
from tests.support.oracle import assert_idle, reference_model
from tests.support.rule import error
from tests.support.sampling import all_logprobs, sampled_logprobs, trained
from twinpass import LLM
from twinpass.children import Channel
from twinpass.server.engine_process.loop import EngineLoop
from twinpass.server.messages import (
    ChoiceDelta,
    Done,
    Failure,
    Job,
    LoadAdapter,
    Pause,
    ResetPrefixCache,
    Resume,
    UnloadAdapter,
    UpdateWeights,
)

PROMPT = list(range(70))
NUM_TOKENS = 12
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Driver:
    """Stands in for the HTTP process."""

    def __init__(self, llm, loop, channel):
        self._llm = llm
        self._loop = loop
        self._channel = channel
        self._ids = itertools.count()
        self._events = []

    def send(self, command):
        command_id = next(self._ids)
        self._channel.send((command_id, command))
        return command_id

    def cancel(self, job_id):
        self._channel.send((job_id, None))

    def interrupt(self, running, commands, at_step=4):
        """Start a job, and have the commands prepared while the engine is at one of its steps. Return all their ids."""
        steps = itertools.count(1)
        sent = threading.Event()
        command_ids = []

        def send_commands(_step):
            if next(steps) == at_step:
                for command in commands:
                    command_ids.append(self.send(command))
                    while self._loop._inbox.qsize() < len(command_ids):
                        sent.wait(0.001)
                sent.set()

        self._llm.engine.observer = send_commands
        job_id = self.send(running)
        assert sent.wait(120)
        return job_id, *command_ids

    def finish(self, command_id):
        """Wait until a control or a job of one choice has ended, and return its events."""
        while True:
            events = [event for event_id, event in self._events if event_id == command_id]
            if events and (isinstance(events[-1], Done | Failure) or getattr(events[-1], "finish_reason", None)):
                return events
            self._events += self._channel.receive()[0]

    def call(self, control):
        (event,) = self.finish(self.send(control))
        return event

    def sample(self, job_id):
        """Return a job's tokens, their logprobs, and its last delta."""
        deltas = [event for event in self.finish(job_id) if isinstance(event, ChoiceDelta)]
        entries = [entry for delta in deltas for entry in delta.logprobs]
        return [entry.token_id for entry in entries], [entry.logprob for entry in entries], deltas[-1]

    def assert_sampled_by(self, job_id, reference, version):
        token_ids, logprobs, last = self.sample(job_id)
        assert (len(token_ids), last.weight_versions) == (NUM_TOKENS, [(version, 0)])
        assert error(logprobs, sampled_logprobs(reference, PROMPT, token_ids)) < 1e-3


@contextmanager
def driving(folder, device="cpu", adapter_folders=None, **options):
    http_end, engine_end = Pipe()
    with LLM(folder, "float32", device, num_kv_blocks=16, max_num_seqs=4, max_model_len=256, **options) as llm:
        loop = EngineLoop(llm, Channel(engine_end), adapter_folders or {})

        def run():
            with engine_end:  # so that the test does not wait for a loop that has failed
                loop.run()

        with ThreadPoolExecutor(1) as pool, http_end:
            running = pool.submit(run)
            yield Driver(llm, loop, Channel(http_end))
        running.result()
        assert_idle(llm)


def job(model="tiny", **params):
    params = {"max_tokens": NUM_TOKENS, "ignore_eos": True, "logprobs": 0} | params
    return Job(
        model,
        [PROMPT],
        params,
        chat=False,
        echo=False,
        template_kwargs={},
        is_adapter=model != "tiny",
        returns_prompt_logprobs="prompt_logprobs" in params,
    )


def update_to(model, folder):
    save_file({name: weight.detach() for name, weight in model.named_parameters()}, folder / "part.safetensors")
    return UpdateWeights([str(folder / "part.safetensors")])


@pytest.mark.parametrize("device", DEVICES)
def test_running_jobs_end_on_the_old_weights_and_later_ones_start_on_the_new(tiny, tmp_path, device):
    model = trained(tiny())
    with driving(tiny(), device) as driver:
        running, update, later, cancelled = driver.interrupt(job(), [update_to(model, tmp_path), job(), job()])
        driver.cancel(cancelled)
        assert driver.finish(update) == [Done(1)]
        driver.assert_sampled_by(running, reference_model(tiny()), version=0)
        driver.assert_sampled_by(later, model, version=1)

        (_, first, *_) = driver.finish(driver.send(job(prompt_logprobs=0)))
        truth = all_logprobs(model, PROMPT)
        of_tokens = truth.gather(1, torch.tensor(PROMPT[1:])[:, None])
        ranks = torch.tensor(first.prompt_logprobs.ranks)
        assert ((truth > of_tokens + 1e-3).sum(1) < ranks).all()
        assert (ranks <= (truth > of_tokens - 1e-3).sum(1)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_kept_job_says_where_the_new_weights_took_over(tiny, tmp_path, device):
    model = trained(tiny())
    with driving(tiny(), device) as driver:
        running, pause = driver.interrupt(job(), [Pause("keep", clear_cache=False)])
        assert driver.finish(pause) == [Done(0)]
        assert driver.call(update_to(trained(tiny(), seed=1), tmp_path)) == Done(1)
        assert driver.call(update_to(model, tmp_path)) == Done(2)
        driver.call(Resume())
        token_ids, logprobs, last = driver.sample(running)
    assert last.weight_versions == [(0, 0), (2, 4)]
    assert error(logprobs[:4], sampled_logprobs(reference_model(tiny()), PROMPT, token_ids)[:4]) < 1e-3
    assert error(logprobs[4:], sampled_logprobs(model, PROMPT, token_ids)[4:]) < 1e-3


def test_a_prompt_that_two_versions_scored_names_both(tiny, tmp_path):
    with driving(tiny(), max_num_batched_tokens=8) as driver:
        running, _ = driver.interrupt(job(prompt_logprobs=0), [Pause("keep", clear_cache=False)])
        driver.call(update_to(trained(tiny()), tmp_path))
        driver.call(Resume())
        assert driver.sample(running)[2].weight_versions == [(0, 0), (1, 0)]


def test_a_pause_may_wait_for_jobs_or_end_them_within_their_prompt(tiny):
    reference = reference_model(tiny())
    with driving(tiny(), max_num_batched_tokens=8) as driver:
        commands = [ResetPrefixCache(recompute_running=True), Pause("wait", clear_cache=True)]
        running, _, pause = driver.interrupt(job(), commands, at_step=12)
        driver.finish(pause)
        assert not driver._llm.engine.scheduler.running
        driver.assert_sampled_by(running, reference, version=0)
        driver.call(Resume())
        running, _ = driver.interrupt(job(hidden_states=[0]), [Pause("abort", clear_cache=True)])
        token_ids, _, last = driver.sample(running)
    assert (token_ids, last.finish_reason, last.hidden_states) == ([], "abort", None)


def test_a_job_keeps_its_adapter_and_a_held_one_gets_the_newest(tiny, tmp_path):
    folders = [str(save_adapter(tiny(), tmp_path / str(seed), seed)) for seed in range(3)]
    references = [loaded_by_peft(tiny(), folder) for folder in folders]
    with driving(tiny(), adapter_folders={"a": folders[0]}) as driver:
        commands = [LoadAdapter("a", folders[1], is_upload=False), Pause("keep", clear_cache=False), job("a")]
        running, _, _, held = driver.interrupt(job("a"), commands)
        assert driver.call(LoadAdapter("a", folders[2], is_upload=False)) == Done(2)
        driver.call(Resume())
        driver.assert_sampled_by(running, references[0], version=0)
        driver.assert_sampled_by(held, references[2], version=2)

        running, _ = driver.interrupt(job("a"), [UnloadAdapter("a")])
        driver.assert_sampled_by(running, references[2], version=2)
        assert driver.call(job("a")).status == 404  # and not an answer of the base model


def test_an_update_that_fails_halfway_ends_the_loop(tiny, tmp_path, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("twinpass.engine.core.Engine._write_weights", run_out_of_memory)
    with pytest.raises(RuntimeError, match="failed halfway"), driving(tiny()) as driver:
        assert driver.call(update_to(trained(tiny()), tmp_path)).status == 500
