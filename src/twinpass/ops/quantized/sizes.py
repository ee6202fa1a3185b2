"""Launch sizes of the kernels that decode a weight. `matmul/sizes.py` explains the names."""

from typing import NamedTuple


class DequantizeTiles(NamedTuple):
    """The launch sizes of the kernel that dequantises a whole weight."""

    block_n: int
    block_k: int
    warps: int


def dequantize(columns: int) -> DequantizeTiles:
    """Return the launch sizes for dequantising, with tiles that divide the rows where they can."""
    block_k = next((size for size in (512, 256) if columns % size == 0), 128)
    return DequantizeTiles(block_n=8192 // block_k, block_k=block_k, warps=4)
