"""Which slot holds each sequence's recurrent state, and the snapshots of that state in the prefix cache."""

from collections.abc import Iterable
from typing import NamedTuple

from .pool import Pool
from .prefixes import Prefixes
from .request import NO_SLOT, TokenSequence

_DISTANCE_GROWTH = 4  # each snapshot inside a prompt lies this many times further from the end than the next one


class SnapshotSpacing(NamedTuple):
    """How sparingly a prompt is cut for snapshots that no prompt has asked for yet, in pages."""

    min_saved: int  # a snapshot lies at least this far after the one before it, or after the start
    first_distance: int  # from the last snapshot of a prompt back to the one before it


# A GPU reads the weights for one more step in the time that about 4 pages of 64 tokens take, and a chunk of under 16
# leaves it partly idle. On a CPU, a step costs little beside its tokens.
GPU_SPACING = SnapshotSpacing(min_saved=4, first_distance=16)
CPU_SPACING = SnapshotSpacing(min_saved=1, first_distance=1)


class SlotCopy(NamedTuple):
    """A recurrent state that is copied before a step: from a sibling, from a snapshot, or to a snapshot.

    A step's copies must be made in order, since one may read or overwrite the slots of an earlier one.
    """

    source: int
    target: int


class SlotManager:
    """One pool of slots for all recurrent layers. A running sequence holds one, and any other may keep a snapshot.

    A snapshot is the state at the end of a page, under that page's key. A slot has the state of its newest token alone,
    so a prompt's chunk must end where one is taken, which costs that prompt a step. They are taken:

    - at every branch point, so that prompts with a shared start compute it once;
    - after a prompt's last full page and at growing distances before it, for the next turn of a chat that rewrites the
      answer, and for another question about the same text;
    - after an answer's newest full page, for the next turn of a chat and for a sequence that is preempted.
    """

    def __init__(self, num_slots: int, prefixes: Prefixes, spacing: SnapshotSpacing) -> None:
        self.pool = Pool(num_slots)
        self.prefixes = prefixes
        self.block_size = prefixes.block_size
        self.spacing = spacing

    def has_snapshot(self, key: bytes) -> bool:
        """Return whether the prefix cache has the state at the end of the page with this key."""
        return self.pool.find(key) is not None

    def allocate(self, sequence: TokenSequence, position: int, sibling: TokenSequence | None) -> list[SlotCopy]:
        """Give a sequence a slot, and return the copy that brings in the state of its first `position` tokens.

        That state is the `sibling`'s, or without one, a snapshot. The pool has a slot for every sequence that can run.
        """
        source = None
        if sibling is not None:
            source = sibling.state_slot
        elif position:
            source = self.pool.find(self._key_at(sequence, position))
            assert source is not None
            self.pool.evict_last(source)
        sequence.state_slot = self.pool.take()  # if it is the last free one, this is the snapshot itself
        sequence.snapshot_positions = self._plan_snapshots(sequence, position) if sibling is None else []
        return [] if source in (None, sequence.state_slot) else [SlotCopy(source, sequence.state_slot)]

    def chunk_end(self, sequence: TokenSequence, end: int) -> int:
        """Return where a chunk that could reach `end` must stop, so that the next step can take a snapshot."""
        if not self.prefixes.may_publish(sequence):
            return end
        next_boundary = (sequence.num_computed // self.block_size + 1) * self.block_size
        boundaries = range(next_boundary, min(end, len(sequence.request.prompt)), self.block_size)
        return next((position for position in boundaries if self._wants_snapshot(sequence, position)), end)

    def take_snapshot(self, sequence: TokenSequence) -> list[SlotCopy]:
        """Return the copy that keeps a sequence's state before its next chunk, if a snapshot is due and has room."""
        position = sequence.num_computed
        if not (self._can_snapshot(sequence) and self._wants_snapshot(sequence, position)):
            return []
        self._drop_earlier_answer_snapshot(sequence)
        key = self._key_at(sequence, position)
        slot = self.pool.find(key)
        if slot is not None:
            self.pool.evict_last(slot)
            return []
        if not self.pool.free:
            return []
        slot = self.pool.take()
        self.pool.publish(slot, key)
        self.pool.release([slot])
        return [SlotCopy(sequence.state_slot, slot)]

    def should_wait(self, sequence: TokenSequence, running: Iterable[TokenSequence]) -> bool:
        """Return whether a running sequence is on its way to a branch point from which this one could start."""
        for index in reversed(range(self.prefixes.max_cached_pages(sequence))):
            key = self.prefixes.key(sequence, index)
            if self.has_snapshot(key):
                return False
            if self.prefixes.is_branch_point(sequence, index):
                position = (index + 1) * self.block_size
                if any(self._will_reach(other, position, key) for other in running):
                    return True
        return False

    def release(self, sequence: TokenSequence) -> None:
        """Take back the slot of a sequence. If its state is at the end of a page, it stays as a snapshot."""
        if self._can_snapshot(sequence):
            self.pool.publish(sequence.state_slot, self._key_at(sequence, sequence.num_computed))
        self.pool.release([sequence.state_slot])
        sequence.state_slot = NO_SLOT

    def _key_at(self, sequence: TokenSequence, position: int) -> bytes:
        return self.prefixes.key(sequence, position // self.block_size - 1)

    def _can_snapshot(self, sequence: TokenSequence) -> bool:
        """Return whether the sequence's state is that at the end of a page, whose tokens the host knows."""
        position = sequence.num_computed
        is_at_boundary = position % self.block_size == 0 and 0 < position <= len(sequence.token_ids)
        return is_at_boundary and self.prefixes.may_publish(sequence)

    def _wants_snapshot(self, sequence: TokenSequence, position: int) -> bool:
        if position >= len(sequence.request.prompt) or position in sequence.snapshot_positions:
            return True
        return self.prefixes.is_branch_point(sequence, position // self.block_size - 1)

    def _will_reach(self, sequence: TokenSequence, position: int, key: bytes) -> bool:
        """Return whether the sequence has yet to pass a place in its prompt, and may leave a snapshot there."""
        is_ahead = sequence.num_computed <= position <= len(sequence.request.prompt)
        return is_ahead and self.prefixes.may_publish(sequence) and self._key_at(sequence, position) == key

    def _plan_snapshots(self, sequence: TokenSequence, start: int) -> list[int]:
        """Return the positions after `start` at which a prompt is cut for a snapshot, apart from branch points."""
        for_next_turn, for_repeat = self.prefixes.prompt_ends(sequence.request)
        candidates = [for_repeat, for_next_turn]  # in pages, from the end backwards
        distance = self.spacing.first_distance
        while distance < for_next_turn:
            candidates.append(for_next_turn - distance)
            distance *= _DISTANCE_GROWTH
        positions = []
        previous = start // self.block_size
        for num_pages in reversed(candidates):
            if num_pages - previous >= self.spacing.min_saved:
                positions.append(num_pages * self.block_size)
                previous = num_pages
        return positions

    def _drop_earlier_answer_snapshot(self, sequence: TokenSequence) -> None:
        """Free the snapshot of a page ago if it lies within the answer, so that a long answer keeps only one."""
        position = sequence.num_computed - self.block_size
        if position <= len(sequence.request.prompt):
            return
        slot = self.pool.find(self._key_at(sequence, position))
        if slot is not None and not self.prefixes.is_branch_point(sequence, position // self.block_size - 1):
            self.pool.evict(slot)
