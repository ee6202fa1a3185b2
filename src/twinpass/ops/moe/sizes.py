"""Launch sizes of the MoE kernels, from `python -m benchmarks sweep moe` on an H100."""

from typing import NamedTuple

from ..runtime.backend import next_pow2


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1
    registers: int | None = None  # a cap, with which a second program fits the processor


PIECE = 32  # columns that the backward pass of SwiGLU takes at a time
_FP32 = Tile(32, 64, 32, 4, 2)  # on the CUDA cores


def crowd(tokens: int, k: int, experts: int) -> int:
    """0, 1 or 2 as an expert gets at most 8 rows on average, at most 64, or more. It changes at powers of two."""
    return 0 if _at_most(tokens, 8 * experts // k) else 1 if _at_most(tokens, 64 * experts // k) else 2


def by_pairs(tokens: int, k: int, experts: int) -> bool:
    """Whether so few pairs share an expert that each may read its own weights."""
    return _at_most(tokens, experts // (4 * k))


def _at_most(tokens: int, limit: int) -> bool:
    return bool(tokens <= next_pow2(max(limit, 1) + 1) // 2)


def fit(tile: Tile, columns: int, depth: int, itemsize: int) -> Tile:
    """The tile for a product of these sizes."""
    tile = _FP32 if itemsize == 4 else tile
    columns, depth = min(tile.columns, max(next_pow2(columns), 16)), min(tile.depth, max(next_pow2(depth), 16))
    return Tile(tile.rows, columns, depth, *tile[3:])


def product(crowd: int) -> Tile:
    """Of the four products with the base weights. In the first, the columns hold both gate and up."""
    return (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4))[crowd]


def shrink(crowd: int) -> Tile:
    return (Tile(16, 32, 128, 2, 4), Tile(32, 32, 128, 2, 3), Tile(64, 32, 128, 4, 3))[crowd]


def weight_backward(crowd: int) -> Tile:
    """The depth runs over an expert's rows."""
    return Tile(128, 256, 64, 8, 4) if crowd == 2 else Tile(128, 128, 32, 8, 3)


def factor_backward(crowd: int) -> Tile:
    return Tile(128, 64, 32 if crowd else 16, 4, 3 if crowd == 2 else 2)


def pair_gate_up() -> Tile:
    return Tile(1, 1, 2048, 8)


def pair_down() -> Tile:
    return Tile(1, 1, 256, 8)
