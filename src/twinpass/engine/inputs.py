"""From a scheduled step to the arrays that the decoder reads."""

from typing import NamedTuple

import numpy as np

from ..ops.attention.batch import Geometry, Ints, plan, plan_size, spread, starts
from .limits import Limits
from .scheduler import Chunk
from .staging import ALIGN, Arrays


class Inputs(NamedTuple):
    counts: Ints
    lengths: Ints
    pages: Ints
    arrays: Arrays  # in a decode step, their sizes depend on the number of rows alone


def decoder_inputs(chunks: list[Chunk], padding: int, geometry: Geometry, scratch: int, offset: int) -> Inputs:
    """Each padding row is a sequence of one token in the scratch page. `offset` is where the arrays will be staged."""
    size = geometry.block_size
    tokens: list[int] = []
    owned = []
    for sample, start, count, _, source in chunks:
        tokens += sample.tokens[start : start + count] if source < 0 else (0,)
        owned.append(sample.pages[: (start + count + size - 1) // size])
    pages = np.frombuffer(b"".join([*owned, np.int32(scratch).tobytes() * padding]), np.int32)
    table = np.array([(c.start, c.size, c.source) for c in chunks] + [(0, 1, -1)] * padding)
    first, counts, sources = table.T
    lengths = first + counts
    first_pages = starts((lengths + (size - 1)) // size)
    positions = first
    if len(tokens) > len(chunks):
        owner, rank = spread(counts)
        positions, first_pages, sources = first[owner] + rank, first_pages[owner], sources[owner]
    tiles, parts, merges = plan(geometry, counts, lengths)
    arrays = {
        "tokens": np.array(tokens + [0] * padding),
        # Where in the staging buffer each row's token is: among the previous draws, or in the array above.
        "sources": np.where(sources < 0, np.arange(offset, offset + len(sources)), sources),
        "positions": positions,
        "slots": pages[first_pages + positions // size] * size + positions % size,
        "tiles": tiles,
        "parts": parts,
        "merges": merges,
    }
    return Inputs(counts, lengths, pages, arrays)


def staging_size(geometry: Geometry, limits: Limits) -> int:
    """An upper bound on a step's integers: the decoder's, the sampler's and those that pick rows of results."""
    tokens, samples = limits.step_tokens, limits.step_samples
    return 8 * tokens + samples * (limits.sample_pages + 16) + plan_size(geometry, tokens, samples) + 32 * ALIGN
