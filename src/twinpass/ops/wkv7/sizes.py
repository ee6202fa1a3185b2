"""Launch sizes of the WKV-7 kernels, from `python -m benchmarks sweep wkv7` on an H100.

`dim` is the head size, and `itemsize` the bytes in an element of the inputs.
"""

from typing import NamedTuple

from ..runtime.backend import ceil_div

HEAD_SIZES = (16, 32, 64, 128)
CHUNK = 16  # tokens in a step of the scan. Where a key repeats, rounding errors grow with its square root.
SPLIT_ABOVE = 4  # a sequence is split if it is longer than this many pieces, since splitting costs a second scan
RECURRENT_GROUP = 4  # tokens whose inputs the exact back end's kernel loads at once
HOPPER_HEAD_SIZE = 64  # the one for which Hopper has kernels of its own

_LONGEST_BLOCK = 64
_PROGRAMS_TO_FILL_GPU = 264  # two for each of an H100's multiprocessors


class Wkv7Launch(NamedTuple):
    """The options with which a kernel is compiled."""

    warps: int
    stages: int = 1
    registers: int | None = None  # a cap for each thread, with which more programs fit a multiprocessor


class HopperRecurrentLaunch(NamedTuple):
    """The sizes of a program of the exact back end's kernel for Hopper."""

    state_rows: int
    group: int  # tokens that it brings into shared memory at once. They divide a block.
    warps: int
    registers: int  # a cap for each thread, with which three programs fit a multiprocessor


def block_length(itemsize: int) -> int:
    """Return the tokens between the states that are saved for the backward pass.

    Blocks are short in fp32, whose products run on the CUDA cores.
    """
    return _LONGEST_BLOCK if itemsize <= 2 else CHUNK


def piece_length(tokens: int, heads: int) -> int:
    """Return the length of pieces, a whole number of blocks, at which a batch of `tokens` would fill the GPU."""
    blocks = ceil_div(tokens * heads, _PROGRAMS_TO_FILL_GPU * _LONGEST_BLOCK)
    return max(blocks, 4) * _LONGEST_BLOCK


def scan_rows(dim: int, itemsize: int) -> int:
    """Return how many rows of a state one program of the scan carries. Rows, one for each value, do not interact."""
    return min(dim, 64 if itemsize <= 2 else 2048 // dim)


def intra_chunk(dim: int) -> Wkv7Launch:
    """Return the options of the kernel that computes the intra-chunk matrices."""
    return Wkv7Launch(warps=max(dim // 64, 1) ** 2)


def scan(dim: int) -> Wkv7Launch:
    """Return the options of the scan, in either direction."""
    return Wkv7Launch(warps=4, stages=2)


def gradient_keys(dim: int, one_product: bool) -> int:
    """Return how many key channels of a block one program of the plain gradient kernels takes.

    `one_product` says that a matmul is a single TF32 product, as it is for bf16. Then 64 channels spill a few
    registers, but 32 are slower, and with a log_w in fp32 they make an illegal memory access under Triton 3.6.
    """
    return min(dim, 64 if one_product else 32)


def gradients(dim: int) -> Wkv7Launch:
    """Return the options of the plain gradient kernels."""
    return Wkv7Launch(warps=4)


def step(dim: int) -> tuple[int, Wkv7Launch]:
    """Return how many rows of a state one program of the decode kernel updates, and that kernel's options."""
    return min(dim, 64), Wkv7Launch(warps=4 if dim > 32 else 1)


def recurrent(dim: int) -> tuple[int, Wkv7Launch]:
    """Return the same for the exact back end's kernel."""
    return min(dim, 32), Wkv7Launch(warps=max(dim // 16, 1))


def hopper_recurrent() -> HopperRecurrentLaunch:
    """Return the sizes of the exact back end's kernel for Hopper."""
    return HopperRecurrentLaunch(state_rows=32, group=8, warps=4, registers=168)
