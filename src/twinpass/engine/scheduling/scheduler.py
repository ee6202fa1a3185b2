"""Continuous batching: which tokens of which samples the next step computes, and in which pages."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from .pages import PagePool, page_key
from .request import Request, TokenSequence


class Chunk(NamedTuple):
    """`size` positions of a sample from `start`."""

    sample: TokenSequence
    start: int
    size: int
    draws: bool  # it reaches the sample's last token, so a new one is drawn
    source: int  # if its token is still on the device, that token's row among the previous step's draws; else -1


@dataclass
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Chunk] = field(default_factory=list)
    tokens: int = 0
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from page, to page), made before the step
    forks: list[tuple[int, int]] = field(default_factory=list)  # the same for the recurrent states of seats
    seated: list[TokenSequence] = field(default_factory=list)  # those that draw for the first time in their seat


class Scheduler:
    """First come, first served. When pages run out, the newest sample gives its own up and is recomputed later.

    A step may be scheduled while the one before it still runs. The device runs steps in order, so a page can be freed,
    reused or published as soon as the steps that touch it are scheduled.
    """

    def __init__(
        self, pages: int, block_size: int, max_tokens: int, max_samples: int, prefix_caching: bool, max_loras: int = 1,
        recurrent: bool = False,
    ) -> None:  # fmt: skip
        self.block_size, self.max_tokens, self.max_samples = block_size, max_tokens, max_samples
        self.prefix_caching, self.max_loras, self.recurrent = prefix_caching, max_loras, recurrent
        self.preemptions = 0
        self.reset(pages)

    def reset(self, pages: int) -> None:
        """Drop every sample and the prefix cache, whatever state they are in."""
        self.pool = PagePool(pages)
        self.waiting: deque[TokenSequence] = deque()
        self.running: list[TokenSequence] = []
        self._seats = list(range(self.max_samples))

    def forget_prefixes(self) -> None:
        self.pool.forget()
        for sample in self.running:
            sample.published = sample.request.limit  # its later pages rest on those just forgotten

    def restart(self) -> None:
        """Forget all that the weights have computed. Running samples keep their tokens and are recomputed."""
        self.forget_prefixes()
        while self.running:
            self._unseat(newest := self.running.pop())
            self.waiting.appendleft(newest)

    def add(self, request: Request) -> None:
        self.waiting.extend(request.samples)

    def remove(self, sample: TokenSequence) -> None:
        """For a sample that has finished. If it is waiting, it leaves the queue when its turn comes."""
        if sample.seat >= 0:
            self.running.remove(sample)
            self._unseat(sample)

    def schedule(self) -> Step:
        step, preemptions = Step(), self.preemptions
        # Read before this step moves anything: a page is copied before the step writes it.
        prefilled = list(filter(self._can_fork, self.running)) if self.waiting else []
        for sample in self.running:  # preemption shortens the list from its end
            if step.tokens == self.max_tokens:
                break
            if len(sample.tokens) + sample.pending < sample.request.limit and self._make_room(sample):
                self._advance(sample, step)
        if self.waiting and self.preemptions == preemptions:
            self._admit(step, {sample.request: sample for sample in prefilled})
        return step

    def _can_fork(self, sample: TokenSequence) -> bool:
        """Pages keep every position. A recurrent state is that of the newest alone."""
        beyond = sample.computed - (len(sample.request.prompt) - 1)
        return beyond == 0 if self.recurrent else beyond >= 0

    def _make_room(self, sample: TokenSequence) -> bool:
        if sample.computed < len(sample.pages) * self.block_size:
            return True
        while not self.pool.free:
            newest = self.running.pop()
            self._unseat(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sample:
                return False
        sample.pages.append(self.pool.take())
        return True

    def _advance(self, sample: TokenSequence, step: Step) -> None:
        start, length, shared = sample.computed, len(sample.tokens) + sample.pending, len(sample.request.prompt) - 1
        end = min(length, start + self.max_tokens - step.tokens)
        if start < shared < end and len(sample.request.samples) > 1:
            end = shared  # the siblings fork here, and all take the last prompt token together
        chunk = Chunk(sample, start, end - start, end == length, sample.draw_row if sample.pending else -1)
        step.chunks.append(chunk)
        step.tokens += end - start
        sample.computed = end
        if end == length:
            sample.pending += 1
            sample.draw_row = len(step.draws)
            step.draws.append(chunk)
            if not sample.drawn_here:
                sample.drawn_here = True
                step.seated.append(sample)
        if end // self.block_size > sample.published:
            self._publish(sample)

    def _admit(self, step: Step, prefilled: dict[Request, TokenSequence]) -> None:
        deferred: list[TokenSequence] = []  # waiting for a sibling's prefill; each keeps a seat free
        filling = {sample.request for sample in self.running if sample.computed < len(sample.request.prompt)}
        adapters = {None, *(sample.request.lora for sample in self.running)}
        while self.waiting and step.tokens < self.max_tokens and len(deferred) < len(self._seats):
            sample = self.waiting[0]
            sibling = prefilled.get(sample.request)
            if sample.finish_reason:
                self.waiting.popleft()
            elif sibling is None and sample.request in filling:
                deferred.append(self.waiting.popleft())
            elif (sample.request.lora in adapters or len(adapters) <= self.max_loras) and self._place(
                sample, sibling, step
            ):
                adapters.add(sample.request.lora)
                self.running.append(self.waiting.popleft())
                self._advance(sample, step)
                if sample.computed < len(sample.request.prompt):
                    filling.add(sample.request)
            else:
                break
        self.waiting.extendleft(reversed(deferred))

    def _place(self, sample: TokenSequence, sibling: TokenSequence | None, step: Step) -> bool:
        """Give a sample a seat and pages for all its tokens, sharing those that exist. False if they do not fit."""
        size, pool = self.block_size, self.pool
        shared = self._cached_pages(sample)
        computed, fork = len(shared) * size, len(sample.request.prompt) - 1
        if sibling is not None and fork > computed:
            shared, computed = sibling.pages[: fork // size].tolist(), fork
        new = -(-len(sample.tokens) // size) - len(shared)
        # Some pages stay free for running samples to grow into, or this one would be preempted at once.
        headroom = min(len(self.running), pool.size // 32)
        if new + sum(pool.references[page] == 0 for page in shared) + headroom > pool.free:
            return False
        sample.pages = array("i", [pool.share(page) for page in shared] + [pool.take() for _ in range(new)])
        if sibling is not None and computed % size:
            step.copies.append((sibling.pages[len(shared)], sample.pages[len(shared)]))
        sample.seat, sample.computed, sample.drawn_here = self._seats.pop(), computed, False
        sample.published = len(shared)
        if self.recurrent and sibling is not None and computed:
            step.forks.append((sibling.seat, sample.seat))
        if sample.request.cached_tokens is None:
            sample.request.cached_tokens = computed
        return True

    def _unseat(self, sample: TokenSequence) -> None:
        self._publish(sample)
        self.pool.release(sample.pages)
        self._seats.append(sample.seat)
        sample.seat, sample.pages, sample.computed = -1, array("i"), 0

    def _cached_pages(self, sample: TokenSequence) -> list[int]:
        pages: list[int] = []
        for index in range(sample.skippable // self.block_size if self.prefix_caching else 0):
            page = self.pool.find(self._key(sample, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def _publish(self, sample: TokenSequence) -> None:
        full = min(sample.computed, len(sample.tokens)) // self.block_size
        for index in range(sample.published, full if self.prefix_caching else 0):
            self.pool.publish(sample.pages[index], self._key(sample, index))
        sample.published = max(sample.published, full)

    def _key(self, sample: TokenSequence, index: int) -> bytes:
        keys, size, lora = sample.page_keys, self.block_size, sample.request.lora
        first = b"" if lora is None else lora.key
        while len(keys) <= index:
            keys.append(page_key(keys[-1] if keys else first, sample.tokens[len(keys) * size : (len(keys) + 1) * size]))
        return keys[index]
