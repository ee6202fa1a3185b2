"""Launch sizes of the attention kernels, from `python -m benchmarks sweep` on an H100.

`head_dim` is the head size, and `itemsize` the bytes of one element. A pair is one query head of one token.
"""

from typing import NamedTuple

from ..runtime.backend import next_pow2

MAX_PARTS = 32  # A decode step splits one sequence's keys into at most this many parts.
MAX_UNSPLIT_WINDOW = 128  # With a sliding window up to this size, merging the parts would cost more than it saves.
# Above this many query channels, a lone token's attention holds the next kernel back. That kernel is the output
# projection, whose early fetch of so wide a weight would starve attention of bandwidth.
HOLD_ABOVE = 2048
# A program of the Hopper kernels holds this many pairs or keys. Work is planned without regard to the device, so the
# tables have such tiles wherever the Hopper kernels could run. If a plain kernel holds fewer, programs share a tile.
HOPPER_ROWS = 128
LARGE_HEAD_DIM = 256  # Heads of this size have Hopper kernels of their own.


class AttentionTiles(NamedTuple):
    """The launch sizes of the prefill or the decode kernel."""

    pairs: int  # for each program
    warps: int
    stages: int


class AttentionBackwardTiles(NamedTuple):
    """The launch sizes of a backward kernel, whose programs each hold some rows and loop over the other side's."""

    held_rows: int  # pairs for the gradient of q, and keys for those of k and v
    loop_rows: int  # in each step of the loop: keys for the gradient of q, and pairs for those of k and v
    warps: int
    stages: int


def suits_hopper(head_dim: int, itemsize: int) -> bool:
    """Return whether the Hopper kernels take such heads."""
    return itemsize == 2 and head_dim in (64, 96, 128, LARGE_HEAD_DIM)


def planned_pairs(head_dim: int, itemsize: int) -> int:
    """Return the pairs in a tile of the forward pass's table."""
    return HOPPER_ROWS if suits_hopper(head_dim, itemsize) else prefill(head_dim, itemsize).pairs


def planned_backward_rows(head_dim: int, itemsize: int) -> tuple[int, int]:
    """Return the pairs in a tile of the table for the gradient of q, and the keys in a tile of that for k and v."""
    if suits_hopper(head_dim, itemsize):
        return HOPPER_ROWS, HOPPER_ROWS // 2 if head_dim == LARGE_HEAD_DIM else HOPPER_ROWS
    return queries_backward(head_dim, itemsize).held_rows, keys_backward(head_dim, itemsize).held_rows


def key_tile(itemsize: int) -> int:
    """Return the keys in a step of the online softmax. It changes result bits, so prefill and decode share it."""
    return 64 if itemsize <= 2 else 32


def prefill(head_dim: int, itemsize: int) -> AttentionTiles:
    """Return the launch sizes for sequences with several queries."""
    if suits_hopper(head_dim, itemsize) and head_dim <= 128:
        return AttentionTiles(pairs=HOPPER_ROWS, warps=8, stages=3)
    return partial(head_dim, itemsize)


def partial(head_dim: int, itemsize: int) -> AttentionTiles:
    """Return the launch sizes for attention to a part of the keys."""
    if itemsize > 2:
        return AttentionTiles(pairs=32 if head_dim <= 128 else 16, warps=8, stages=2)
    return AttentionTiles(pairs=64, warps=4 if head_dim <= 128 else 8, stages=2)


def queries_backward(head_dim: int, itemsize: int) -> AttentionBackwardTiles:
    """Return the launch sizes for the gradient of q."""
    if itemsize > 2 or head_dim > 128:
        return _small_backward_tiles(head_dim)
    return AttentionBackwardTiles(held_rows=HOPPER_ROWS, loop_rows=64, warps=8, stages=3)


def keys_backward(head_dim: int, itemsize: int) -> AttentionBackwardTiles:
    """Return the launch sizes for the gradients of k and v."""
    if itemsize > 2 or head_dim > 128:
        return _small_backward_tiles(head_dim)
    if suits_hopper(head_dim, itemsize):
        return AttentionBackwardTiles(held_rows=HOPPER_ROWS, loop_rows=32, warps=8, stages=3)
    return AttentionBackwardTiles(held_rows=64, loop_rows=32, warps=4, stages=3)


def _small_backward_tiles(head_dim: int) -> AttentionBackwardTiles:
    """Return launch sizes that fit the chip in float32 or with large heads."""
    if head_dim <= 128:
        return AttentionBackwardTiles(held_rows=32, loop_rows=32, warps=8, stages=2)
    return AttentionBackwardTiles(held_rows=16, loop_rows=16, warps=8, stages=1)


def decode(group_size: int, head_dim: int, itemsize: int, lone_token: bool) -> AttentionTiles:
    """Return the launch sizes for sequences with one query, when `group_size` query heads share a KV head.

    There must be at least two stages. With one, and 16-bit heads of 256, Triton 3.6's ptxas builds a wrong kernel.
    """
    if itemsize > 2:
        stages = 2
    elif head_dim > 128:
        stages = 5 if group_size <= 16 else 2  # Five stages hold three tiles, which leave room for few queries.
    elif lone_token:
        stages = 7  # A lone token is faster with a whole multiprocessor for each program.
    else:
        stages = 5  # This leaves room for two programs on a multiprocessor.
    return AttentionTiles(max(16, next_pow2(group_size)), 4, stages)


def decode_programs(head_dim: int) -> int:
    """Return how many programs a decode step's keys are spread over, by splitting the longer sequences."""
    return 264 if head_dim <= 128 else 132  # A multiprocessor has room for two programs, or for one with large heads.
