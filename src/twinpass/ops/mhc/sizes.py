"""Launch sizes of the mHC kernels, from `python -m benchmarks.sweep` on an H100."""

from typing import NamedTuple

from ..runtime.backend import next_pow2

FEW_TOKENS = 512
NARROW = 4  # streams, up to which all columns of phi fit one tile of 32


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int = 1
    groups: int = 1  # programs that divide a sum between them


def project(few: bool, native: bool) -> Tile:
    """Columns are those of the flattened streams. `native` operands go to the tensor cores as they are."""
    if few:
        return Tile(16, 128, 4, 3, 32)
    return Tile(128, 128, 8, 3, 2) if native else Tile(64, 32, 4, 3, 8)


def post_project(few: bool, native: bool) -> Tile:
    return Tile(16, 64, 4, 1, 32) if few else Tile(16, 64, 4, 3 if native else 1, 8)


def _rows(width: int, elements: int, warps: int) -> Tile:
    columns = min(next_pow2(width), elements)
    return Tile(elements // columns, columns, warps)


def pre(n: int, width: int) -> Tile:
    return _rows(width, 2048 if n <= NARROW else 1024, 4)


def post(n: int, width: int) -> Tile:
    return _rows(width, 1024 if n <= 8 else 512, 4)


def products(rows: int, width: int) -> Tile:
    """Only the warps count: each thread takes 16 bytes of a row at a time."""
    return Tile(1, 0, 2 if width >= 1024 else 1)


def sinkhorn_backward(n: int) -> Tile:
    return Tile(max(512 // max(next_pow2(n), 2) ** 2, 1), 0, 8)


def streams_backward(n: int, native: bool) -> Tile:
    """`groups` is the number of programs to aim for."""
    if n > NARROW or not native:
        return Tile(16, 64 if n <= 8 else 32, 4, 1, 2112)
    return Tile(16, 128, 8, 3, 264)


def fuses_phi_backward(n: int, native: bool) -> bool:
    return native and n <= NARROW


def phi_backward(native: bool) -> Tile:
    return Tile(64, 128, 4, 4, 528) if native else Tile(32, 64, 4, 3, 1056)
