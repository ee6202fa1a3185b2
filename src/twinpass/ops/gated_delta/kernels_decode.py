"""The kernel that takes the scan's place for the sequences that have one token, and gives its bits.

It reads the state rounded. Only the token that ends a chunk reads and writes it in fp32.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div
from ..runtime.launch import join, launch
from . import sizes
from .arguments import DeltaInputs, DeltaSlots
from .kernels import SolvedChunks, head_constants
from .kernels_tiles import (
    CHUNK,
    CHUNK_DECAY,
    FACTORS_SIZE,
    GATES_SIZE,
    INVERSE_LOW,
    KEY_FACTORS,
    MATRICES_SIZE,
    MIXING,
    SEQUENCE_COLUMNS,
    SEQUENCE_EARLIER,
    SEQUENCE_FIRST_CHUNK,
    SEQUENCE_SLOT,
    SEQUENCE_TOKENS,
    WRITE_FACTORS,
    dot_both_parts,
    keep_gates,
    load_chunk,
    read_chunk,
    within,
    write_chunk,
)


@triton.jit
def _delta_decode(
    Q: tl.tensor, K: tl.tensor,  # [T, HK, DK]
    V: tl.tensor,  # [T, H, DV]
    G: tl.tensor, Beta: tl.tensor,  # [T, H]
    States: tl.tensor, RoundedStates: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Gates: tl.tensor,  # the slots
    Matrices: tl.tensor, Factors: tl.tensor,  # those of `SolvedChunks`
    Sequences: tl.tensor,  # the batch's table
    Out: tl.tensor,  # [T, H, DV], written
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    H: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Do `_delta_scan`'s work, on its grid, for the sequences that have one token, and keep that token's inputs."""
    TILES: tl.constexpr = (DV + BV - 1) // BV
    head = tl.program_id(0) // TILES % H
    key_head = head // GROUP
    value = tl.program_id(0) % TILES * BV + tl.arange(0, BV)[:, None]
    key = tl.arange(0, BK)[None, :]
    t_row = tl.arange(0, CHUNK)[:, None]
    t = tl.arange(0, CHUNK)[None, :]
    in_state = within(value, DV) & within(key, DK)
    entry = Sequences + tl.program_id(0) // (TILES * H) * SEQUENCE_COLUMNS
    join(PDL)
    row = tl.load(entry).to(tl.int64)
    earlier = tl.load(entry + SEQUENCE_EARLIER)
    slot = tl.load(entry + SEQUENCE_SLOT).to(tl.int64)
    record = tl.load(entry + SEQUENCE_FIRST_CHUNK).to(tl.int64) * H + head
    if tl.load(entry + SEQUENCE_TOKENS) != 1:
        return
    pending = earlier % CHUNK
    first_row = row - pending
    Keys += (slot * (H // GROUP) + key_head) * CHUNK * DK
    Values += (slot * H + head) * CHUNK * DV
    States += (slot * H + head) * DV * DK
    RoundedStates += (slot * H + head) * DV * DK
    state_offsets = value * DK + key
    matrix = Matrices + record * MATRICES_SIZE + (t_row * CHUNK + t)
    factors = Factors + record * FACTORS_SIZE

    is_new_key = (t_row == pending) & within(key, DK)
    rounded = tl.load(RoundedStates + state_offsets, in_state & (earlier >= CHUNK), 0.0, eviction_policy="evict_first")
    q = tl.load(Q + first_row * q_stride + key_head * DK + (t_row * q_stride + key), is_new_key, 0.0)
    k = load_chunk(K + first_row * k_stride + key_head * DK, Keys, t_row, key, k_stride, pending, pending + 1, DK)
    v = load_chunk(V + first_row * v_stride + head * DV, Values, t, value, v_stride, pending, pending + 1, DV)
    mixing = tl.load(matrix + MIXING, t_row == pending, 0.0)
    query_factors = tl.load(factors + t)
    key_factors = tl.load(factors + KEY_FACTORS + t)
    g = tl.load(G + row * H + head)
    beta = tl.load(Beta + row * H + head)
    output, high, low = read_chunk(rounded, q, k, v, mixing, query_factors, key_factors)
    is_new_value = (t == pending) & within(value, DV)
    tl.store(Out + (first_row * H + head) * DV + (t * (H * DV) + value), output, is_new_value)

    if pending == CHUNK - 1:
        errors = dot_both_parts(high, low, tl.trans(tl.load(matrix)), tl.trans(tl.load(matrix + INVERSE_LOW)))
        state = tl.load(States + state_offsets, in_state & (earlier >= CHUNK), 0.0)
        state = write_chunk(state, k, errors, tl.load(factors + WRITE_FACTORS + t), tl.load(factors + CHUNK_DECAY))
        tl.store(States + state_offsets, state, in_state)
        tl.store(RoundedStates + state_offsets, state, in_state)
    else:
        # No program reads this row of the slot.
        is_first_tile = tl.program_id(0) % TILES == 0
        tl.store(Keys + (t_row * DK + key), k, is_new_key & is_first_tile & (head % GROUP == 0))
        tl.store(Values + (t * DV + value), v, is_new_value)
        keep_gates(Gates + (slot * H + head) * GATES_SIZE + pending, g, beta, is_first_tile)


def decode(inputs: DeltaInputs, solved: SolvedChunks, slots: DeltaSlots, sequences: Tensor, output: Tensor) -> None:
    """Advance the sequences that have one token, and write their rows of `output[T, H, DV]`."""
    q, k, v, _, _ = inputs
    _, heads, value_dim = v.shape
    options = sizes.decode(k.shape[2], value_dim, k.itemsize)
    kept = slots.states, slots.rounded_states, slots.keys, slots.values, slots.gates
    launch(
        _delta_decode, (len(sequences) * heads * ceil_div(value_dim, options.tile),), *inputs, *kept, *solved,
        sequences, output, q.stride(0), k.stride(0), v.stride(0),
        **head_constants(k, v), BV=options.tile, num_warps=options.warps, maxnreg=options.registers,
    )  # fmt: skip
