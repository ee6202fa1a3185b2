"""The FP8 kernel for Hopper: in a simulator on the CPU, and against the plain kernel's bits on a GPU."""

from itertools import product

import pytest
import torch

from tests.ops.matmul.test_hopper_decode import on_hopper  # noqa: F401
from tests.support import gluon_simulator
from tests.support.fp8 import fp8_weight, varied_input
from tests.support.rule import check_op
from twinpass import ops
from twinpass.ops.fp8 import kernels, kernels_hopper, kernels_hopper_prefill, kernels_rounding, reference, sizes
from twinpass.ops.fp8.sizes import HopperTiles, PlainTiles
from twinpass.ops.norm.reference import sum_parts

PLAIN_TILES = PlainTiles(block_m=64, block_n=64, warps=4, stages=3, prefetch_k=0, split_k=1)
# No size is a whole number of tiles. The fourth has fewer steps than stages.
RAGGED_CASES = [
    (
        150,
        200,
        752,
        None,
        False,
        HopperTiles(block_m=112, consumers=1, piece_rows=128, stages=2, split_k=2),
    ),
    (
        100,
        200,
        1024,
        256,
        False,
        HopperTiles(block_m=48, consumers=2, piece_rows=128, stages=3, split_k=4),
    ),
    (300, 400, 336, 128, True, HopperTiles(block_m=128, consumers=3, piece_rows=64, stages=2, split_k=1)),
    (300, 272, 144, None, True, HopperTiles(block_m=256, consumers=2, piece_rows=128, stages=4, split_k=1)),
    (150, 384, 656, 256, False, None),  # These two take the kernel for block FP8.
    (150, 768, 4352, 128, True, None),
]
ragged = pytest.mark.parametrize(("rows", "weight_rows", "in_features", "group_size", "gated", "tiles"), RAGGED_CASES)


@pytest.fixture
def two_programs(monkeypatch):
    """Make each program take several tiles."""
    for module in (kernels_hopper, kernels_hopper_prefill):
        monkeypatch.setattr(module, "multiprocessors", lambda device: 2)


def nearly_block_weight(weight_rows, in_features, group_size, device):
    """Return a weight whose blocks of 128 rows share their scales, except for one scale in the last block."""
    weight = fp8_weight(weight_rows, in_features, group_size, device)
    if group_size is None or weight_rows % 128:
        return weight
    scales = weight.scales[::128].repeat_interleave(128, 0)
    scales[-3, -1] *= 30
    return weight.replace(scales=scales)


def hopper_product(operands, tiles, gated):
    if tiles is None:
        return kernels_hopper_prefill.product(*operands, gated=gated)
    return kernels_hopper.product(*operands, tiles, gated=gated)


@ragged
def test_simulated_ragged_tiles(monkeypatch, two_programs, rows, weight_rows, in_features, group_size, gated, tiles):
    for module in (kernels_hopper, kernels_hopper_prefill):
        monkeypatch.setattr(module, "launch", gluon_simulator.launch)
        monkeypatch.setattr(module, "Tiles", gluon_simulator.Descriptor)
    weight = nearly_block_weight(weight_rows, in_features, group_size, "cpu")

    def op(x, bias, backend):
        if backend == "torch":
            return ops.linear(x, weight, bias, gated=gated, backend=backend)
        rounded = kernels_rounding.new_rounded_input(x, weight.group_size, by_group=True)
        for target, values in zip(rounded, reference.round_rows(x, weight.group_size), strict=True):
            target.copy_(values)
        return sum_parts(hopper_product((rounded, weight, bias, x.dtype), tiles, gated), x)

    check_op(op, [varied_input(rows, in_features, "cpu", torch.half), torch.randn(weight_rows).half()], grad=False)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper", "two_programs")
@ragged
def test_ragged_tiles_have_the_plain_kernels_bits(rows, weight_rows, in_features, group_size, gated, tiles):
    for _ in range(2):  # The second launch is direct, on other tensors.
        weight = nearly_block_weight(weight_rows, in_features, group_size, "cuda")
        x = varied_input(rows, in_features, "cuda", torch.half)
        rounded = kernels_rounding.round_rows(x, weight.group_size, by_group=True)
        operands = (rounded, weight, torch.randn(weight_rows).to(x), x.dtype)
        expected = kernels.product(*operands, PLAIN_TILES._replace(split_k=tiles.split_k if tiles else 1), gated=gated)
        assert torch.equal(hopper_product(operands, tiles, gated), expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize(("weight_rows", "in_features", "gated"), [(24576, 4096, True), (4096, 12288, False)])
def test_every_batch_has_the_plain_kernels_bits(weight_rows, in_features, gated, group_size):
    weight = nearly_block_weight(weight_rows, in_features, group_size, "cuda")
    x = varied_input(2500, in_features, "cuda", torch.bfloat16)
    rounded = kernels_rounding.round_rows(x, weight.group_size, by_group=True)
    expected = kernels.product(rounded, weight, None, x.dtype, PLAIN_TILES, gated=gated)
    for rows in (2500, 193, 65, 1):
        assert torch.equal(ops.linear(x[-rows:], weight, gated=gated, backend="exact"), expected[-rows:]), rows


@pytest.mark.parametrize("multiprocessors", [114, 132])
@pytest.mark.parametrize(("weight_rows", "in_features"), [(64, 144), (1024, 3072), (2560, 9728), (28672, 4096)])
def test_the_launch_sizes_are_ones_that_the_kernel_takes(weight_rows, in_features, multiprocessors):
    warmed_up = [1 << power for power in range(11)] + list(sizes.ROW_COUNTS_TO_COMPILE)
    for is_grouped, allow_split_k in product((False, True), repeat=2):
        arguments = (weight_rows, in_features, is_grouped, False, allow_split_k, multiprocessors)
        compiled = {sizes.hopper(rows, *arguments) for rows in warmed_up}
        assert {sizes.hopper(rows, *arguments) for rows in (*range(1, 600, 7), 1500, 5000, 32768)} <= compiled
        for tiles in compiled - {None}:
            pieces = sizes.pieces(tiles.block_m, tiles.piece_rows)
            assert sum(pieces) == tiles.block_m
            assert len(pieces) <= kernels_hopper.MAX_PIECES
            assert tiles.stages >= 2
            assert tiles.split_k == 1 or allow_split_k
            assert -(-in_features // sizes.STEP_FEATURES) % tiles.split_k == 0
