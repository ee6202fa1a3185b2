"""What the kernels of the gated delta rule share: the layout of their tables, and the arithmetic of one chunk.

Products run on tensor cores in the inputs' dtype, and exactly in fp32. Where a key repeats, their terms nearly cancel,
so a computed operand goes in as a **high** and a **low** part, whose sum has twice the precision. Only the state is
rounded once, where it is read.

A token's results depend on later tokens through products with exact zeros alone, and every sum is exact or is taken by
`tl.dot`. So they have the same bits in a chunk that ends with that token as in a full one.
"""

import triton
import triton.language as tl

from . import arguments, batch, sizes

CHUNK = tl.constexpr(sizes.CHUNK)
LEVELS = tl.constexpr(sizes.CHUNK.bit_length() - 1)
L2_NORM_EPS = tl.constexpr(arguments.L2_NORM_EPS)
MIN_LOG_DECAY = tl.constexpr(-120.0)  # whose exponential is 0 in fp32

# The columns of the tables that `batch.py` describes. Column 0 of each is the first row.
SEQUENCE_COLUMNS = tl.constexpr(batch.SEQUENCE_COLUMNS)
SEQUENCE_TOKENS, SEQUENCE_EARLIER, SEQUENCE_SLOT, SEQUENCE_FIRST_CHUNK, SEQUENCE_FIRST_BLOCK = map(
    tl.constexpr, range(1, batch.SEQUENCE_COLUMNS)
)
CHUNK_COLUMNS = tl.constexpr(batch.CHUNK_COLUMNS)
CHUNK_PENDING, CHUNK_TOKENS, CHUNK_SLOT = map(tl.constexpr, range(1, batch.CHUNK_COLUMNS))
BLOCK_COLUMNS = tl.constexpr(batch.BLOCK_COLUMNS)
BLOCK_TOKENS = tl.constexpr(1)

# `Matrices` and `Factors` have a record for each chunk and head. These are the offsets within one, and their sizes.
INVERSE_LOW, MIXING, MIXING_LOW, MATRICES_SIZE = (tl.constexpr(count * sizes.CHUNK**2) for count in (1, 2, 3, 4))
KEY_FACTORS, WRITE_FACTORS, CHUNK_DECAY, FACTORS_SIZE = (tl.constexpr(count * sizes.CHUNK) for count in (1, 2, 3, 4))
# The same for the gates of one head of a slot, which begin with g.
KEPT_BETA, HAS_WRITE, GATES_SIZE = (tl.constexpr(count * sizes.CHUNK) for count in (1, 2, 3))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Return e^x through the hardware's exponential in base 2."""
    return tl.exp2(x.to(tl.float32) * 1.4426950408889634)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Return `a @ b + total` in fp32, and never through TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def split(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the high and the low part of fp32 values."""
    high = x.to(DTYPE)
    return high, (x - high.to(tl.float32)).to(DTYPE)


@triton.jit
def split_product(x: tl.tensor, factor: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the parts of `x * factor`. The fused operation is spelled out, so that every compilation has it."""
    x, factor = tl.broadcast(x, factor)
    high = (x * factor).to(DTYPE)
    return high, tl.fma(x, factor, -high.to(tl.float32)).to(DTYPE)


@triton.jit
def dot_parts(high: tl.tensor, low: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Return `(high + low) @ b + total`. In fp32 the low part is zero, and is left out."""
    if not high.dtype.is_fp32():
        total = dot(low, b, total)
    return dot(high, b, total)


@triton.jit
def dot_both_parts(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """Return the product of two operands in parts, without that of their low parts."""
    if a_high.dtype.is_fp32():
        return dot(a_high, b_high)
    else:
        return dot_parts(a_high, a_low, b_high, dot(a_high, b_low))


@triton.jit
def within(channel: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Return which channels of a tile belong to a head of DIM. Where all do, the compiler is left in no doubt."""
    if DIM >= 16 and DIM & (DIM - 1) == 0:
        return tl.full(channel.shape, True, tl.int1)
    else:
        return channel < DIM


@triton.jit
def load_chunk(
    New: tl.tensor,  # the head's first channel in the chunk's first row
    Pending: tl.tensor,  # the head's [CHUNK, DIM] in the slot, or None
    t: tl.tensor, channel: tl.tensor,  # which broadcast to the tile's shape
    stride: tl.tensor, pending: tl.tensor, tokens: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a tile of one head's inputs: `pending` tokens from the slot, new ones up to `tokens`, and then zeros."""
    rows = New + t * stride
    if Pending is not None:
        rows = tl.where(t < pending, Pending + t * DIM, rows)
    return tl.load(rows + channel, (t < tokens) & within(channel, DIM), 0.0)


@triton.jit
def gates(a: tl.tensor, b: tl.tensor, log_rate: tl.tensor, bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return g and beta in fp32, as `delta_gates` defines them."""
    x = a.to(tl.float32) + bias.to(tl.float32)
    # This is log(1 + small), corrected for the rounding of that sum.
    small = exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    remainder = tl.where(rounded == 0.0, small, tl.log(1.0 + small) * (small / tl.maximum(rounded, 1e-30)))
    softplus = tl.where(x > 0.0, x + remainder, remainder)
    return -exp(log_rate) * softplus, tl.sigmoid(b.to(tl.float32))


@triton.jit
def keep_gates(Kept: tl.tensor, g: tl.tensor, beta: tl.tensor, mask: tl.tensor) -> None:
    """Store the gates of tokens at their places in a slot, and note that their writes are not known."""
    tl.store(Kept, g, mask)
    tl.store(Kept + KEPT_BETA, beta, mask)
    tl.store(Kept + HAS_WRITE, 0.0, mask)


@triton.jit
def running_sums(g: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Sum g over up to 64 tokens on axis 0. Return G as two fp32 parts, and the decays to the end and over all.

    The sums are exact, so their differences do not cancel after a large g. For that, g is rounded to a multiple of
    2^-40 and summed in fp64.
    """
    g = tl.where(g < MIN_LOG_DECAY, MIN_LOG_DECAY, g).to(tl.float64)
    g = (g + 6144.0) - 6144.0
    running = tl.cumsum(g, 0)
    total = tl.sum(g, 0)
    high = running.to(tl.float32)
    return high, (running - high.to(tl.float64)).to(tl.float32), exp(total - running), exp(total)


@triton.jit
def decays_between(
    reader_high: tl.tensor, reader_low: tl.tensor, writer_high: tl.tensor, writer_low: tl.tensor
) -> tl.tensor:
    """Return the matrix D, given the parts of G as columns `[tokens, 1]` and as rows `[1, tokens]`."""
    t = tl.arange(0, reader_high.shape[0])
    between = (reader_high - writer_high) + (reader_low - writer_low)
    return exp(tl.where(t[:, None] >= t[None, :], between, MIN_LOG_DECAY))


@triton.jit
def decays(g: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the decays of a chunk: D, those from its start to each token, from each to its end, and over all."""
    high, low, to_end, chunk_decay = running_sums(g)
    return decays_between(high[:, None], low[:, None], high[None, :], low[None, :]), exp(high), to_end, chunk_decay


@triton.jit
def diagonal(matrix: tl.tensor) -> tl.tensor:
    """Return the diagonal of a square matrix."""
    t = tl.arange(0, matrix.shape[0])
    return tl.sum(tl.where(t[:, None] == t[None, :], matrix, 0.0), 1)


@triton.jit
def similarities(
    q: tl.tensor, k: tl.tensor, scale: tl.tensor, L2_NORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return `Q @ K.T` and `K @ K.T` of the scaled and normalised rows, and the factors that make those of q and k."""
    qk = dot(q, tl.trans(k))
    kk = dot(k, tl.trans(k))
    if L2_NORM:
        q_factor = tl.rsqrt(diagonal(dot(q, tl.trans(q))) + L2_NORM_EPS) * scale
        k_factor = tl.rsqrt(diagonal(kk) + L2_NORM_EPS)
    else:
        k_factor = tl.full([q.shape[0]], 1.0, tl.float32)
        q_factor = k_factor * scale
    return qk * q_factor[:, None] * k_factor[None, :], kk * k_factor[:, None] * k_factor[None, :], q_factor, k_factor


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the inverse of `I - lower` in fp32, for a strictly lower-triangular `lower[CHUNK, CHUNK]`.

    It inverts the diagonal blocks of size 2, and doubles their size in turn. If X inverts the blocks so far, and E
    holds the corners that join them in pairs, then `X + X @ E @ X` inverts the doubled blocks. A power series would
    cancel where a key repeats. For 16-bit inputs this runs in fp16, whose range holds the entries of any recurrence
    that does not diverge, and one step of Newton's method then squares the error.
    """
    OPERAND: tl.constexpr = tl.float32 if DTYPE.is_fp32() else tl.float16
    t = tl.arange(0, CHUNK)[:, None]
    s = tl.arange(0, CHUNK)[None, :]
    high, low = split(lower, OPERAND)
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, lower, 0.0)).to(OPERAND)
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((t ^ s) >> level == 1, high, 0.0)
        inverse = dot(dot(inverse, corners).to(OPERAND), inverse, inverse.to(tl.float32)).to(OPERAND)
    if DTYPE.is_fp32():
        return inverse
    else:
        residual = dot_parts(high, low, inverse, tl.where(t == s, 1.0, 0.0) - inverse.to(tl.float32))
        return dot(inverse, residual.to(OPERAND), inverse.to(tl.float32))


@triton.jit
def solve_chunk(
    qk: tl.tensor, kk: tl.tensor, decay: tl.tensor, beta: tl.tensor, DTYPE: tl.constexpr, BACKWARD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the two parts of a chunk's inverse, and its mixing matrix in fp32, for the forward or backward scan."""
    t = tl.arange(0, CHUNK)[:, None]
    s = tl.arange(0, CHUNK)[None, :]
    weights = decay * (beta[:, None] if BACKWARD else beta[None, :])
    inverse_high, inverse_low = split(_invert(tl.where(t > s, -kk * weights, 0.0), DTYPE), DTYPE)
    scores_high, scores_low = split_product(qk, decay if BACKWARD else weights, DTYPE)
    return inverse_high, inverse_low, dot_both_parts(scores_high, scores_low, inverse_high, inverse_low)


@triton.jit
def read_chunk(
    state: tl.tensor,  # [values, DK], rounded to the inputs' dtype
    q: tl.tensor, k: tl.tensor,  # [CHUNK, DK]
    v: tl.tensor,  # [values, CHUNK]
    mixing: tl.tensor,  # [CHUNK, CHUNK]
    query_factors: tl.tensor, key_factors: tl.tensor,  # [1, CHUNK]
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return a chunk's outputs and the two parts of R, all transposed to `[values, CHUNK]`."""
    recalled = dot(state, tl.trans(k))
    output = dot(state, tl.trans(q))
    high, low = split(tl.fma(recalled, tl.broadcast_to(-key_factors, v.shape), v.to(tl.float32)), k.dtype)
    return dot_parts(high, low, tl.trans(mixing), output * query_factors), high, low


@triton.jit
def write_chunk(
    state: tl.tensor,  # [values, DK] in fp32
    k: tl.tensor,  # [CHUNK, DK]
    errors: tl.tensor,  # [values, CHUNK]
    write_factors: tl.tensor,  # [1, CHUNK]
    chunk_decay: tl.tensor,
) -> tl.tensor:
    """Return the state after a chunk."""
    high, low = split_product(errors, write_factors, k.dtype)
    return dot_parts(high, low, k, state * chunk_decay)
