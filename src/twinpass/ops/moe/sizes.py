"""Launch sizes of the MoE kernels, from `python -m benchmarks sweep moe` on an H100.

Most rules choose a tile by the `load` that `expert_load` gives, and `fit` then cuts that tile down to the product.
"""

import math
from typing import NamedTuple

from ..quantized.formats import CHUNK_COLUMNS, FORMATS
from ..runtime.backend import next_pow2


class MoETile(NamedTuple):
    """A program's tile `[rows, columns]` of a product, the step of its loop over the depth, and how it is launched."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1
    registers: int | None = None  # a cap for each thread, with which another program fits the multiprocessor
    tail_rows: int = 0  # the rows of a smaller tile, which takes an expert's last rows if they fit it


# The loads, by the rows that an expert gets on average.
FEW_ROWS = 0  # at most 8
SOME_ROWS = 1  # at most 64
MANY_ROWS = 2

MAX_FUSED_RANK = 32  # up to this rank, SwiGLU's backward pass has the registers for the factors' gradients
MAX_DECODE_LOGITS_TOKENS = 8  # up to here, each of a router's fp32 logits has a program of its own
MAX_ONE_ROW_BITS = 1 << 17  # the longest quantised row, or rows of k experts, that a program for one token takes
_FP32_TILE = MoETile(rows=32, columns=64, depth=32, warps=4, stages=2)  # fp32 products run on the CUDA cores
_ODD_GROUPS_TILE = MoETile(rows=32, columns=64, depth=32, warps=4, stages=2)


def expert_load(tokens: int, k: int, experts: int) -> int:
    """Return FEW_ROWS, SOME_ROWS or MANY_ROWS. The answer changes only where the tokens pass a power of two."""
    if _is_within_power_of_two(tokens, limit=8 * experts // k):
        return FEW_ROWS
    if _is_within_power_of_two(tokens, limit=64 * experts // k):
        return SOME_ROWS
    return MANY_ROWS


def uses_decode_kernels(tokens: int, k: int, experts: int, has_4_bits: bool = False) -> bool:
    """Return whether so few tokens share an expert that each may read its experts' weights for itself."""
    return _is_within_power_of_two(tokens, limit=experts // ((2 if has_4_bits else 4) * k))


def rows_per_expert(tokens: int, k: int, experts: int) -> int:
    """Return a bound on the rows that an expert gets on average: a power of two, of at least 8.

    The answer changes only where the tokens pass a power of two.
    """
    rows = 8
    while not _is_within_power_of_two(tokens, limit=rows * experts // k):
        rows *= 2
    return rows


def _is_within_power_of_two(tokens: int, limit: int) -> bool:
    """Return whether the tokens are at most `limit` rounded down to a power of two. One token always is."""
    rounded_limit = next_pow2(max(limit, 1) + 1) // 2
    return bool(tokens <= rounded_limit)


def fit(tile: MoETile, columns: int, depth: int, itemsize: int) -> MoETile:
    """Return the tile cut down to a product with these columns and this depth, but not below `tl.dot`'s least, 16."""
    if itemsize == 4:
        tile = _FP32_TILE
    return MoETile(
        rows=tile.rows,
        columns=min(tile.columns, max(next_pow2(columns), 16)),
        depth=min(tile.depth, max(next_pow2(depth), 16)),
        warps=tile.warps,
        stages=tile.stages,
        registers=tile.registers,
        tail_rows=tile.tail_rows,
    )


def fit_groups(tile: MoETile, columns: int, group_size: int) -> MoETile:
    """Return a tile that suits the groups of a quantised weight with this many columns.

    A step that overhangs the last group must mask the decoded weights, which is slow, so steps divide the columns if
    they can. Groups that are no whole chunks load a word and a scale for each weight, which fills shared memory.
    """
    if has_odd_groups(columns, group_size):
        return _ODD_GROUPS_TILE
    if columns % tile.depth == 0 or columns % 64 or (columns % group_size == 0 and group_size < columns):
        return tile
    return tile._replace(depth=math.gcd(tile.depth, columns))


def has_odd_groups(columns: int, group_size: int) -> bool:
    """Return whether a chunk of a quantised weight's columns can lie in several groups."""
    return group_size % CHUNK_COLUMNS != 0 and group_size < columns


def topk(padded_experts: int) -> tuple[int, int]:
    """Return the tokens and the warps of a program that chooses experts. It holds at least 128 logits."""
    return max(128 // padded_experts, 1), min(max(padded_experts // 512, 1), 8)


def logits(tokens: int) -> MoETile:
    """Return the tile of a router's product in fp32."""
    if tokens <= 512:
        return MoETile(rows=16, columns=16, depth=256, warps=2, stages=5)
    return MoETile(rows=64, columns=64, depth=128, warps=4, stages=4)


def product(load: int) -> MoETile:
    """Return the tile of the four products of rows with base weights. For `gate_up`, its columns hold both halves."""
    if load == FEW_ROWS:
        return MoETile(rows=16, columns=64, depth=128, warps=4, stages=4)
    if load == SOME_ROWS:
        return MoETile(rows=64, columns=128, depth=64, warps=4, stages=4, tail_rows=16)
    return MoETile(rows=128, columns=256, depth=64, warps=8, stages=4, tail_rows=32)


def dequantizes_first(rows_per_expert: int, decodes_in_pairs: bool) -> bool:
    """Return whether a product is faster with a dequantised weight than with one that it decodes.

    Decoding is cheapest if it takes two weights an instruction, straight into a tensor core's operand.
    """
    return rows_per_expert > (512 if decodes_in_pairs else 128)


def quantized_forward(rows_per_expert: int, format: str, depth: int) -> MoETile:
    """Return the tile of a projection that decodes its weight."""
    if rows_per_expert <= 8 and depth > 1024 and format != "nf4":
        return MoETile(rows=16, columns=64, depth=128, warps=4, stages=4)
    if rows_per_expert <= 8:
        return MoETile(rows=16, columns=128, depth=128, warps=4, stages=3)
    if rows_per_expert <= 64:
        return MoETile(rows=min(2 * rows_per_expert, 64), columns=128, depth=128, warps=4, stages=3, tail_rows=16)
    return MoETile(rows=128, columns=128, depth=64, warps=4, stages=4, tail_rows=32)


def fp8_forward(rows_per_expert: int) -> MoETile:
    """Return the tile of a projection on the FP8 tensor cores, which need 64 columns for 4 warps."""
    if rows_per_expert <= 64:
        return MoETile(rows=min(2 * rows_per_expert, 64), columns=64, depth=128, warps=4, stages=4)
    return MoETile(rows=128, columns=64, depth=128, warps=4, stages=4, tail_rows=32)


def quantized_backward(rows_per_expert: int, columns: int, group_size: int) -> MoETile:
    """Return the tile of an input's gradient that decodes a weight with these columns and groups."""
    if has_odd_groups(columns, group_size):
        return _ODD_GROUPS_TILE
    return MoETile(rows=64 if rows_per_expert <= 32 else 128, columns=128, depth=64, warps=4, stages=3)


def reorder() -> MoETile:
    """Return the tile of the copy that puts rows into their experts' input order."""
    return MoETile(rows=16, columns=256, depth=1, warps=4)


def lora_shrink(load: int) -> MoETile:
    """Return the tile of a product of rows with an adapter's factor, down to its rank."""
    if load == FEW_ROWS:
        return MoETile(rows=16, columns=32, depth=128, warps=2, stages=4)
    if load == SOME_ROWS:
        return MoETile(rows=32, columns=32, depth=128, warps=2, stages=3)
    return MoETile(rows=64, columns=32, depth=128, warps=4, stages=3)


def swiglu_backward(rank: int, itemsize: int, is_clamped: bool) -> MoETile:
    """Return the tile of SwiGLU's backward pass, given the higher of its adapters' ranks.

    Its rows are a segment of an expert's rows, and its depth is how many of them the loop takes at a time.
    """
    if itemsize == 4:
        return MoETile(rows=640, columns=32, depth=16, warps=4, stages=1)
    # Three programs fit under this cap. Other ranks, and the clamped activation, would spill too much.
    registers = 168 if rank == 16 and not is_clamped else None
    return MoETile(rows=640, columns=128, depth=16, warps=4, stages=5, registers=registers)


def weight_backward(load: int) -> MoETile:
    """Return the tile of a base weight's gradient, whose depth runs over an expert's rows."""
    if load == MANY_ROWS:
        return MoETile(rows=128, columns=256, depth=64, warps=8, stages=4)
    return MoETile(rows=128, columns=128, depth=32, warps=8, stages=3)


def factor_backward(load: int) -> MoETile:
    """Return the tile of the gradient of an adapter's factor, whose depth runs over an expert's rows."""
    if load == FEW_ROWS:
        return MoETile(rows=128, columns=64, depth=16, warps=4, stages=2)
    if load == SOME_ROWS:
        return MoETile(rows=128, columns=64, depth=32, warps=4, stages=2)
    return MoETile(rows=128, columns=64, depth=32, warps=4, stages=3)


def bias_backward() -> MoETile:
    """Return the tile of a bias's gradient, whose depth runs over an expert's rows."""
    return MoETile(rows=1, columns=64, depth=128, warps=4, stages=3)


def decode_gate_up() -> MoETile:
    """Return the tile of the decoding kernel for gate and up."""
    return MoETile(rows=1, columns=1, depth=2048, warps=8)


def decode_down() -> MoETile:
    """Return the tile of the decoding kernel for the down projection."""
    return MoETile(rows=1, columns=1, depth=256, warps=8)


def one_row(padded_columns: int, format: str) -> MoETile:
    """Return the tile of a decoding kernel for quantised rows of this length. For down, a row spans all k experts.

    Its depth is a piece of the rows, with a run of 128 bits for each thread. Shorter rows must be padded to that. If
    threads shared a run, they would not be neighbours, and Triton 3.6 would sum over the wrong ones.
    """
    warp_columns = 32 * 128 // FORMATS[format].bits
    warp_pieces = max(padded_columns // warp_columns, 1)
    warps = 8 if warp_pieces > 16 else min(warp_pieces, 4)
    runs_in_thread = 16 if format == "nf4" else 32  # NF4 needs more registers for the input
    columns = min(runs_in_thread * warps // warp_pieces, 16)
    return MoETile(rows=1, columns=columns, depth=warps * warp_columns, warps=warps)


def decode_transposed_gate_up() -> MoETile:
    """Return the tile of the decoding kernel for a transposed gate and up."""
    return MoETile(rows=1, columns=64, depth=128, warps=8, stages=4)


def decode_transposed_down() -> MoETile:
    """Return the tile of the decoding kernel for a transposed down projection."""
    return MoETile(rows=1, columns=64, depth=128, warps=8, stages=4)
