"""Launch sizes of dense LoRA's backward kernels, and the pieces in which long rows go through an MLP."""

from typing import NamedTuple

from ..runtime.backend import ceil_div

# The kernels hold a factor's gradient in registers, and write partial sums that grow with the rank. Larger ranks go to
# cuBLAS.
MAX_KERNEL_RANK = 32
MIN_SPAN = 256  # rows; each span writes a partial sum of the factors' gradients
GATE_UP_ELEMENTS_AT_ONCE = 1 << 28
PIECE_MULTIPLE = 256  # rows; a piece is whole tiles of a matmul


class SpanTiles(NamedTuple):
    """The launch sizes of a kernel whose programs each hold `block_n` columns, and go down a span of rows."""

    block_m: int  # rows at a time
    block_n: int
    warps: int
    stages: int
    programs: int  # The grid has at most this many, if the columns allow it. An H100 has 132 SMs.

    def span(self, rows: int, column_tiles: int) -> int:
        """Return the number of rows for one program."""
        spans = max(self.programs // column_tiles, 1)
        return ceil_div(max(ceil_div(rows, spans), MIN_SPAN), self.block_m) * self.block_m


_FP32_TILES = SpanTiles(block_m=16, block_n=32, warps=4, stages=1, programs=528)


def expand_backward(itemsize: int) -> SpanTiles:
    """Return the launch sizes for the gradient of a projection's output."""
    if itemsize > 2:
        return _FP32_TILES
    return SpanTiles(block_m=64, block_n=128, warps=4, stages=4, programs=264)


def shrink_backward(summed_ranks: int, itemsize: int) -> SpanTiles:
    """Return the launch sizes for the gradient of a projection's input, given the rows of its stacked `a`."""
    if itemsize > 2:
        return _FP32_TILES
    return SpanTiles(block_m=64, block_n=128 if summed_ranks <= 16 else 64, warps=4, stages=3, programs=264)


def gated_backward(rank: int, itemsize: int) -> SpanTiles:
    """Return the launch sizes for the middle of an MLP, given the larger of its adapters' ranks."""
    if itemsize > 2:
        return _FP32_TILES
    return SpanTiles(block_m=64, block_n=64, warps=4, stages=3 if rank <= 16 else 2, programs=768)


def mlp_pieces(rows: int, gate_up_width: int) -> list[slice]:
    """Return one or more slices of about equal size, whose rows go through an MLP together."""
    count = max(ceil_div(rows * gate_up_width, GATE_UP_ELEMENTS_AT_ONCE), 1)
    piece_rows = max(ceil_div(rows, count * PIECE_MULTIPLE), 1) * PIECE_MULTIPLE
    return [slice(start, start + piece_rows) for start in range(0, max(rows, 1), piece_rows)]
