"""A model of the device for the scheduler, in which a place or a slot holds the prefix that it was made from."""

from collections import Counter

from twinpass import SamplingParams
from twinpass.engine.scheduling.pages import PageManager, PagePool
from twinpass.engine.scheduling.prefixes import Prefixes
from twinpass.engine.scheduling.request import Request
from twinpass.engine.scheduling.scheduler import Scheduler
from twinpass.engine.scheduling.slots import SlotManager, SnapshotSpacing


def next_token(prefix, index):
    return hash((prefix, index)) % 7


def make_scheduler(pools, block_size, *, caching=True, snapshots=None, min_saved_pages=1, **limits):
    """`pools` has a size and a window for each paged group. With `snapshots`, the model has recurrent layers too."""
    limits = {"max_step_tokens": 1000, "max_num_seqs": 4} | limits
    prefixes = Prefixes(block_size, enabled=caching)
    pages = PageManager([PagePool(size, block_size, window) for size, window in pools], prefixes)
    spacing = SnapshotSpacing(min_saved=min_saved_pages, first_distance=min_saved_pages)
    slots = None if snapshots is None else SlotManager(limits["max_num_seqs"] + snapshots, prefixes, spacing)
    return Scheduler(pages, slots, **limits)


class Device:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.pools = scheduler.pages.pools
        self.block_size = scheduler.pages.block_size
        self.places = {}  # by group, page and offset
        self.slots = {}
        self.sampled = []

    def generate(self, prompts, max_tokens=1, n=1):
        """Run requests to their end, and return them. `steps` then has the steps that this took."""
        params = SamplingParams(max_tokens=max_tokens, n=n)
        requests = [Request(list(prompt), params, max_len=10**6, seed=0) for prompt in prompts]
        self.steps = []
        for request in requests:
            self.scheduler.add(request)
        while not all(request.done for request in requests):
            step = self.scheduler.schedule()
            assert step.chunks
            check_books(self.scheduler, step)
            self.steps.append(step)
            deliver(self.scheduler, self.run(step))
        return requests

    def cached_tokens(self, *prompts):
        """Run the prompts together, and return how many tokens of each came from the prefix cache."""
        return [request.num_cached_tokens for request in self.generate(prompts)]

    def place(self, sequence, group, position):
        index, offset = divmod(position, self.block_size)
        page = sequence.page_tables[group][index]
        assert page < self.pools[group].size, "the scratch page is used"
        return group, page, offset

    def run(self, step):
        for group, source, target in step.page_copies:
            for offset in range(self.block_size):
                self.places[group, target, offset] = self.places.get((group, source, offset))
        for source, target in step.slot_copies:
            self.slots[target] = self.slots[source]
        writers = {}
        prefixes = []
        for sequence, start, size, _, pending_row in step.chunks:
            known = tuple(sequence.token_ids)
            tokens = known[: start + size] if pending_row < 0 else (*known[:start], self.sampled[pending_row])
            assert len(tokens) == start + size
            prefixes.append(tokens)
            if self.scheduler.slots is not None:
                assert start == 0 or self.slots[sequence.state_slot] == tokens[:start]
                self.slots[sequence.state_slot] = tokens
            for group in range(len(self.pools)):
                for position in range(start, start + size):
                    place = self.place(sequence, group, position)
                    assert writers.setdefault(place[:2], sequence) is sequence, "a page has two writers"
                    self.places[place] = tokens[: position + 1]
        self.sampled = []
        for chunk, tokens in zip(step.chunks, prefixes, strict=True):
            self.check_visible_tokens(chunk, tokens)
            if chunk.samples:
                self.sampled.append(next_token(tokens, chunk.sequence.index))
        return list(zip(step.sampling_chunks, self.sampled, strict=True))

    def check_visible_tokens(self, chunk, tokens):
        for group, pool in enumerate(self.pools):
            first_visible = 0 if pool.window is None else max(chunk.start - pool.window + 1, 0)
            for position in range(first_visible, len(tokens)):
                assert self.places[self.place(chunk.sequence, group, position)] == tokens[: position + 1]
            passed_pages = chunk.sequence.page_tables[group][: first_visible // self.block_size]
            assert all(page == pool.size for page in passed_pages), "a page is held outside the window"


def check_books(scheduler, step):
    running = scheduler.running
    for group, pool in enumerate(scheduler.pages.pools):
        check_references(pool, [page for sequence in running for page in sequence.page_tables[group]])
    if scheduler.slots is not None:
        check_references(scheduler.slots.pool, [sequence.state_slot for sequence in running])
        assert max(scheduler.slots.pool.references) <= 1
    assert len({sequence.sampler_row for sequence in running}) == len(running) <= scheduler.max_num_seqs
    assert step.num_tokens == sum(chunk.size for chunk in step.chunks) <= scheduler.max_step_tokens
    assert all(chunk.size > 0 for chunk in step.chunks)
    assert step.chunks or not (step.page_copies or step.slot_copies), "the engine launches no empty step"


def check_references(pool, units):
    held = Counter(unit for unit in units if unit != pool.size)
    assert pool.references == [held[unit] for unit in range(pool.size)]
    assert pool.free == pool.size - len(held)


def deliver(scheduler, sampled):
    for (sequence, *_), token in sampled:
        sequence.num_pending -= 1
        if not sequence.finish_reason:
            sequence.append(token)
            if sequence.finish_reason:
                scheduler.remove(sequence)
