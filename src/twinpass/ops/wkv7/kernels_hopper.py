"""What the WKV-7 kernels for Hopper share. They take bf16 heads of 64, and `suits_hopper` says when they run.

They are written in Gluon, Triton's lower-level language. A program is one warpgroup, and every matrix is a **tile**
`[64, 64]`: a block's rows of a tensor, a state, or an intra-block matrix. A program has 14 tiles of shared memory, each
with several uses in turn. With no more than that, two programs share a multiprocessor, and one computes while the
other waits.

An fp32 tile is multiplied as two **parts** in bf16, a high and a low one, which keep 16 of its bits. TF32 keeps 11.
Unlike TF32, bf16 reaches the tensor cores transposed or not, and straight from an earlier product. A **factor** is a
tuple of parts, the high one first. An input in bf16 is a factor of one part.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from . import sizes
from .kernels_tiles import LOG2_E, MAX_LOG_DECAY

Buffer: TypeAlias = gl.shared_memory_descriptor
_barrier = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # Triton 3.7 renamed it

N = gl.constexpr(sizes.HOPPER_HEAD_SIZE)  # It is also the length of a block.
TILES = gl.constexpr(14)
LOG_W_INDEX, V_INDEX = gl.constexpr(1), gl.constexpr(3)  # among the inputs r, log_w, k, v, a and b
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, N.value, 16]))
LEFT_FACTOR = gl.constexpr(gl.DotOperandLayout(operand_index=0, parent=PRODUCT.value, k_width=2))
BF16_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes for each thread, as is the next
FP32_ROWS = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@gluon.jit
def new_zero() -> gl.tensor:
    """Return a zero that the compiler takes for a new number.

    Otherwise it would keep every address and mask that is used twice in registers, which have no room for them.
    The zero is the program's place on a third axis, which the grid does not have, times a number unique to the call.
    """
    asm: gl.constexpr = "{ .reg .u32 z; mov.u32 z, %ctaid.z; mul.lo.u32 $0, z, ${:uid} + 1; }"
    return gl.inline_asm_elementwise(asm, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def tile_indices(LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return a tile's row numbers `[N, 1]` and column numbers `[1, N]`."""
    return gl.arange(0, N, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, N, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _rows(Start: gl.tensor, rows: gl.tensor, STRIDE: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return the pointers of a tile in memory, and the mask of its first `rows` rows."""
    row, column = tile_indices(LAYOUT)
    # The part of a row's number that is the same in every thread is added last, and so takes no registers.
    rows_at_once: gl.constexpr = 4 * LAYOUT.threads_per_warp[0]
    thread_row = (row & (rows_at_once - 1)) + new_zero()
    fixed_row = row & -rows_at_once
    return Start + (thread_row * STRIDE + column) + fixed_row * STRIDE, fixed_row < rows - thread_row


@gluon.jit
def new_tiles() -> tuple:
    """Allocate the program's tiles of shared memory. Each is `[1, N, N]`, so that `views` can index it anew."""
    tiles = ()  # type: tuple
    for _ in gl.static_range(TILES):
        tiles += (gl.allocate_shared_memory(gl.bfloat16, [1, N, N], SHARED),)
    return tiles


@gluon.jit
def start_copy(tile: Buffer, Start: gl.tensor, rows: gl.tensor, STRIDE: gl.constexpr) -> None:
    """Start copying bf16 rows from memory to a tile, which gets zeros after them."""
    pointers, mask = _rows(Start, rows, STRIDE, BF16_ROWS)
    async_copy.async_copy_global_to_shared(tile.index(0), pointers, mask, cache_modifier=".cg")


@gluon.jit
def load_fp32(Start: gl.tensor, rows: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    """Return fp32 rows from memory as a tile, with zeros after them."""
    pointers, mask = _rows(Start, rows, STRIDE, FP32_ROWS)
    return gl.load(pointers, mask, 0.0)


@gluon.jit
def store_bf16(Start: gl.tensor, values: gl.tensor, rows: gl.tensor, STRIDE: gl.constexpr, scratch: Buffer) -> None:
    """Store a product's first rows in bf16. They pass through a free tile, so that threads write whole rows.

    The warps join on the way, and callers rely on that to overwrite tiles which the others have read before.
    """
    scratch.index(0).store(values.to(gl.bfloat16))
    join_warps()
    pointers, mask = _rows(Start, rows, STRIDE, BF16_ROWS)
    gl.store(pointers, scratch.index(0).load(BF16_ROWS), mask)


@gluon.jit
def store_fp32(Start: gl.tensor, values: gl.tensor, rows: gl.tensor, STRIDE: gl.constexpr) -> None:
    """Store a product's first rows in fp32, in which four threads hold a whole sector."""
    row, column = tile_indices(PRODUCT)
    thread_row = (row & ~8) + new_zero()
    gl.store(Start + (thread_row * STRIDE + column) + (row & 8) * STRIDE, values, (row & 8) < rows - thread_row)


@gluon.jit
def read_tile(tile: Buffer) -> gl.tensor:
    """Return a tile of shared memory in fp32, held as a product is."""
    return tile.index(0).load(PRODUCT).to(gl.float32)


@gluon.jit
def _split(values: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return the high and the low part of fp32 values."""
    return gl.inline_asm_elementwise(
        asm="""{
            .reg .b32 first, second;
            cvt.rn.bf16x2.f32 $0, $3, $2;
            shl.b32 first, $0, 16;
            and.b32 second, $0, 0xffff0000;
            sub.f32 first, $2, first;
            sub.f32 second, $3, second;
            cvt.rn.bf16x2.f32 $1, second, first;
        }""",
        constraints="=&r,=r,r,r",
        args=[values],
        dtype=(gl.bfloat16, gl.bfloat16),
        is_pure=True,
        pack=2,
    )


@gluon.jit
def write_factor(factor: gl.tuple, values: gl.tensor) -> None:
    """Write fp32 values to the two tiles of a factor."""
    high, low = _split(values)
    factor[0].index(0).store(high)
    factor[1].index(0).store(low)


@gluon.jit
def join_warps() -> None:
    """Wait for the program's other warps, so that a tile which they have read can be overwritten."""
    _barrier()


@gluon.jit
def publish() -> None:
    """Wait for the program's other warps, and show the tensor cores what all have written to shared memory."""
    fence_async_shared()
    _barrier()


@gluon.jit
def views(factor: gl.tuple, TRANSPOSED: gl.constexpr = False) -> tuple:
    """Return a factor in shared memory as the tensor cores take it."""
    zero = new_zero()
    views = ()  # type: tuple
    for part in gl.static_range(len(factor)):
        view = factor[part].index(zero)
        views += (view.permute((1, 0)) if TRANSPOSED else view,)
    return views


@gluon.jit
def start_product(left: gl.tuple, right: gl.tuple, total: gl.tensor) -> gl.tensor:
    """Start `total + left @ right`, without the product of two low parts. `total` may be None."""
    if total is None:
        total = warpgroup_mma(left[0], right[0], gl.zeros([N, N], gl.float32, PRODUCT), use_acc=False, is_async=True)
    else:
        total = warpgroup_mma(left[0], right[0], total, is_async=True)
    if len(right) > 1:
        total = warpgroup_mma(left[0], right[1], total, is_async=True)
    if len(left) > 1:
        total = warpgroup_mma(left[1], right[0], total, is_async=True)
    return total


@gluon.jit
def multiply(left: gl.tuple, right: gl.tuple, total: gl.tensor) -> gl.tensor:
    """Return what `start_product` starts, once it and all earlier products have finished."""
    return warpgroup_mma_wait(0, (start_product(left, right, total),) + left)[0]  # noqa: RUF005 (as in `attend`)


@gluon.jit
def triangle(values: gl.tensor, LOWER: gl.constexpr, DIAGONAL: gl.constexpr) -> gl.tensor:
    """Return a product's lower or upper triangle, with or without its DIAGONAL, and zeros elsewhere."""
    row, column = tile_indices(PRODUCT)
    # `row - column` is `by_thread - fixed`, so that each element compares one register with a constant.
    by_thread = (row & ~8) - (column & 6) + new_zero()
    fixed = (column & ~6) - (row & 8)
    if LOWER:
        return gl.where(by_thread >= fixed + (0 if DIAGONAL else 1), values, 0.0)
    else:
        return gl.where(by_thread <= fixed - (0 if DIAGONAL else 1), values, 0.0)


@gluon.jit
def running_sums(factor: gl.tuple, LOWER: gl.constexpr, total: gl.tensor) -> gl.tensor:
    """Return `total` plus the sum of each row of a factor with the earlier rows, or without LOWER, the later ones."""
    ones = triangle(gl.full([N, N], 1.0, gl.float32, PRODUCT), LOWER, True).to(gl.bfloat16)
    left = gl.convert_layout(ones, LEFT_FACTOR, assert_trivial=True)
    return multiply((left,), views(factor), total)


@gluon.jit
def left_factor(values: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return an fp32 product as the left factor of another, which stays in registers."""
    high, low = _split(values)
    high = gl.convert_layout(high, LEFT_FACTOR, assert_trivial=True)
    return high, gl.convert_layout(low, LEFT_FACTOR, assert_trivial=True)


@gluon.jit
def attend(
    queries: gl.tuple, state: gl.tuple, keys: gl.tuple, values: gl.tuple, LOWER: gl.constexpr, DIAGONALS: gl.constexpr
) -> gl.tensor:
    """Return `queries @ state` plus the sum of `triangle(queries @ keys[i].T) @ values[i]`, which is linear attention.

    `state` comes from `views`, and the other factors are in tiles. `DIAGONALS[i]` says whether triangle i has its own.
    """
    queries = views(queries)
    scores = ()  # type: tuple
    for i in gl.static_range(len(keys)):
        scores += (start_product(queries, views(keys[i], True), None),)
    finished = warpgroup_mma_wait(0, scores)
    total = start_product(queries, state, None)
    in_use = ()  # type: tuple
    for i in gl.static_range(len(keys)):
        weights = left_factor(triangle(finished if len(keys) == 1 else finished[i], LOWER, DIAGONALS[i]))
        total = start_product(weights, views(values[i]), total)
        in_use += weights
    return warpgroup_mma_wait(0, (total,) + in_use)[0]  # noqa: RUF005 (Gluon cannot unpack into a tuple)


@gluon.jit
def log2_decays(log_w: Buffer) -> gl.tensor:
    """Return g, the running sums of a tile of log_w, as logarithms in base 2."""
    return running_sums((log_w,), True, None) * LOG2_E


@gluon.jit
def overflows(log2_decay: gl.tensor) -> gl.tensor:
    """Return whether a block decays too far for its readers and writers to be scaled."""
    return gl.max(gl.max(gl.abs(log2_decay), 1), 0) >= MAX_LOG_DECAY * LOG2_E


@gluon.jit
def decay_over_block(log_w: Buffer) -> gl.tensor:
    """Return `exp(g_end)` for a tile of log_w, as `[N keys, 1]`."""
    by_key = log_w.index(0).permute((1, 0)).load(PRODUCT).to(gl.float32)
    return gl.exp2(gl.sum(by_key, 1) * LOG2_E)[:, None]


@gluon.jit
def thread_numbers() -> gl.tensor:
    """Return each thread's number, as `[2 * N]`."""
    return gl.arange(0, 2 * N, gl.BlockedLayout([1], [32], [4], [0]))
