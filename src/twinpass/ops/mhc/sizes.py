"""Launch sizes of the mHC kernels, from `python -m benchmarks sweep mhc` on an H100.

There is one rule for each kernel. n is the number of streams, and `width` is that of one stream. `native` says that
both operands of a product have one 16-bit dtype, and go to the tensor cores as they are.
"""

from typing import NamedTuple

from ..runtime.backend import next_pow2

FEW_TOKENS = 512  # up to this many, the projection is split more finely, to give the whole GPU work
FEW_STREAMS = 4  # up to this many, all `n * (n + 2)` columns of phi fit one tile of 32


class MHCTile(NamedTuple):
    """The tokens and columns that a program takes at a time, and how it is launched."""

    tokens: int
    columns: int  # 0 for a kernel that does not tile the columns by this rule
    warps: int
    stages: int = 1
    splits: int = 1  # in a projection, the most programs that divide a token's columns between them (split-K)
    programs: int = 1  # in a kernel that loops over the tokens, the size of grid to aim for


def project(few_tokens: bool, native: bool) -> MHCTile:
    """Return the tile of the projection `x @ phi`. Its columns are those of the flattened streams."""
    if few_tokens:
        return MHCTile(tokens=16, columns=128, warps=4, stages=3, splits=32)
    if native:
        return MHCTile(tokens=128, columns=128, warps=8, stages=3, splits=2)
    return MHCTile(tokens=64, columns=32, warps=4, stages=3, splits=8)


def post_project(few_tokens: bool, native: bool) -> MHCTile:
    """Return the tile of the projection that first writes the new streams. A program takes its columns of each."""
    if few_tokens:
        return MHCTile(tokens=16, columns=64, warps=4, splits=32)
    return MHCTile(tokens=16, columns=64, warps=4, stages=3 if native else 1, splits=8)


def pre(n: int, width: int) -> MHCTile:
    """Return the tile in which the streams are summed into the sublayer's input."""
    return _elementwise_tile(width, elements=2048 if n <= FEW_STREAMS else 1024)


def post(n: int, width: int) -> MHCTile:
    """Return the tile in which the new streams are written."""
    return _elementwise_tile(width, elements=1024 if n <= 8 else 512)


def inner_products(rows: int, width: int) -> MHCTile:
    """Return the warps that take a token's inner products. Each thread reads 16 bytes of a row at a time."""
    return MHCTile(tokens=1, columns=0, warps=2 if width >= 1024 else 1)


def coefficients_backward(n: int) -> MHCTile:
    """Return the tile of the coefficients' backward pass, which holds 512 cells of padded `h_res` matrices."""
    cells_per_token = max(next_pow2(n), 2) ** 2
    return MHCTile(tokens=max(512 // cells_per_token, 1), columns=0, warps=8)


def streams_backward(n: int, native: bool) -> MHCTile:
    """Return the tile in which the gradient of the streams is formed."""
    if n > FEW_STREAMS or not native:
        return MHCTile(tokens=16, columns=64 if n <= 8 else 32, warps=4, programs=2112)
    return MHCTile(tokens=16, columns=128, warps=8, stages=3, programs=264)


def fuses_phi_backward(n: int, native: bool) -> bool:
    """Return whether the kernel for the gradient of the streams also sums that of phi."""
    return native and n <= FEW_STREAMS


def phi_backward(native: bool) -> MHCTile:
    """Return the tile of the kernel that sums phi's gradient alone. Its columns are those of the flattened streams."""
    if native:
        return MHCTile(tokens=64, columns=128, warps=4, stages=4, programs=528)
    return MHCTile(tokens=32, columns=64, warps=4, stages=3, programs=1056)


def _elementwise_tile(width: int, elements: int) -> MHCTile:
    """Return a tile of this many elements, which spans several tokens only if the streams are narrower than that."""
    columns = min(next_pow2(width), elements)
    return MHCTile(tokens=elements // columns, columns=columns, warps=4)
