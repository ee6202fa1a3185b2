"""The few-rows kernel for Hopper: in a simulator on the CPU, and against the plain kernel's bits on a GPU."""

import weakref
from itertools import product

import pytest
import torch

from tests.ops.matmul.test_matmul import operands
from tests.support import gluon_simulator
from tests.support.rule import check_op
from twinpass import ops
from twinpass.ops.activation.reference import gated_activation
from twinpass.ops.matmul import kernels, kernels_hopper_decode, sizes
from twinpass.ops.matmul.sizes import FewRowsTiles, HopperTiles
from twinpass.ops.runtime import launch

PLAIN_TILES = FewRowsTiles(block_m=64, block_n=64, block_k=64, warps=4, stages=3, prefetch_k=0, split_k=1)
# No size is a whole number of tiles. The last has fewer steps than stages.
RAGGED_CASES = [
    (150, 200, 648, False, HopperTiles(block_m=80, consumers=1, block_k=128, stages=2, prefetch_k=256)),
    (100, 272, 328, True, HopperTiles(block_m=112, consumers=2, block_k=64, stages=3, prefetch_k=1024)),
    (250, 400, 136, True, HopperTiles(block_m=256, consumers=3, block_k=64, stages=4, prefetch_k=0)),
]


@pytest.mark.parametrize(("rows", "weight_rows", "in_features", "gated", "tiles"), RAGGED_CASES)
def test_simulated_ragged_tiles(monkeypatch, rows, weight_rows, in_features, gated, tiles):
    monkeypatch.setattr(kernels_hopper_decode, "launch", gluon_simulator.launch)
    monkeypatch.setattr(kernels_hopper_decode, "Tiles", gluon_simulator.Descriptor)
    monkeypatch.setitem(gluon_simulator.SIMULATED_NAMES, "activate_and_mul", gated_activation)

    activation = "gelu_tanh" if tiles.consumers == 2 else "silu"

    def op(x, weight, bias, backend):
        if backend == "triton":
            return kernels_hopper_decode.few_rows(x, weight, bias, gated, tiles, activation)
        return ops.linear(x, weight, bias, gated=gated, activation=activation, backend=backend)

    check_op(op, operands(rows, weight_rows, in_features, has_bias=True, device="cpu", dtype=torch.half), grad=False)


def test_a_descriptor_in_a_launchs_key_stands_for_its_tile_and_frees_its_tensor():
    matrix = torch.zeros(64, 64, dtype=torch.half)
    keys = {kernels_hopper_decode.Tiles(matrix, 16, 64)}
    assert kernels_hopper_decode.Tiles(torch.zeros(8, 128, dtype=torch.half), 16, 64) in keys
    assert kernels_hopper_decode.Tiles(matrix, 32, 64) not in keys
    assert kernels_hopper_decode.Tiles(matrix.bfloat16(), 16, 64) not in keys
    reference = weakref.ref(matrix)
    del matrix
    assert reference() is None


@pytest.fixture
def on_hopper():
    if not launch.can_launch_gluon(torch.empty(1, device="cuda")):
        pytest.skip("the kernel needs Hopper")


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "weight_rows", "in_features", "gated", "tiles"), RAGGED_CASES)
def test_ragged_tiles_have_the_plain_kernels_bits(on_hopper, rows, weight_rows, in_features, gated, tiles):
    for _ in range(2):  # The second launch is direct, on other tensors.
        tensors = operands(rows, weight_rows, in_features, has_bias=True, device="cuda", dtype=torch.half)
        expected = kernels.few_rows(*tensors, gated, PLAIN_TILES)
        assert torch.equal(kernels_hopper_decode.few_rows(*tensors, gated, tiles), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weight_rows", "in_features", "gated"), [(6144, 4096, False), (24576, 4096, True), (4096, 12288, False)]
)
def test_every_batch_has_the_plain_kernels_bits(on_hopper, weight_rows, in_features, gated):
    x, weight, _ = operands(256, weight_rows, in_features, has_bias=False, device="cuda", dtype=torch.bfloat16)
    expected = kernels.few_rows(x, weight, None, gated, PLAIN_TILES)
    assert sizes.hopper_few_rows(len(x), weight_rows, in_features, gated, multiprocessors=132) is not None
    for rows in (256, 193, 160, 65):
        assert torch.equal(ops.linear(x[-rows:], weight, gated=gated, backend="exact"), expected[-rows:]), rows


@pytest.mark.parametrize("multiprocessors", [78, 114, 132])
@pytest.mark.parametrize("weight_rows", [1024, 2560, 6144, 19456, 28672, 151936])
def test_the_launch_sizes_are_ones_that_the_kernel_takes(weight_rows, multiprocessors):
    for rows, gated in product(sizes.HOPPER_ROW_COUNTS[2:], (False, True)):
        tiles = sizes.hopper_few_rows(rows, weight_rows, 16384, gated, multiprocessors)
        assert tiles == sizes.hopper_few_rows(rows - 31, weight_rows, 16384, gated, multiprocessors)
        assert rows % tiles.block_m == tiles.block_m % 16 == 0
        assert tiles.block_m.bit_count() <= kernels_hopper_decode.MAX_PIECES
        assert tiles.stages >= max(tiles.consumers, 2)
        assert tiles.block_k == 64 or not gated
