"""The inputs on which the MoBA kernels are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..runtime.backend import EXACT, wide
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import moba, paged_moba
from .batch import TABLES, ChunkBatch, Chunking, plan


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a sequence of a little over three chunks, whole and through a paged cache."""
    chunk_size = new.size(128, 4)
    heads = new.size(4, 1)
    dim = new.size(64, 16)
    tokens = 3 * chunk_size + 2
    # Multiples of 1/8 have exact mean keys and routing scores, so every dtype picks the same chunks.
    qkv = [(8 * new(1, tokens, heads, dim)).round() / 8 for _ in range(3)]
    yield Case("moba", partial(moba, chunk_size=chunk_size, past_chunks=1), qkv)
    yield Case("paged_moba", partial(_prefill_then_decode, chunk_size=chunk_size), qkv, grad=False)


def _prefill_then_decode(q: Tensor, k: Tensor, v: Tensor, chunk_size: int, backend: str) -> Tensor:
    """Prefill all but the last token of `[1, T, H, D]` into four pages of a chunk each, and then decode that token."""
    _, tokens, heads, dim = q.shape
    pages = [2, 0, 3, 1]
    cache = q.new_zeros(2, len(pages), heads, chunk_size, dim)
    means = wide(q.new_zeros(len(pages), 1, heads, dim))
    outputs = []
    for start, end in ((0, tokens - 1), (tokens - 1, tokens)):
        new_q, new_k, new_v = (tensor[0, start:end] for tensor in (q, k, v))
        batch = ChunkBatch.build(
            new_q, cache, counts=[end - start], lengths=[end], pages=[pages], chunk_size=chunk_size, past_chunks=1
        )
        outputs.append(paged_moba(new_q, new_k, new_v, cache, means, batch, backend=backend))
    return torch.cat(outputs)


def launch_at_real_shapes() -> None:
    """Launch a training step and an engine's step on a long sequence."""
    _launch(tokens=65536)


def launch_at_other_lengths() -> None:
    """Launch both steps with another token count."""
    _launch(tokens=3001)


def _launch(tokens: int) -> None:
    """Launch the forward and backward passes, and then a paged step with one decoding and one prefilled sequence."""
    heads = 16
    dim = 64
    chunking = Chunking(size=512, past=3, page=64)
    qkv = [meta_tensor(1, tokens, heads, dim).requires_grad_() for _ in range(3)]
    moba(*qkv, chunk_size=chunking.size, past_chunks=chunking.past, backend="triton").sum().backward()

    q, k, v = (meta_tensor(tokens, heads, dim) for _ in range(3))
    counts = np.array([1, tokens - 1])
    lengths = counts + 3000
    planned = zip(TABLES, plan(chunking, counts, lengths, heads, q.itemsize), strict=True)
    tables = {name: meta_tensor(*table.shape, dtype=torch.int32) for name, table in planned}
    batch = ChunkBatch(chunking, counts, lengths, pages=meta_tensor(5000, dtype=torch.int32), **tables, exact=False)
    cache_pages = 9000
    cache = meta_tensor(2, cache_pages, heads, chunking.page, dim)
    means = meta_tensor(cache_pages, chunking.means_per_page, heads, dim, dtype=torch.float32)
    paged_moba(q, k, v, cache, means, batch, backend="triton")
    paged_moba(q, k, v, cache, means, replace(batch, exact=True), backend=EXACT)
