"""From a scheduled step to the arrays that the decoder reads, and from those, once staged, to its `Cached`."""

from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...ops.attention import batch as dense
from ...ops.moba import batch as sparse
from ...ops.runtime.packing import Ints, spread, starts, upload
from ...ops.wkv7 import batch as recurrent
from ..cache.groups import Cached, KVCache, StateSlots
from ..config import EngineConfig
from ..needs import Needs
from ..scheduling.scheduler import Chunk
from .staging import ALIGN, Arrays, Staging


class Inputs(NamedTuple):
    counts: Ints
    lengths: Ints
    pages: Ints
    arrays: Arrays  # in a decode step, their sizes depend on the number of rows alone
    split: int = 0  # as in `StateBatch`
    chunks: Ints | None = None  # MoBA's table of that name. It grows with the context, so it is not staged.


def decoder_inputs(
    chunks: list[Chunk], padding: int, needs: Needs, scratch_page: int, scratch_slot: int, offset: int
) -> Inputs:
    """Each padding row is a sequence of one token in the scratch space. `offset` is where the arrays will be staged."""
    size, itemsize = needs.geometry.block_size, needs.geometry.dtype.itemsize
    tokens: list[int] = []
    owned = []
    for sample, start, count, _, source in chunks:
        tokens += sample.tokens[start : start + count] if source < 0 else (0,)
        owned.append(sample.pages[: (start + count + size - 1) // size])
    pages = np.frombuffer(b"".join([*owned, np.int32(scratch_page).tobytes() * padding]), np.int32)
    table = np.array([(c.start, c.size, c.source) for c in chunks] + [(0, 1, -1)] * padding)
    first, counts, sources = table.T
    lengths = first + counts
    first_pages = starts((lengths + (size - 1)) // size)
    positions = first
    if len(tokens) > len(chunks):
        owner, rank = spread(counts)
        positions, first_pages, sources = first[owner] + rank, first_pages[owner], sources[owner]
    arrays = {
        "tokens": np.array(tokens + [0] * padding),
        # Where in the staging buffer each row's token is: among the previous draws, or in the array above.
        "sources": np.where(sources < 0, np.arange(offset, offset + len(sources)), sources),
        "positions": positions,
    }
    split = 0
    if needs.dense:
        arrays["slots"] = pages[first_pages + positions // size] * size + positions % size
        arrays["tiles"], arrays["parts"], arrays["merges"] = dense.plan(needs.geometry, counts, lengths, needs.exact)
    if needs.chunking is not None:
        tables = sparse.plan(needs.chunking, counts, lengths, needs.geometry.q_heads, itemsize, needs.exact)
        arrays.update(zip(sparse.TABLES, tables, strict=True))
    if needs.recurrent:
        seats = np.array([chunk.sample.seat for chunk in chunks] + [scratch_slot] * padding)
        split, tables = recurrent.plan(counts, seats, first == 0, needs.recurrent[0].heads, itemsize, True)
        arrays.update(zip(recurrent.TABLES, tables, strict=True))
    return Inputs(counts, lengths, pages, arrays, split, arrays.pop("chunks", None))


def sequences(
    inputs: Inputs, staged: Staging, needs: Needs, cache: KVCache, states: StateSlots, backend: str
) -> Cached:
    seqs, sizes = Cached(cache, states, staged["positions"], backend), (inputs.counts, inputs.lengths)
    if needs.dense:
        tables = [staged[name] for name in ("tiles", "parts", "merges", "pages")]
        seqs.slots, seqs.dense = staged["slots"], ops.PagedBatch(needs.geometry, *sizes, *tables)
    if needs.chunking is not None and inputs.chunks is not None:
        chunks = upload(inputs.chunks, staged.buffer.device)
        fields: list[Any] = [*(chunks if name == "chunks" else staged[name] for name in sparse.TABLES), needs.exact]
        seqs.sparse = ops.ChunkBatch(needs.chunking, *sizes, staged["pages"], *fields)
    if needs.recurrent:
        tables = [staged[name] for name in recurrent.TABLES]
        seqs.recurrent = ops.StateBatch(inputs.counts, states.seats + 1, inputs.split, *tables)
    return seqs


def staging_size(needs: Needs, limits: EngineConfig) -> int:
    """An upper bound on a step's integers: the decoder's, the sampler's and those that pick rows of results."""
    tokens, samples = limits.step_tokens, limits.step_samples
    size = 9 * tokens + samples * (limits.sample_pages + 16) + 48 * ALIGN
    size += dense.plan_size(needs.geometry, tokens, samples) if needs.dense else 0
    size += sparse.plan_size(needs.chunking, tokens, samples) if needs.chunking is not None else 0
    return size + (recurrent.plan_size(tokens, samples) if needs.recurrent else 0)
