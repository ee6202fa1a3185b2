"""Launch sizes of the WKV-7 kernels, from `python -m benchmarks sweep wkv7` on an H100."""

from typing import NamedTuple

from ..runtime.backend import ceil_div

HEAD_SIZES = (16, 32, 64, 128)
CHUNK = 16  # tokens in a step of the scan. Where a key repeats, rounding errors grow with its square root.


class Launch(NamedTuple):
    warps: int
    stages: int = 1
    registers: int | None = None  # a cap, with which more programs fit the processor


def block(itemsize: int) -> int:
    """Tokens between the states that the backward pass starts from. fp32 products run on the CUDA cores."""
    return 64 if itemsize <= 2 else CHUNK


def span(tokens: int, heads: int) -> int:
    """The length of the pieces that fill the GPU. A sequence of over four of them is scanned in such pieces."""
    return max(ceil_div(tokens * heads, 264 * 64), 4) * 64


def value_rows(dim: int, itemsize: int) -> int:
    """Rows of a state that one program of the scan carries. They do not interact."""
    return min(dim, 64 if itemsize <= 2 else 2048 // dim)


def pairs(dim: int) -> Launch:
    return Launch(max(dim // 64, 1) ** 2)


def scan(dim: int) -> Launch:
    return Launch(4, 2)


def side_keys(dim: int, one_product: bool) -> int:
    """Keys of a block that one program takes. With more than one TF32 product, 64 of 128 overflow shared memory."""
    return min(dim, 64) if one_product or dim <= 64 else 32


def side(dim: int) -> Launch:
    return Launch(4, 2)


def step(dim: int) -> tuple[int, Launch]:
    """Also the rows of a state that one program updates."""
    return min(dim, 64), Launch(4 if dim > 32 else 1)
