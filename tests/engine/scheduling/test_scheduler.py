"""The scheduler and its pages against a model of the device, where a place holds the prefix that it was made from."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from twinpass import SamplingParams
from twinpass.engine.scheduling.pages import PageManager
from twinpass.engine.scheduling.request import Request
from twinpass.engine.scheduling.scheduler import Scheduler

STOP = 0


def next_token(prefix, index):
    return hash((prefix, index)) % 7


class Device:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.block_size = scheduler.pages.block_size
        self.places = {}  # by group, page and offset
        self.slots = {}
        self.sampled = []

    def places_of(self, sequence, position):
        index, offset = divmod(position, self.block_size)
        return [(group, table[index], offset) for group, table in enumerate(sequence.page_tables)]

    def run(self, step):
        for group, source, target in step.page_copies:
            for offset in range(self.block_size):
                self.places[group, target, offset] = self.places.get((group, source, offset))
        self.slots |= {target: self.slots[source] for source, target in step.slot_copies}
        writers = {}
        prefixes = []
        for sequence, start, size, _, pending_row in step.chunks:
            known = tuple(sequence.token_ids)
            tokens = known[: start + size] if pending_row < 0 else (*known[:start], self.sampled[pending_row])
            assert len(tokens) == start + size
            prefixes.append(tokens)
            assert not (self.scheduler.has_slot_state and start) or self.slots[sequence.slot] == tokens[:start]
            self.slots[sequence.slot] = tokens
            for position in range(start, start + size):
                for place in self.places_of(sequence, position):
                    assert writers.setdefault(place[:2], sequence) is sequence, "a page has two writers"
                    self.places[place] = tokens[: position + 1]
        self.sampled = []
        for chunk, tokens in zip(step.chunks, prefixes, strict=True):
            for position in range(len(tokens)):
                for place in self.places_of(chunk.sequence, position):
                    assert self.places[place] == tokens[: position + 1]
            if chunk.samples:
                self.sampled.append(next_token(tokens, chunk.sequence.index))
        return list(zip(step.sampling_chunks, self.sampled, strict=True))


def check_books(scheduler, step):
    for group, pool in enumerate(scheduler.pages.pools):
        held = Counter(page for sequence in scheduler.running for page in sequence.page_tables[group])
        assert pool.references == [held[page] for page in range(pool.size)]
        assert pool.free == pool.size - len(held)
    assert len({sequence.slot for sequence in scheduler.running}) == len(scheduler.running) <= scheduler.max_num_seqs
    assert step.num_tokens == sum(chunk.size for chunk in step.chunks) <= scheduler.max_step_tokens
    assert all(chunk.size > 0 for chunk in step.chunks)


arrival = st.tuples(
    st.lists(st.integers(1, 2), min_size=1, max_size=14),  # two symbols, so that prefixes repeat
    st.integers(1, 12),  # max_tokens
    st.sampled_from([1, 1, 2, 5]),  # n
    st.integers(0, 10),  # the step at which it arrives
    st.one_of(st.none(), st.none(), st.integers(0, 15)),  # steps until it is cancelled
)


@settings(derandomize=True, max_examples=900, deadline=None, database=None)
@given(
    arrivals=st.lists(arrival, min_size=1, max_size=8),
    block_size=st.integers(1, 5),
    spare_pages=st.lists(st.integers(0, 12), max_size=2),  # for each paged group
    max_step_tokens=st.integers(1, 20),
    max_num_seqs=st.integers(1, 6),
    kind=st.sampled_from(["plain", "cached", "recurrent"]),
    overlap=st.booleans(),
)
def test_no_page_leaks_none_has_two_writers_and_every_request_ends(
    arrivals, block_size, spare_pages, max_step_tokens, max_num_seqs, kind, overlap
):
    prompt_pages = -(-max(len(prompt) for prompt, *_ in arrivals) // block_size)
    pool_sizes = [prompt_pages + spare for spare in spare_pages]
    scheduler = Scheduler(
        PageManager(pool_sizes, block_size, prefix_caching=kind == "cached"),
        max_step_tokens=max_step_tokens,
        max_num_seqs=max_num_seqs,
        has_slot_state=kind == "recurrent",
    )
    max_len = min(pool_sizes, default=100) * block_size + 1
    requests = [
        Request(prompt, SamplingParams(max_tokens=max_tokens, n=n), max_len=max_len, seed=0, eos_token_ids=[STOP])
        for prompt, max_tokens, n, _, _ in arrivals
    ]
    device = Device(scheduler)
    in_flight = []
    for now in range(20_000):
        for request, (*_, arrives, cancelled) in zip(requests, arrivals, strict=True):
            if now == arrives:
                scheduler.add(request)
            if cancelled is not None and now == arrives + cancelled:
                for sequence in request.sequences:
                    sequence.finish_reason = sequence.finish_reason or "abort"
                    scheduler.remove(sequence)
        step = scheduler.schedule()
        check_books(scheduler, step)
        sampled = device.run(step) if step.chunks else []
        if overlap:
            sampled, in_flight = in_flight, sampled
        for (sequence, *_), token in sampled:
            sequence.num_pending -= 1
            if not sequence.finish_reason:
                sequence.append(token)
                if sequence.finish_reason:
                    scheduler.remove(sequence)
        if all(request.done for request in requests):
            break
    assert all(request.done for request in requests)
    assert not scheduler.running
    assert [pool.free for pool in scheduler.pages.pools] == pool_sizes
    for request in requests:
        for sequence in request.sequences:
            tokens = list(request.prompt)
            while len(tokens) < request.max_len and tokens[-1] != STOP:
                tokens.append(next_token(tuple(tokens), sequence.index))
            aborted = sequence.finish_reason == "abort"
            assert sequence.token_ids == (tokens[: len(sequence.token_ids)] if aborted else tokens)
