"""From a scheduled step to the arrays that the decoder reads, and from those, once uploaded, to each group's batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...layers.state import StateSpec, StepLayout, StepPlan
from ...ops.runtime.packing import Ints, spread
from ..cache.groups import Cache, StateGroup
from ..cache.last_tokens import LastTokens, layout_of_last_tokens
from ..cache.sequences import CachedSequences
from ..config import EngineConfig
from ..scheduling.scheduler import Chunk
from .input_buffer import ALIGNMENT, Arrays, InputBuffer

# These bound all the arrays of a step but the groups' own: the decoder's, the sampler's and those of the readouts.
_INTEGERS_PER_TOKEN = 8
_INTEGERS_PER_SEQUENCE = 16
_MAX_ARRAYS = 32  # also for each group
_LAST_TOKENS = "last_tokens"


class DecoderInputs(NamedTuple):
    """A step as the decoder needs it, on the host. It has no reference to a request, so it can go to other ranks."""

    arrays: Arrays  # in a step that runs as a graph, their sizes depend on its bucket alone
    page_lists: Arrays  # one for each paged group, whose size depends on the lengths of the sequences
    plans: list[StepPlan]  # one for each of the cache's groups
    last_tokens_plan: StepPlan | None = None  # of the last layer, if that is pruned


def prepare_inputs(
    chunks: Sequence[Chunk], padding: int, cache: Cache, arrays_start: int, max_sequences: int | None = None
) -> DecoderInputs:
    """Lay out the chunks and then `padding` rows, and have each group plan its work.

    `arrays_start` is where in the input buffer the first of the arrays will lie. With `max_sequences`, the plans have
    room for that many, and the padding is one sequence. Without it, each padding row is one.
    """
    padding_lengths = [padding] if padding and max_sequences is not None else [1] * padding
    token_ids: list[int] = []
    for sequence, start, size, _, pending_row in chunks:
        token_ids += sequence.token_ids[start : start + size] if pending_row < 0 else (0,)
    rows = [(chunk.start, chunk.size, chunk.pending_row) for chunk in chunks]
    rows += [(0, length, -1) for length in padding_lengths]
    first_positions, counts, pending_rows = np.array(rows).T
    sequence_ids: Ints
    if len(token_ids) + padding == len(rows):
        sequence_ids = np.arange(len(counts))
        positions = first_positions
    else:
        sequence_ids, offsets = spread(counts)
        positions = first_positions[sequence_ids] + offsets
        pending_rows = pending_rows[sequence_ids]
    layout = StepLayout(
        counts=counts,
        lengths=first_positions + counts,
        positions=positions,
        sequence_ids=sequence_ids,
        max_sequences=max_sequences,
    )

    # A row's token is in the input buffer: among those that the step before sampled, or in the array "token_ids".
    uploaded_places = np.arange(arrays_start, arrays_start + len(positions))
    inputs = DecoderInputs(arrays={}, page_lists={}, plans=[])
    inputs.arrays["token_ids"] = np.array(token_ids + [0] * padding)
    inputs.arrays["token_places"] = np.where(pending_rows < 0, uploaded_places, pending_rows)
    inputs.arrays["positions"] = positions

    for number, group in enumerate(cache.groups):
        if group.is_paged:
            pages = _list_pages(chunks, padding_lengths, cache, group)
            inputs.page_lists[_table_name(number, "pages")] = pages
            plan = group.spec.plan(layout._replace(pages=pages), group.settings)
        else:
            slots = np.array([chunk.sequence.state_slot for chunk in chunks] + [cache.num_slots] * len(padding_lengths))
            plan = group.spec.plan(layout._replace(slots=slots), group.settings)
        inputs.plans.append(plan)
        for name, table in plan.tables.items():
            inputs.arrays[_table_name(number, name)] = table
    return inputs


def prune_last_layer(inputs: DecoderInputs, state: StateSpec, cache: Cache) -> DecoderInputs:
    """Return the inputs with a plan for each sequence's last token in the layer that has `state`."""
    group = cache.group_of[state]
    layout = inputs.plans[cache.groups.index(group)].layout
    plan = state.plan(layout_of_last_tokens(layout), group.settings)
    arrays = {_table_name(_LAST_TOKENS, name): table for name, table in plan.tables.items()}
    arrays["last_rows"] = np.cumsum(layout.counts) - 1
    return inputs._replace(arrays=inputs.arrays | arrays, last_tokens_plan=plan)


def make_last_tokens(plan: StepPlan, state: StateSpec, buffer: InputBuffer, sequences: CachedSequences) -> LastTokens:
    """Return what the pruned layer gets in place of `sequences`. The plan's tables must be in the buffer."""
    group = sequences.group_of(state)
    tables = {name: buffer[_table_name(_LAST_TOKENS, name)] for name in plan.tables}
    tables["pages"] = buffer[_table_name(sequences.cache.groups.index(group), "pages")]
    return LastTokens(sequences.layer_cache(state), state.batch(plan, tables, group.settings), buffer["last_rows"])


def make_batches(inputs: DecoderInputs, buffer: InputBuffer, cache: Cache) -> dict[StateGroup, Any]:
    """Have each group make its batch from its tables, which must be in the buffer."""
    batches = {}
    for number, (group, plan) in enumerate(zip(cache.groups, inputs.plans, strict=True)):
        names = [*plan.tables, "pages"] if group.is_paged else plan.tables
        tables = {name: buffer[_table_name(number, name)] for name in names}
        batches[group] = group.spec.batch(plan, tables, group.settings)
    return batches


def reserved_page_lists(cache: Cache, config: EngineConfig) -> dict[str, int]:
    """Return the room to keep for each list of pages but the last, so that each begins at a fixed address."""
    names = [_table_name(number, "pages") for number, group in enumerate(cache.groups) if group.is_paged]
    return dict.fromkeys(names[:-1], _max_page_list(config))


def input_capacity(cache: Cache, config: EngineConfig) -> int:
    """Return an upper bound on the integers that a step uploads."""
    tokens = config.max_step_tokens
    sequences = config.max_step_sequences + 1  # the last is padding
    per_step = _INTEGERS_PER_TOKEN * tokens + _INTEGERS_PER_SEQUENCE * sequences
    plans = sum(group.spec.plan_size(tokens, sequences, group.settings) for group in cache.groups)
    last_tokens_plan = sum(group.spec.plan_size(sequences, sequences, group.settings) for group in cache.paged_groups)
    page_lists = len(cache.paged_groups) * _max_page_list(config)
    alignment_gaps = (1 + len(cache.groups)) * _MAX_ARRAYS * ALIGNMENT
    return per_step + plans + last_tokens_plan + page_lists + alignment_gaps


def _list_pages(chunks: Sequence[Chunk], padding_lengths: Sequence[int], cache: Cache, group: StateGroup) -> Ints:
    """Return the group's pages that each chunk reads or writes, in turn, and then the scratch page for the padding."""
    table_number = cache.paged_groups.index(group)
    block_size = group.settings.block_size
    tables = [
        sequence.page_tables[table_number][: (start + size + block_size - 1) // block_size]
        for sequence, start, size, _, _ in chunks
    ]
    num_padding_pages = sum((length + block_size - 1) // block_size for length in padding_lengths)
    scratch_pages = np.int32(group.num_units).tobytes() * num_padding_pages
    return np.frombuffer(b"".join([*tables, scratch_pages]), np.int32)


def _max_page_list(config: EngineConfig) -> int:
    return (config.max_step_sequences + 1) * config.max_pages_per_sequence


def _table_name(plan: int | str, name: str) -> str:
    """Return the name in the buffer of a table of the group with this number, or of the pruned last layer."""
    return f"{plan}.{name}"
