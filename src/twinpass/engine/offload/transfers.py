"""Dividing the keys that a step reads into transfers, each of which fills one buffer of the ring."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ops.attention.batch import AttentionShape, Window, WindowBatch
from ...ops.runtime.packing import Ints, upload


class PageRun(NamedTuple):
    """Neighbouring pages, which travel in one copy, as a slice of the host's pages and one of the buffer's."""

    host: slice
    buffer: slice


class NewTokens(NamedTuple):
    """The rows of the step whose new keys and values belong in a buffer, and their places there."""

    rows: Tensor
    pages: Tensor
    offsets: Tensor


@dataclass(frozen=True, eq=False)
class Transfer:
    """One bufferful: pages are fetched, the step's new tokens are written in, queries attend, and pages are stored."""

    fetch: list[PageRun]
    new_tokens: NewTokens | None
    batch: WindowBatch  # its pages are the buffer's
    store: list[PageRun]


def plan_transfers(
    shape: AttentionShape, windows: Iterable[Window], buffer_pages: int, slot_mapping: Ints, device: torch.device
) -> list[Transfer]:
    """Plan attention over windows of host pages, through buffers of `buffer_pages` pages.

    `slot_mapping` has the place on the host of each row whose key is not there yet. Every buffer that holds such a
    place gets the key from the device, so no fetch has to wait for this step's own results.
    """
    written_pages, written_offsets = np.divmod(slot_mapping, shape.block_size)
    transfers = []
    for buffer_windows in _fill_buffers(windows, buffer_pages, shape.block_size):
        # The buffer holds these in their order on the host.
        host_pages = np.unique(np.concatenate([window.pages for window in buffer_windows]))
        renumbered = [window._replace(pages=host_pages.searchsorted(window.pages)) for window in buffer_windows]

        new_rows = np.flatnonzero(np.isin(written_pages, host_pages))
        new_pages = host_pages.searchsorted(written_pages[new_rows])
        new_offsets = written_offsets[new_rows]
        new_tokens = None
        if len(new_rows):
            new_tokens = NewTokens(upload(new_rows, device), upload(new_pages, device), upload(new_offsets, device))

        # A page that begins in this step has nothing on the host to fetch.
        old_pages = np.setdiff1d(np.arange(len(host_pages)), new_pages[new_offsets == 0])
        transfer = Transfer(
            fetch=_page_runs(host_pages, old_pages),
            new_tokens=new_tokens,
            batch=WindowBatch.plan(shape, renumbered, device),
            store=_page_runs(host_pages, np.unique(new_pages)),
        )
        transfers.append(transfer)
    return transfers


def _fill_buffers(windows: Iterable[Window], buffer_pages: int, block_size: int) -> Iterator[list[Window]]:
    """Yield the windows of each buffer in turn. A window that does not fit is continued in the next."""
    in_buffer: list[Window] = []
    free_pages = buffer_pages
    for window in windows:
        first_page = 0
        while first_page < len(window.pages):
            num_pages = min(free_pages, len(window.pages) - first_page)
            in_buffer.append(_part_of_window(window, first_page, num_pages, block_size))
            first_page += num_pages
            free_pages -= num_pages
            if not free_pages:
                yield in_buffer
                in_buffer = []
                free_pages = buffer_pages
    if in_buffer:
        yield in_buffer


def _part_of_window(window: Window, first_page: int, num_pages: int, block_size: int) -> Window:
    """Return the window on some of its pages, without the queries that come before their first key."""
    first_key = first_page * block_size
    skipped_queries = max(first_key - window.position, 0)
    return Window(
        row=window.row + skipped_queries,
        count=window.count - skipped_queries,
        position=window.position + skipped_queries - first_key,
        keys=min(window.keys - first_key, num_pages * block_size),
        pages=window.pages[first_page : first_page + num_pages],
    )


def _page_runs(host_pages: Ints, buffer_pages: Ints) -> list[PageRun]:
    """Join those of the buffer's pages that are neighbours on the host. Buffer page i is host page `host_pages[i]`."""
    if not len(buffer_pages):
        return []
    pages = host_pages[buffer_pages]
    run_starts = np.flatnonzero(np.diff(pages, prepend=-2) != 1)
    run_lengths = np.diff(run_starts, append=len(pages))
    runs = zip(pages[run_starts].tolist(), buffer_pages[run_starts].tolist(), run_lengths.tolist(), strict=True)
    return [PageRun(slice(host, host + length), slice(buffer, buffer + length)) for host, buffer, length in runs]
