"""The 4-bit kernel for Hopper: in a simulator on the CPU, and against the plain kernel's bits on a GPU."""

from itertools import product

import pytest
import torch

from tests.support import gluon_simulator
from tests.support.random_codes import Kind, random_weight
from tests.support.rule import check_op, error
from twinpass import ops
from twinpass.ops.matmul.sizes import FewRowsTiles
from twinpass.ops.quantized import QuantizedWeight, kernels_few_rows, kernels_hopper, sizes
from twinpass.ops.runtime import launch

PLAIN_TILES = FewRowsTiles(block_m=64, block_n=64, block_k=128, warps=4, stages=3, prefetch_k=0, split_k=1)


def short_id(value):
    return str(value) if isinstance(value, Kind | int) else ""


# No size is a whole number of tiles. The last has fewer steps than stages.
RAGGED_CASES = [
    (Kind("int4"), 648, 128, False, sizes.hopper_tiles(80, 1, 128, split_k=1)._replace(stages=2)),
    (Kind("int4", has_zeros=True), 936, 96, True, sizes.hopper_tiles(112, 2, 128, split_k=1)._replace(stages=3)),
    (Kind("fp4", torch.uint8), 1056, 32, False, sizes.hopper_tiles(16, 2, 128, split_k=2)._replace(stages=2)),
    (Kind("nf4", torch.float32), 328, 328, True, sizes.hopper_tiles(32, 3, 256, split_k=1)),
]
ragged = pytest.mark.parametrize(("kind", "columns", "group_size", "gated", "tiles"), RAGGED_CASES, ids=short_id)


@pytest.fixture
def on_hopper():
    if not launch.can_launch_gluon(torch.empty(1, device="cuda")):
        pytest.skip("the kernel needs Hopper")


def operands(kind, columns, group_size, tiles, device):
    x = torch.randn(tiles.block_m + 3, columns, device=device, dtype=torch.half)
    weight = random_weight(kind, (tiles.consumers * 64 + 24, columns), group_size, device, torch.half)
    return x, weight, torch.randn(len(weight), device=device, dtype=torch.half)


def decode_words(words, scales, zeros, format, dtype, factor):
    """Stand in for the decoding of a slice, which `test_dequantize.py` covers, with the twin."""
    columns = 8 * words.shape[1]
    weight = QuantizedWeight(format, words, scales, in_features=columns, group_size=columns, dtype=dtype, zeros=zeros)
    return weight.dequantize() * factor


@ragged
def test_simulated_ragged_tiles(monkeypatch, kind, columns, group_size, gated, tiles):
    monkeypatch.setattr(kernels_hopper, "launch", gluon_simulator.launch)
    monkeypatch.setattr(kernels_hopper, "Tiles", gluon_simulator.Descriptor)
    monkeypatch.setitem(gluon_simulator.SIMULATED_NAMES, "decode_words", decode_words)
    monkeypatch.setitem(gluon_simulator.SIMULATED_NAMES, "quickest_factor", lambda *arguments: 4.0)
    x, weight, bias = operands(kind, columns, group_size, tiles, "cpu")

    def op(x, bias, backend):
        if backend != "triton":
            return ops.linear(x, weight, bias, gated=gated, backend=backend)
        y = kernels_hopper.few_rows(x, weight, bias, gated, tiles)
        return y if tiles.split_k == 1 else y.sum(0).half()

    check_op(op, [x, bias], grad=False)


@pytest.mark.gpu
@ragged
def test_ragged_tiles_have_the_plain_kernels_bits(on_hopper, kind, columns, group_size, gated, tiles):
    for _ in range(2):  # The second launch is direct, on other tensors.
        tensors = operands(kind, columns, group_size, tiles, "cuda")
        expected = kernels_few_rows.few_rows(*tensors, gated, PLAIN_TILES._replace(split_k=tiles.split_k))
        actual = kernels_hopper.few_rows(*tensors, gated, tiles)
        assert torch.equal(actual, expected), error(actual, expected)


@pytest.mark.parametrize("multiprocessors", [78, 114, 132])
def test_the_launch_sizes_are_ones_that_the_kernel_takes(multiprocessors):
    row_counts = (16, 32, 64, 128, 256, *sizes.ROW_COUNTS_TO_COMPILE)
    for rows, weight_rows, allow_split_k in product(row_counts, (512, 2560, 6144, 28672), (False, True)):
        tiles = sizes.hopper_few_rows(rows, weight_rows, 4096, allow_split_k, multiprocessors)
        assert tiles == sizes.hopper_few_rows(rows - 15, weight_rows, 4096, allow_split_k, multiprocessors)
        assert rows % tiles.block_m == tiles.block_m % 16 == 0
        assert tiles.block_m.bit_count() <= kernels_hopper.MAX_PIECES
        assert tiles.stages >= max(tiles.consumers, 2)
        assert allow_split_k or tiles.split_k == 1
