"""The scheduler and its pages against a model of the device, in which a slot holds the prefix that it was made from."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from twinpass import SamplingParams
from twinpass.engine.scheduling.request import Request
from twinpass.engine.scheduling.scheduler import Scheduler

STOP = 0


def next_token(prefix, index):
    return hash((prefix, index)) % 7


class Device:
    def __init__(self, scheduler):
        self.scheduler, self.slots, self.states, self.draws = scheduler, {}, {}, []

    def run(self, step):
        size = self.scheduler.block_size
        for source, target in step.copies:
            self.slots |= {(target, offset): self.slots.get((source, offset)) for offset in range(size)}
        self.states |= {target: self.states[source] for source, target in step.forks}
        writers, prefixes = {}, []
        for sample, start, count, _, source in step.chunks:
            tokens = tuple(
                sample.tokens[: start + count] if source < 0 else [*sample.tokens[:start], self.draws[source]]
            )
            assert len(tokens) == start + count
            prefixes.append(tokens)
            assert not (self.scheduler.recurrent and start) or self.states[sample.seat] == tokens[:start]
            self.states[sample.seat] = tokens
            for position in range(start, start + count):
                page = sample.pages[position // size]
                assert writers.setdefault(page, sample) is sample, "a page has two writers"
                self.slots[page, position % size] = tokens[: position + 1]
        for chunk, tokens in zip(step.chunks, prefixes, strict=True):
            for position in range(len(tokens)):
                assert self.slots[chunk.sample.pages[position // size], position % size] == tokens[: position + 1]
        self.draws = [next_token(p, c.sample.index) for c, p in zip(step.chunks, prefixes, strict=True) if c.draws]
        return list(zip(step.draws, self.draws, strict=True))


def check_books(scheduler, step):
    pool = scheduler.pool
    held = Counter(page for sample in scheduler.running for page in sample.pages)
    assert pool.references == [held[page] for page in range(pool.size)]
    assert pool.free == pool.size - len(held)
    assert len({sample.seat for sample in scheduler.running}) == len(scheduler.running) <= scheduler.max_samples
    assert step.tokens == sum(chunk.size for chunk in step.chunks) <= scheduler.max_tokens
    assert all(chunk.size > 0 for chunk in step.chunks)


arrivals = st.tuples(
    st.lists(st.integers(1, 2), min_size=1, max_size=14),  # two symbols, so that prefixes repeat
    st.integers(1, 12),  # max_tokens
    st.sampled_from([1, 1, 2, 5]),  # n
    st.integers(0, 10),  # the step at which it arrives
    st.one_of(st.none(), st.none(), st.integers(0, 15)),  # steps until it is cancelled
)


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(
    st.lists(arrivals, min_size=1, max_size=8), st.integers(1, 5), st.integers(0, 12), st.integers(1, 20),
    st.integers(1, 6), st.sampled_from(["plain", "cached", "recurrent"]), st.booleans(),
)  # fmt: skip
def test_no_page_leaks_none_has_two_writers_and_every_request_ends(plans, block, spare, budget, seats, kind, overlap):
    pages = -(-max(len(plan[0]) for plan in plans) // block) + spare
    scheduler = Scheduler(pages, block, budget, seats, kind == "cached", recurrent=kind == "recurrent")
    requests = [
        Request(prompt, SamplingParams(max_tokens=most, n=n), limit=pages * block + 1, seed=0, end_ids=[STOP])
        for prompt, most, n, _, _ in plans
    ]
    device, in_flight = Device(scheduler), []
    for now in range(20_000):
        for request, (*_, arrives, cancelled) in zip(requests, plans, strict=True):
            if now == arrives:
                scheduler.add(request)
            if cancelled is not None and now == arrives + cancelled:
                for sample in request.samples:
                    sample.finish_reason = sample.finish_reason or "abort"
                    scheduler.remove(sample)
        step = scheduler.schedule()
        check_books(scheduler, step)
        drawn = device.run(step) if step.chunks else []
        if overlap:
            drawn, in_flight = in_flight, drawn
        for (sample, *_), token in drawn:
            sample.pending -= 1
            if not sample.finish_reason:
                sample.append(token)
                if sample.finish_reason:
                    scheduler.remove(sample)
        if all(request.done for request in requests):
            break
    assert all(request.done for request in requests)
    assert not scheduler.running
    assert scheduler.pool.free == pages
    for request in requests:
        for sample in request.samples:
            tokens = list(request.prompt)
            while len(tokens) < request.limit and tokens[-1] != STOP:
                tokens.append(next_token(tuple(tokens), sample.index))
            assert sample.tokens == (tokens[: len(sample.tokens)] if sample.finish_reason == "abort" else tokens)
