import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch

BLOCK = 4096


@triton.jit
def _coldness(Temperature: tl.tensor, row: tl.tensor) -> tl.tensor:
    """What multiplies a difference of logits."""
    if Temperature is None:
        return 1.0
    else:
        temperature = tl.load(Temperature + row).to(tl.float32)
        return tl.div_rn(1.0, tl.where(temperature > 0, temperature, 1.0))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["Ids", "Temperature"])
def _logprobs_forward(
    Logits: tl.tensor, Ids: tl.tensor, Temperature: tl.tensor, Y: tl.tensor, Norms: tl.tensor, count: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`Norms[T, 2]` gets a row's largest logit and the log of its sum, apart, since their total would lose digits."""
    row = tl.program_id(0).to(tl.int64)
    join(PDL)
    top, sums, coldness = -3.0e38, tl.zeros([BLOCK], tl.float32), _coldness(Temperature, row)
    for first in tl.range(0, V, BLOCK, num_stages=3):
        c = first + tl.arange(0, BLOCK)
        logits = tl.load(Logits + row * V + c, c < V, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(logits))
        sums = tl.fma(sums, tl.exp((top - new_top) * coldness), tl.exp((logits - new_top) * coldness))
        top = new_top
    log_sum = tl.log(tl.sum(sums))
    for first in range(0, count, 128):
        j = first + tl.arange(0, 128)
        token = tl.load(Ids + row * count + j, j < count, -1)
        own = tl.load(Logits + row * V + token, (token >= 0) & (token < V), float("nan")).to(tl.float32)
        tl.store(Y + row * count + j, tl.fma(own - top, coldness, -log_sum), j < count)
    tl.store(Norms + 2 * row, top)
    tl.store(Norms + 2 * row + 1, log_sum)


@triton.jit(do_not_specialize_on_alignment=["DY", "Ids", "Temperature"])
def _logprobs_backward(
    DY: tl.tensor, Logits: tl.tensor, Ids: tl.tensor, Temperature: tl.tensor, Norms: tl.tensor, DLogits: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    blocks: tl.constexpr = (V + BLOCK - 1) // BLOCK
    row, c = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    logits = tl.load(Logits + row * V + c, c < V, -float("inf")).to(tl.float32)
    coldness, chosen = _coldness(Temperature, row), (c == tl.load(Ids + row)).to(tl.float32)
    p = tl.exp((logits - tl.load(Norms + 2 * row)) * coldness - tl.load(Norms + 2 * row + 1))
    tl.store(DLogits + row * V + c, tl.load(DY + row) * coldness * (chosen - p), c < V)


@compilable
def logprobs_forward(logits: Tensor, ids: Tensor, temperature: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, vocabulary = logits.shape[0], int(logits.shape[1])
    y, norms = logits.new_empty(ids.shape, dtype=torch.float32), logits.new_empty(rows, 2, dtype=torch.float32)
    count, block = int(ids.shape[1]) if ids.ndim == 2 else 1, min(next_pow2(vocabulary), BLOCK)
    launch(_logprobs_forward, (rows,), logits, ids, temperature, y, norms, count, V=vocabulary, BLOCK=block)
    return y, norms


@compilable
def logprobs_backward(dy: Tensor, logits: Tensor, ids: Tensor, temperature: Tensor | None, norms: Tensor) -> Tensor:
    vocabulary, dlogits = int(logits.shape[1]), logits.new_empty(logits.shape)
    block = min(next_pow2(vocabulary), BLOCK)
    grid = (logits.shape[0] * ceil_div(vocabulary, block),)
    launch(_logprobs_backward, grid, dy, logits, ids, temperature, norms, dlogits, V=vocabulary, BLOCK=block)
    return dlogits
