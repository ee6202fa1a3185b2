"""The padded tables with which WKV-7 and the token shift run in CUDA graphs."""

import numpy as np
import pytest
import torch

from tests.support.rule import each_device
from tests.support.rwkv import wkv_inputs
from twinpass import ops
from twinpass.ops.wkv7 import batch as state_batch
from twinpass.ops.wkv7 import sizes, wkv7_packed


@pytest.mark.parametrize(("tokens", "heads"), [(16, 1), (1025, 12), (8192, 12), (8192, 64)])
def test_shapes_depend_on_the_tokens_alone_and_fit_their_room(tokens, heads):
    rng = np.random.default_rng(0)
    shapes = set()
    for sequences in (1, 2, 3, 5, 7, 8) * 5:
        counts = np.diff([0, *sorted(rng.choice(np.arange(1, tokens), sequences - 1, replace=False)), tokens])
        tables = state_batch.plan_whole_padded(counts.tolist(), heads, itemsize=2, max_sequences=8)
        shapes.add(tuple(table.shape for table in tables.values()))
        assert sum(table.size for table in tables.values()) <= state_batch.plan_size(tokens, 8)
    assert len(shapes) == 1


@each_device
@pytest.mark.parametrize("backend", ["triton", "exact"])
def test_padding_changes_no_bit(device, backend, monkeypatch):
    dtype, heads, dim = (torch.bfloat16, 2, 64) if device == "cuda" else (torch.float32, 1, 16)
    piece_length = sizes.block_length(dtype.itemsize)
    monkeypatch.setattr(sizes, "piece_length", lambda *_: piece_length)
    monkeypatch.setattr(sizes, "SPLIT_ABOVE", 1)
    counts = [3, piece_length + 2]
    inputs = [tensor.requires_grad_() for tensor in wkv_inputs(sum(counts), heads, dim, device=device, dtype=dtype)]
    tables = state_batch.plan_whole_padded(counts, heads, dtype.itemsize, max_sequences=3)
    tables = {name: torch.from_numpy(table).int().to(device) for name, table in tables.items()}
    padded = ops.StateBatch.from_padded([sum(counts)], heads, tables)  # as in a graph, the host has other counts
    results = []
    for batch in (padded, ops.StateBatch.whole(counts, heads, dtype.itemsize, inputs[0].device)):
        y, _ = wkv7_packed(inputs, None, batch, backend)
        results.append([y, *torch.autograd.grad(y, inputs, inputs[0])])
    assert all(map(torch.equal, *results))
