"""Dividing the keys that a step reads into loads, each of which fits one buffer of the ring."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ops.attention.batch import AttentionShape, Window, WindowBatch
from ...ops.runtime.packing import Ints, upload


class Run(NamedTuple):
    """Neighbouring pages, which travel in one copy."""

    host: slice
    buffer: slice


class Patch(NamedTuple):
    """Rows of the step whose new keys and values belong in a load, and their places in its buffer."""

    rows: Tensor
    pages: Tensor
    offsets: Tensor


@dataclass(frozen=True, eq=False)
class Load:
    batch: WindowBatch  # its pages are the buffer's
    fetch: list[Run]
    patch: Patch | None
    store: list[Run]


def plan(
    geometry: AttentionShape, windows: Iterable[Window], room: int, written: Ints, device: torch.device
) -> list[Load]:
    """The windows name host pages, and `written` has the host slot of each row whose keys are not there yet.

    Every load that holds such a slot gets it from the device, so no fetch has to wait for this step's own results.
    """
    pages, offsets = np.divmod(written, geometry.block_size)
    loads = []
    for pieces in _divide(windows, room, geometry.block_size):
        needed = np.unique(np.concatenate([piece.pages for piece in pieces]))
        local = [piece._replace(pages=needed.searchsorted(piece.pages)) for piece in pieces]
        rows = np.flatnonzero(np.isin(pages, needed))
        places = needed.searchsorted(pages[rows])
        patch = Patch(*(upload(own, device) for own in (rows, places, offsets[rows]))) if len(rows) else None
        old = np.setdiff1d(np.arange(len(needed)), places[offsets[rows] == 0])
        batch = WindowBatch.plan(geometry, local, device)
        loads.append(Load(batch, _runs(needed, old), patch, _runs(needed, np.unique(places))))
    return loads


def _divide(windows: Iterable[Window], room: int, block_size: int) -> Iterator[list[Window]]:
    pieces: list[Window] = []
    left = room
    for row, count, position, keys, pages in windows:
        at = 0
        while at < len(pages):
            size, first = min(left, len(pages) - at), at * block_size
            early = max(first - position, 0)  # queries that come before these keys
            held = min(keys - first, size * block_size)
            pieces.append(Window(row + early, count - early, position + early - first, held, pages[at : at + size]))
            at, left = at + size, left - size
            if not left:
                yield pieces
                pieces, left = [], room
    if pieces:
        yield pieces


def _runs(needed: Ints, places: Ints) -> list[Run]:
    """A buffer holds the pages `needed` in their order on the host."""
    if not len(places):
        return []
    pages = needed[places]
    firsts = np.flatnonzero(np.diff(pages, prepend=-2) != 1)
    spans = zip(
        pages[firsts].tolist(), places[firsts].tolist(), np.diff(firsts, append=len(pages)).tolist(), strict=True
    )
    return [Run(slice(page, page + count), slice(place, place + count)) for page, place, count in spans]
