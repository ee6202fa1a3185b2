"""Continuous batching: which tokens of which sequences the next step computes."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from .pages import PageCopy, PageManager
from .pool import Pool
from .request import NO_ROW, Request, TokenSequence
from .slots import SlotCopy, SlotManager


class Chunk(NamedTuple):
    """The `size` tokens of a sequence from position `start` that one step computes."""

    sequence: TokenSequence
    start: int
    size: int
    samples: bool  # it reaches the sequence's last token, so the next one is sampled from its last row
    pending_row: int  # if its token is still on the device, that token's row among those of the step before; else -1


@dataclass
class Step:
    """One forward pass. Its rows are the tokens of its chunks, in order."""

    chunks: list[Chunk] = field(default_factory=list)
    sampling_chunks: list[Chunk] = field(default_factory=list)  # those of `chunks` after which a token is sampled
    num_tokens: int = 0
    page_copies: list[PageCopy] = field(default_factory=list)
    slot_copies: list[SlotCopy] = field(default_factory=list)
    new_to_sampler: list[TokenSequence] = field(default_factory=list)  # they sample for the first time in their row

    @property
    def is_decode(self) -> bool:
        """Whether every sequence brings one token, which may also be a token of its prompt."""
        return self.num_tokens == len(self.chunks)


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives its own up and is recomputed later.

    A step may be scheduled while the one before it still runs. The device runs steps in order, so a page can be freed,
    reused or published as soon as the steps that touch it are scheduled. `slots` is None unless some layer is
    recurrent, and must have at least `max_num_seqs` of them.
    """

    def __init__(
        self,
        pages: PageManager,
        slots: SlotManager | None = None,
        *,
        max_step_tokens: int,
        max_num_seqs: int,
        max_loras: int = 1,
    ) -> None:
        self.pages = pages
        self.slots = slots
        self.prefixes = pages.prefixes
        self.max_step_tokens = max_step_tokens
        self.max_num_seqs = max_num_seqs
        self.max_loras = max_loras
        self._pools: list[Pool] = [*pages.pools] if slots is None else [*pages.pools, slots.pool]
        self._needs_branch_points = slots is not None or bool(pages.windowed_pools)
        self.preemptions = 0
        self.reset()

    def reset(self) -> None:
        """Drop every sequence and the prefix cache, whatever state they are in."""
        for pool in self._pools:
            pool.reset()
        self.prefixes.forget()
        self.waiting: deque[TokenSequence] = deque()
        self.running: list[TokenSequence] = []
        self._free_sampler_rows = list(range(self.max_num_seqs))

    def forget_prefixes(self) -> None:
        """Empty the prefix cache, and keep running sequences from adding state that rests on what it held."""
        for pool in self._pools:
            pool.forget()
        self.stop_publishing()
        self.prefixes.forget()
        if self._needs_branch_points:
            for request in dict.fromkeys(sequence.request for sequence in (*self.running, *self.waiting)):
                self.prefixes.record_prompt(request)

    def stop_publishing(self) -> None:
        """Keep the state of the running sequences, and of any that fork from them, out of the prefix cache."""
        for sequence in self.running:
            sequence.may_publish = False

    def restart(self) -> None:
        """Forget all that the weights have computed. Running sequences keep their tokens and are recomputed."""
        self.forget_prefixes()
        while self.running:
            self._requeue_newest()

    def add(self, request: Request) -> None:
        """Queue the sequences of a request."""
        self.waiting.extend(request.sequences)
        if self._needs_branch_points:
            self.prefixes.record_prompt(request)

    def remove(self, sequence: TokenSequence) -> None:
        """Free what a finished sequence holds. If it is waiting, it leaves the queue when its turn comes."""
        if sequence.sampler_row != NO_ROW:
            self.running.remove(sequence)
            self._release(sequence)

    def schedule(self) -> Step:
        """Plan the next step: the running sequences first, and then as many waiting ones as fit."""
        step = Step()
        earlier_preemptions = self.preemptions
        if self.pages.windowed_pools:
            self.pages.slide_windows(self.running)
        # These are chosen before the step moves anything, because state is copied before the step writes it.
        forkable = {}
        if self.waiting:
            forkable = {sequence.request: sequence for sequence in self.running if self._can_fork(sequence)}
        for sequence in self.running:  # preemption shortens the list from its end
            if step.num_tokens == self.max_step_tokens:
                break
            may_grow = len(sequence.token_ids) + sequence.num_pending < sequence.request.max_len
            if may_grow and self._make_room(sequence):
                self._add_chunk(sequence, step)
        if self.waiting and self.preemptions == earlier_preemptions:
            self._admit(step, forkable)
        return step

    def _can_fork(self, sequence: TokenSequence) -> bool:
        """Return whether siblings can start from this sequence's state before the last token of the prompt."""
        if len(sequence.request.sequences) == 1:
            return False
        fork_position = len(sequence.request.prompt) - 1
        if self.slots is not None:  # pages keep earlier positions, but a slot only the newest
            return sequence.num_computed == fork_position
        if sequence.num_computed < fork_position:
            return False
        return not self.pages.windowed_pools or self.pages.holds_window_of(sequence, fork_position)

    def _make_room(self, sequence: TokenSequence) -> bool:
        """Preempt sequences until this one has room for a token. Return False if it was preempted itself."""
        while not self.pages.try_grow(sequence):
            preempted = self._requeue_newest()
            self.preemptions += 1
            if preempted is sequence:
                return False
        return True

    def _add_chunk(self, sequence: TokenSequence, step: Step) -> None:
        """Add to the step as many of the sequence's uncomputed tokens as its budget allows."""
        request = sequence.request
        start = sequence.num_computed
        length = len(sequence.token_ids) + sequence.num_pending
        end = min(length, start + self.max_step_tokens - step.num_tokens)
        fork_position = len(request.prompt) - 1
        if start < fork_position < end and len(request.sequences) > 1:
            end = fork_position  # the siblings fork here, and all take the last prompt token together
        if self.slots is not None:
            if start % self.pages.block_size == 0:
                step.slot_copies += self.slots.take_snapshot(sequence)
            if end > start + 1:
                end = self.slots.chunk_end(sequence, end)
        if end > start + 1 and self.pages.windowed_pools:
            end = self.pages.grow_windows(sequence, end, num_others=len(self.running) - 1)

        pending_row = sequence.pending_row if sequence.num_pending else -1
        chunk = Chunk(sequence, start, end - start, end == length, pending_row)
        step.chunks.append(chunk)
        step.num_tokens += chunk.size
        sequence.num_computed = end
        if chunk.samples:
            sequence.num_pending += 1
            sequence.pending_row = len(step.sampling_chunks)
            step.sampling_chunks.append(chunk)
            if not sequence.is_known_to_sampler:
                sequence.is_known_to_sampler = True
                step.new_to_sampler.append(sequence)
        if end // self.pages.block_size > sequence.num_published_pages:
            self.pages.publish(sequence)

    def _admit(self, step: Step, forkable: dict[Request, TokenSequence]) -> None:
        """Start waiting sequences in order, until one does not fit."""
        deferred: list[TokenSequence] = []  # they wait for another's prefill, and each keeps a sampler row free
        prefilling = {sequence.request for sequence in self.running if _is_prefilling(sequence)}
        adapters = {sequence.request.lora for sequence in self.running} - {None}
        while self.waiting and step.num_tokens < self.max_step_tokens and len(deferred) < len(self._free_sampler_rows):
            sequence = self.waiting[0]
            request = sequence.request
            sibling = forkable.get(request)
            if sequence.finish_reason:
                self.waiting.popleft()
                continue
            if sibling is None and (request in prefilling or self._awaits_snapshot(sequence)):
                deferred.append(self.waiting.popleft())
                continue
            needs_new_adapter = request.lora is not None and request.lora not in adapters
            if needs_new_adapter and len(adapters) >= self.max_loras:
                break
            if not self._try_start(sequence, sibling, step):
                break
            if needs_new_adapter:
                adapters.add(request.lora)
            self.running.append(self.waiting.popleft())
            self._add_chunk(sequence, step)
            if _is_prefilling(sequence):
                prefilling.add(request)
        self.waiting.extendleft(reversed(deferred))

    def _awaits_snapshot(self, sequence: TokenSequence) -> bool:
        """Return whether to hold a sequence back. Pages can be read in the step that writes them, but a slot cannot."""
        return self.slots is not None and self.slots.should_wait(sequence, self.running)

    def _try_start(self, sequence: TokenSequence, sibling: TokenSequence | None, step: Step) -> bool:
        """Give a sequence its pages and slots. Return False if it does not fit.

        It starts from the state in the prefix cache, or from that of a `sibling` if that reaches further.
        """
        position = self.pages.count_cached_tokens(sequence, None if self.slots is None else self.slots.has_snapshot)
        fork_position = len(sequence.request.prompt) - 1
        if sibling is not None and fork_position > position:
            position = fork_position
        else:
            sibling = None
        page_copies = self.pages.try_allocate(sequence, position, sibling, num_running=len(self.running))
        if page_copies is None:
            return False
        step.page_copies += page_copies
        if self.slots is not None:
            step.slot_copies += self.slots.allocate(sequence, position, sibling)
        sequence.num_computed = position
        sequence.may_publish = sibling is None or sibling.may_publish
        sequence.sampler_row = self._free_sampler_rows.pop()
        sequence.is_known_to_sampler = False
        if sequence.request.num_cached_tokens is None:
            sequence.request.num_cached_tokens = position
        return True

    def _requeue_newest(self) -> TokenSequence:
        """Send the newest running sequence back to the head of the queue, and return it."""
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        return sequence

    def _release(self, sequence: TokenSequence) -> None:
        self.pages.release(sequence)
        if self.slots is not None:
            self.slots.release(sequence)
        sequence.num_computed = 0
        self._free_sampler_rows.append(sequence.sampler_row)
        sequence.sampler_row = NO_ROW


def _is_prefilling(sequence: TokenSequence) -> bool:
    return sequence.num_computed < len(sequence.request.prompt)
