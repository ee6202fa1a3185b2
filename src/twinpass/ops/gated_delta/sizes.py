"""Launch sizes of the gated delta rule's kernels. `itemsize` is the bytes in an element of the inputs."""

from typing import NamedTuple

from ..runtime.backend import next_pow2

CHUNK = 32  # tokens in a step of the scan. A slot keeps the inputs of up to one chunk, so it decides a slot's size too.
MAX_HEAD_SIZE = 256


class DeltaLaunch(NamedTuple):
    """How a kernel is compiled."""

    tile: int  # the length of the tile that the function for each kernel names
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, with which more programs fit a multiprocessor


def padded(dim: int) -> int:
    """Return the length of a tile that holds a head."""
    return max(next_pow2(dim), 16)


def parts(itemsize: int) -> int:
    """Return in how many parts of the inputs' dtype a computed fp32 value is kept."""
    return 2 if itemsize <= 2 else 1


def block_length(itemsize: int) -> int:
    """Return the tokens between the states that are saved for the backward pass.

    Blocks are short in fp32, whose products run on the CUDA cores.
    """
    return 2 * CHUNK if itemsize <= 2 else CHUNK


def solve(key_dim: int, itemsize: int) -> DeltaLaunch:
    """Return the sizes of the kernel that solves each chunk's triangular system. Its tile is that chunk."""
    return DeltaLaunch(tile=CHUNK, warps=1 if itemsize <= 2 and key_dim <= 128 else 4, stages=1)


def scan(key_dim: int, value_dim: int, itemsize: int) -> DeltaLaunch:
    """Return the sizes of the scan, in either direction. A program carries a tile of value channels."""
    if itemsize > 2:
        return DeltaLaunch(tile=16, warps=4, stages=1)
    if key_dim > 128:
        return DeltaLaunch(tile=min(padded(value_dim), 32), warps=4, stages=2)
    return DeltaLaunch(tile=min(padded(value_dim), 64), warps=4, stages=3)


def decode(key_dim: int, value_dim: int, itemsize: int) -> DeltaLaunch:
    """Return the sizes of the kernel that takes sequences through one token, whose tile is the scan's."""
    registers = 128 if itemsize <= 2 and key_dim <= 128 else None
    return scan(key_dim, value_dim, itemsize)._replace(stages=1, registers=registers)


def gradients(key_dim: int, value_dim: int, itemsize: int) -> DeltaLaunch:
    """Return the sizes of the kernel that computes a block's gradients. It sums over tiles of value channels."""
    if itemsize > 2:
        return DeltaLaunch(tile=16, warps=8, stages=1)
    return DeltaLaunch(tile=min(padded(value_dim), 64), warps=4 if key_dim <= 128 else 8, stages=2)


def step(key_dim: int, value_dim: int, itemsize: int) -> DeltaLaunch:
    """Return the sizes of the kernel that does a whole decode step. It sums over tiles of key channels."""
    if itemsize > 2:
        return DeltaLaunch(tile=16, warps=8, stages=1)
    return DeltaLaunch(tile=min(padded(key_dim), 64 if value_dim <= 128 else 32), warps=4, stages=2)
