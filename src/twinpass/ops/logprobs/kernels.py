"""The Triton kernels of the log-softmax at given ids.

The forward kernel leaves a row's log-sum-exp for the backward one in `softmax_stats[T, 2]`, as two terms: the largest
logit, and the log of the sum of `exp((logit - largest) / temperature)`. Adding the two would lose digits.
With a CAP, a logit counts as `CAP * tanh(logit / CAP)`, which is not rounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation.kernels import tanh
from ..runtime.backend import ceil_div, next_pow2
from ..runtime.launch import compilable, join, launch

MAX_BLOCK = 4096  # logits in one tile


@triton.jit
def _inverse_temperature(Temperature: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Return `1 / Temperature[row]`, correctly rounded. A temperature of 0 counts as 1, and so does None."""
    if Temperature is None:
        return 1.0
    else:
        temperature = tl.load(Temperature + row).to(tl.float32)
        return tl.div_rn(1.0, tl.where(temperature > 0, temperature, 1.0))


@triton.jit(do_not_specialize=["ids_per_row"], do_not_specialize_on_alignment=["Ids", "Temperature"])
def _logprobs_forward(
    Logits: tl.tensor,  # [T, V]
    Ids: tl.tensor,  # [T, ids_per_row]
    Temperature: tl.tensor,  # [T], or None
    Output: tl.tensor,  # fp32 [T, ids_per_row]
    SoftmaxStats: tl.tensor,  # fp32 [T, 2]
    Entropy: tl.tensor,  # fp32 [T], or None
    ids_per_row: tl.tensor,
    V: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the log-softmax at each id, or NaN for an id outside the vocabulary. The grid is `(T,)`.

    A program reads its row once, with the online softmax: the sums so far are rescaled when the maximum grows.
    With z for `(logit - largest) / temperature`, the entropy is `log(sum(exp(z))) - sum(z * exp(z)) / sum(exp(z))`.
    """
    row = tl.program_id(0).to(tl.int64)
    join(PDL)
    max_logit = -3.0e38  # finite, so that a first tile that is all -inf gives no NaN
    exp_sums = tl.zeros([BLOCK], tl.float32)
    weighted_sums = tl.zeros([BLOCK], tl.float32)  # of z * exp(z)
    inverse_temperature = _inverse_temperature(Temperature, row)
    for start in tl.range(0, V, BLOCK, num_stages=3):
        columns = start + tl.arange(0, BLOCK)
        Source = Logits + row * V + columns
        logits = tl.load(Source, mask=columns < V, other=-float("inf")).to(tl.float32)
        if CAP is not None:
            logits = tl.where(columns < V, tanh(logits * (1 / CAP)) * CAP, -float("inf"))
        new_max_logit = tl.maximum(max_logit, tl.max(logits))
        shift = (max_logit - new_max_logit) * inverse_temperature
        rescale = tl.exp(shift)
        scaled_logits = (logits - new_max_logit) * inverse_temperature
        exps = tl.exp(scaled_logits)
        if Entropy is not None:  # The bounds keep `0 * -inf` out of the sums.
            shifted_sums = tl.fma(exp_sums, tl.maximum(shift, -1.0e4), weighted_sums)
            weighted_sums = tl.fma(shifted_sums, rescale, exps * tl.maximum(scaled_logits, -1.0e4))
        exp_sums = tl.fma(exp_sums, rescale, exps)
        max_logit = new_max_logit
    exp_sum = tl.sum(exp_sums)
    log_sum = tl.log(exp_sum)
    if Entropy is not None:
        tl.store(Entropy + row, log_sum - tl.sum(weighted_sums) / exp_sum)
    for start in range(0, ids_per_row, 128):
        id_columns = start + tl.arange(0, 128)
        RowIds = Ids + row * ids_per_row + id_columns
        id_mask = id_columns < ids_per_row
        ids = tl.load(RowIds, mask=id_mask, other=-1)
        IdLogits = Logits + row * V + ids
        id_logits = tl.load(IdLogits, mask=(ids >= 0) & (ids < V), other=float("nan")).to(tl.float32)
        if CAP is not None:
            id_logits = tanh(id_logits * (1 / CAP)) * CAP
        Destination = Output + row * ids_per_row + id_columns
        tl.store(Destination, tl.fma(id_logits - max_logit, inverse_temperature, -log_sum), mask=id_mask)
    tl.store(SoftmaxStats + 2 * row, max_logit)
    tl.store(SoftmaxStats + 2 * row + 1, log_sum)


@compilable
def logprobs_forward(
    logits: Tensor, ids: Tensor, temperature: Tensor | None, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return the fp32 log-softmax of `logits[T, V]` at `ids[T]` or `ids[T, k]`, and `softmax_stats[T, 2]`."""
    return _launch_forward(logits, ids, temperature, cap, entropy=None)


@compilable
def logprobs_and_entropy_forward(
    logits: Tensor, ids: Tensor, temperature: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the results of `logprobs_forward`, with the same bits, and the fp32 entropy `[T]` of each row."""
    entropy = logits.new_empty(logits.shape[0], dtype=torch.float32)
    logprobs, softmax_stats = _launch_forward(logits, ids, temperature, cap=None, entropy=entropy)
    return logprobs, softmax_stats, entropy


def _launch_forward(
    logits: Tensor, ids: Tensor, temperature: Tensor | None, cap: float | None, entropy: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    vocab_size = int(logits.shape[1])  # `int` makes a symbolic size of torch.compile a constant
    ids_per_row = int(ids.shape[1]) if ids.ndim == 2 else 1
    logprobs = logits.new_empty(ids.shape, dtype=torch.float32)
    softmax_stats = logits.new_empty(rows, 2, dtype=torch.float32)
    launch(
        _logprobs_forward, (rows,),
        logits, ids, temperature,  # inputs
        logprobs, softmax_stats, entropy,  # outputs
        ids_per_row,
        V=vocab_size, CAP=cap, BLOCK=_block_size(vocab_size),
    )  # fmt: skip
    return logprobs, softmax_stats


@triton.jit(do_not_specialize_on_alignment=["GradOutput", "Ids", "Temperature"])
def _logprobs_backward(
    GradOutput: tl.tensor,  # [T]
    Logits: tl.tensor,  # [T, V]
    Ids: tl.tensor,  # [T]
    Temperature: tl.tensor,  # [T], or None
    SoftmaxStats: tl.tensor,  # fp32 [T, 2]
    GradLogits: tl.tensor,  # [T, V]
    V: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write `GradOutput * (one_hot(Ids) - softmax) / Temperature`, times the slope of any soft cap.

    The grid is `(T * tiles_per_row,)`, and a program takes BLOCK logits of one row.
    """
    tiles_per_row: tl.constexpr = (V + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // tiles_per_row).to(tl.int64)
    columns = tl.program_id(0) % tiles_per_row * BLOCK + tl.arange(0, BLOCK)
    join(PDL)
    logits = tl.load(Logits + row * V + columns, mask=columns < V, other=-float("inf")).to(tl.float32)
    if CAP is not None:
        squashed = tanh(logits * (1 / CAP))
        logits = squashed * CAP
    inverse_temperature = _inverse_temperature(Temperature, row)
    one_hot = (columns == tl.load(Ids + row)).to(tl.float32)
    max_logit = tl.load(SoftmaxStats + 2 * row)
    scaled_logits = (logits - max_logit) * inverse_temperature
    log_sum = tl.load(SoftmaxStats + 2 * row + 1)
    softmax = tl.exp(scaled_logits - log_sum)
    Destination = GradLogits + row * V + columns
    grad_logits = tl.load(GradOutput + row) * inverse_temperature * (one_hot - softmax)
    if CAP is not None:
        grad_logits *= 1 - squashed * squashed
    tl.store(Destination, grad_logits, mask=columns < V)


@compilable
def logprobs_backward(
    grad_output: Tensor,
    logits: Tensor,
    ids: Tensor,
    temperature: Tensor | None,
    softmax_stats: Tensor,
    cap: float | None = None,
) -> Tensor:
    """Return the gradient of `logits[T, V]` in their dtype, given `grad_output[T]` for the log-softmax at `ids[T]`."""
    grad_logits = logits.new_empty(logits.shape)
    write_logits_gradient(grad_output, logits, ids, temperature, softmax_stats, cap, grad_logits=grad_logits)
    return grad_logits


def write_logits_gradient(
    grad_output: Tensor,
    logits: Tensor,
    ids: Tensor,
    temperature: Tensor | None,
    softmax_stats: Tensor,
    cap: float | None,
    *,
    grad_logits: Tensor,
) -> None:
    """Write the result of `logprobs_backward` into `grad_logits[T, V]`, which may be the logits themselves."""
    rows = logits.shape[0]
    vocab_size = int(logits.shape[1])
    block = _block_size(vocab_size)
    launch(
        _logprobs_backward, (rows * ceil_div(vocab_size, block),),
        grad_output, logits, ids, temperature, softmax_stats,  # inputs
        grad_logits,
        V=vocab_size, CAP=cap, BLOCK=block,
    )  # fmt: skip


def _block_size(vocab_size: int) -> int:
    return min(next_pow2(vocab_size), MAX_BLOCK)
