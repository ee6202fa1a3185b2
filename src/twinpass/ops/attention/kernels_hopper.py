"""What the attention kernels for Hopper share. `kernels.py` explains their constants.

They are written in Gluon, Triton's lower-level language, and `functions.py` says when they run.

A program is three warpgroups of four warps. One, the producer, copies tiles into shared memory. The other two, the
consumers, each hold ROWS rows and multiply them with those tiles, so that one's softmax runs during the other's
products. The tiles go through two rings: `held` brings the consumers' own rows, and `streamed` those that pass by.

A piece of work is a row of a table and a KV head. The kernels that hold pairs are persistent: there is a program for
each multiprocessor, which takes a piece in each of several turns, and the producer fetches the next piece while the
consumers finish the last. The kernel that holds keys is faster with a program for each piece.

A tile has BLOCK_D channels, a power of two. Heads of 96 are padded to that with zeros as they are copied.

A tile of heads of 256 takes 32 KB, and a consumer's sums half of its registers. So the held tiles stay in shared memory
for a whole piece, and keys and values pass through `streamed` in steps of their own, to be drained as early as can be.

Each consumer must wait for and drain every step that the producer fills, or the GPU hangs. Triton also gives the
memory of an unused barrier to a later buffer, and the chip writes the barrier over it when processes take turns.
"""

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma

from . import sizes
from .kernels import TO_BASE_2

Buffer: TypeAlias = gl.shared_memory_descriptor

CONSUMERS = gl.constexpr(2)
ROWS = gl.constexpr(sizes.HOPPER_ROWS // 2)  # It is also the length of a tile that the consumers go through.
STAGES = gl.constexpr(4)
THREADS = gl.constexpr(128)  # in a warpgroup
LARGE_HEAD_DIM = gl.constexpr(sizes.LARGE_HEAD_DIM)


# ---- Layouts


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Return how a warpgroup holds a product of this many columns."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int, run: int = 2) -> gl.DotOperandLayout:
    """Return how a warpgroup holds the left factor of such a product, with `run` adjacent values in a thread."""
    return gl.DotOperandLayout(operand_index=0, parent=product_layout(columns), k_width=run)


@gluon.constexpr_function
def row_layout(columns: int) -> gl.SliceLayout:
    """Return how a warpgroup holds one value for each row of such a product."""
    return gl.SliceLayout(1, product_layout(columns))


@gluon.constexpr_function
def tile_layout() -> gl.NVMMASharedLayout:
    """Return how a tile lies in shared memory for the tensor cores."""
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@gluon.constexpr_function
def tile_channels(head_dim: int) -> int:
    """Return BLOCK_D for a head size."""
    return 1 << (head_dim - 1).bit_length()


@gluon.jit
def tile_indices(COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Return the row numbers `[ROWS, 1]` and the column numbers `[1, COLUMNS]` of a tile."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def allocate_tiles(Like: gl.tensor, COUNT: gl.constexpr, D: gl.constexpr) -> Buffer:
    """Return shared memory `[COUNT, ROWS, BLOCK_D]` for heads of size D, in the dtype that `Like` points to."""
    return gl.allocate_shared_memory(Like.dtype.element_ty, [COUNT, ROWS, tile_channels(D)], tile_layout())


@gluon.jit
def mask_padding(row_mask: gl.tensor, channel: gl.tensor, D: gl.constexpr) -> gl.tensor:
    """Return the mask of a tile's rows, without the channels that pad its heads."""
    return row_mask if tile_channels(D) == D else row_mask & (channel < D)


# ---- The producer hands buffers to the consumers through rings


class Ring(NamedTuple):
    """Buffers in shared memory, and two barriers for each of their stages. Step i uses stage `i % stages`."""

    buffers: tuple[Buffer, ...]
    filled: Buffer
    drained: Buffer


@gluon.jit
def make_ring(buffers: gl.tuple, RING_STAGES: gl.constexpr) -> Ring:
    """Return a ring whose stages are all drained."""
    filled = gl.allocate_shared_memory(gl.int64, [RING_STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [RING_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(RING_STAGES):
        mbarrier.init(filled.index(stage), count=THREADS)
        mbarrier.init(drained.index(stage), count=CONSUMERS)
    return Ring(buffers, filled, drained)


@gluon.jit
def stage_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Return the stage that a step uses."""
    return (gl.cast(step, gl.uint32) % ring.filled.shape[0]).to(gl.int32)


@gluon.jit
def _lap_parity(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (gl.cast(step, gl.uint32) // ring.filled.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait_until_drained(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Return a step's stage, once both consumers have finished with what it held."""
    stage = stage_of(ring, step)
    mbarrier.wait(ring.drained.index(stage), _lap_parity(ring, step) ^ 1)
    return stage


@gluon.jit
def mark_filled(ring: Ring, stage: gl.tensor) -> None:
    """Have a stage count as filled when the copies that the producer has started are complete."""
    async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)


@gluon.jit
def wait_until_filled(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Return a step's stage, once it holds that step's tiles."""
    stage = stage_of(ring, step)
    mbarrier.wait(ring.filled.index(stage), _lap_parity(ring, step))
    return stage


@gluon.jit
def mark_drained(ring: Ring, stage: gl.tensor) -> None:
    """Tell the producer that this consumer has finished with a stage. Triton first joins the consumer's four warps."""
    mbarrier.arrive(ring.drained.index(stage))


# ---- The pieces of a persistent program


class Work(NamedTuple):
    """The `tiles` of `batch.plan`, and their number times KV_HEADS."""

    table: gl.tensor
    pieces: gl.tensor


@gluon.jit
def count_turns(work: Work) -> gl.tensor:
    """Return the most pieces that any program takes."""
    return gl.cdiv(work.pieces, gl.num_programs(0))


@gluon.jit
def find_piece(work: Work, turn: gl.tensor, KV_HEADS: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Return this program's table row in a turn, its KV head, and the sequence's count, which is 0 for no work.

    The costliest pieces come first, so dealing them back and forth gives the programs nearly equal sums.
    """
    programs = gl.num_programs(0)
    place = gl.program_id(0)
    if turn % 2 == 1:
        place = programs - 1 - place
    piece = turn * programs + place
    tile = work.table + piece // KV_HEADS * 5
    return tile, piece % KV_HEADS, gl.load(tile + 1, piece < work.pieces, 0)


@gluon.jit
def read_tile(
    tile: gl.tensor, count: gl.tensor, GROUP: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Return the row, the first pair, the number of keys before the queries, and the end key of a tile of pairs."""
    length = gl.load(tile + 2)
    first_pair = gl.load(tile + 4)
    cached_length = length - count
    end_key = gl.minimum(length, cached_length + (first_pair + CONSUMERS * ROWS - 1) // GROUP + 1)
    return gl.load(tile).to(gl.int64), first_pair, cached_length, end_key


@gluon.jit
def find_window_start(first_position: gl.tensor, WINDOW: gl.constexpr) -> gl.tensor:
    """Return the first key that the queries from `first_position` on see."""
    if WINDOW is None:
        return 0
    else:
        return gl.maximum(first_position - (WINDOW - 1), 0)


@gluon.jit
def bound_keys(
    first_pair: gl.tensor, cached_length: gl.tensor, end_key: gl.tensor,
    CONSUMER: gl.constexpr, GROUP: gl.constexpr, WINDOW: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Return the bounds of a consumer's three loops over the keys of a piece, which begins with `first_pair`.

    Only the middle loop needs no mask. Without a window the first is empty.
    """
    diagonal = gl.minimum(cached_length + (first_pair + CONSUMER * ROWS) // GROUP, end_key) // ROWS * ROWS
    if WINDOW is None:
        return 0, 0, diagonal, end_key
    else:
        start_key = find_window_start(cached_length + first_pair // GROUP, WINDOW) // ROWS * ROWS
        seen_by_all = gl.minimum(gl.cdiv(gl.maximum(end_key - WINDOW, 0), ROWS) * ROWS, diagonal)
        return start_key, seen_by_all, diagonal, end_key


@gluon.jit
def after_first_tile(key_bounds: gl.tuple) -> gl.tuple:
    """Return the bounds of the loops over keys without their first tile, for a consumer that takes that one apart."""
    start_key = key_bounds[0] + ROWS
    return start_key, gl.maximum(key_bounds[1], start_key), gl.maximum(key_bounds[2], start_key), key_bounds[3]


@gluon.jit
def count_steps(streamed: Ring, key_bounds: gl.tuple) -> gl.tensor:
    """Return the steps in which `produce_keys` brings the keys and values within these bounds."""
    return gl.cdiv(key_bounds[3] - key_bounds[0], ROWS) * (2 // len(streamed.buffers))


@gluon.jit
def locate_pairs(
    row: gl.tensor, kv_head: gl.tensor, first_pair: gl.tensor, pair_in_tile: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Return where a tile's pairs lie in q seen as `[T * q_heads, D]`: a start, and each pair's offset from it."""
    start = ((row + first_pair // GROUP) * KV_HEADS + kv_head) * GROUP
    pair = pair_in_tile if ROWS % GROUP == 0 else pair_in_tile + first_pair % GROUP
    return start, pair // GROUP * (KV_HEADS * GROUP) + pair % GROUP


# ---- The consumers' products and stores


@gluon.jit
def take_tensor_cores(CONSUMER: gl.constexpr) -> None:
    """Wait until the other consumer has started its products. The two must take the tensor cores equally often.

    They alternate by the hardware's barriers 8 and 9, which Triton leaves unused. Consumer 1 passes once before its
    first piece, and consumer 0 takes once after its last, so that no arrival stays pending.
    """
    asm: gl.constexpr = "bar.sync 9, 256; mov.u32 $0, 0;" if CONSUMER else "bar.sync 8, 256; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(asm, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def pass_tensor_cores(CONSUMER: gl.constexpr) -> None:
    """Let the other consumer start its products."""
    asm: gl.constexpr = "bar.arrive 8, 256; mov.u32 $0, 0;" if CONSUMER else "bar.arrive 9, 256; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(asm, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def start_scores(a: gl.tensor, b: Buffer) -> gl.tensor:
    """Start `a @ b.T`, both `[ROWS, BLOCK_D]`, whose result `warpgroup_mma_wait` gives. `a` may be a buffer too."""
    unused = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    return warpgroup_mma(a, b.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def held_tile(tiles: Buffer, INDEX: gl.constexpr) -> Buffer:
    """Return `tiles[INDEX]` for the products of one step of a loop.

    The compiler cannot see that every step gets the same tile. Otherwise it would work out the tile's descriptors
    before the loop, and those of a large head take 32 registers.
    """
    index = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [gl.to_tensor(INDEX)], gl.int32, is_pure=False, pack=1)
    return tiles.index(index)


@gluon.jit
def cap(score: gl.tensor, CAP_SCALE: gl.constexpr) -> gl.tensor:
    """Return the scores, or with a soft cap, the tanh that takes their place, with the bits of `capped_scores`."""
    if CAP_SCALE is None:
        return score
    else:
        return 1.0 - 2.0 / (1.0 + gl.exp2(score * (2 * TO_BASE_2 * CAP_SCALE)))


@gluon.jit
def visible_keys(last_visible: gl.tensor, WINDOW: gl.constexpr) -> gl.tensor:
    """Return the mask `[ROWS, ROWS]` of a tile of keys, given the key at which each row's window ends."""
    _, key_in_tile = tile_indices(ROWS, product_layout(ROWS))
    if WINDOW is None:
        return key_in_tile <= last_visible[:, None]
    else:
        thread_key, fixed_key = split_columns(key_in_tile)
        last_fixed_key = last_visible[:, None] - thread_key
        return (fixed_key <= last_fixed_key) & (fixed_key > last_fixed_key - WINDOW)


@gluon.jit
def split_columns(columns: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Return a product's column numbers as the sum of a thread's one part and fixed parts, which take no registers."""
    return columns & 6, columns & ~6


@gluon.jit
def as_operand(values: gl.tensor, tiles: Buffer) -> gl.tensor:
    """Round fp32 `values[ROWS, ROWS]`, and return them as the left factor of a product with one of these tiles."""
    return gl.convert_layout(values.to(tiles.dtype), operand_layout(tiles.shape[-1]), assert_trivial=True)


@gluon.jit
def store_pairs(
    Target: gl.tensor, values: gl.tensor,
    row: gl.tensor, kv_head: gl.tensor, first_pair: gl.tensor, end_pair: gl.tensor,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, D: gl.constexpr,
) -> None:  # fmt: skip
    """Store `values[ROWS, BLOCK_D]` as pairs of `Target[T, KV_HEADS * GROUP, D]`, up to `end_pair`."""
    BLOCK_D: gl.constexpr = values.shape[1]
    layout: gl.constexpr = operand_layout(BLOCK_D, 4)  # Four threads then write a whole sector of 32 bytes.
    pair_in_tile, channel = tile_indices(BLOCK_D, layout)
    start, offsets = locate_pairs(row, kv_head, first_pair, pair_in_tile, KV_HEADS, GROUP)
    rounded = gl.convert_layout(values.to(Target.dtype.element_ty), layout)
    pointers = Target + start * D + offsets * D + channel
    gl.store(pointers, rounded, mask_padding(pair_in_tile < end_pair - first_pair, channel, D))
