"""The forward and backward pass of WKV-7 and of MoBA, against flash-linear-attention (fla) and dense attention."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from twinpass import ops

from .attention import cudnn_attention
from .fla_moba import fla_moba
from .report import MarkdownTable
from .timing import (
    TimedStep,
    assert_agrees,
    assert_most_rows_agree,
    forward_and_backward_steps,
    milliseconds,
    time_and_memory,
)


class Wkv7Case(NamedTuple):
    """The shape of the recurrence's inputs, which is `[batch, tokens, heads, HEAD_DIM]`."""

    batch: int
    tokens: int
    heads: int
    floor_ms: float  # the time that the bandwidth and arithmetic of an H100 80GB HBM3 allow


WKV7_CASES = {
    "wkv7-batch": Wkv7Case(batch=8, tokens=4096, heads=64, floor_ms=1.8),
    "wkv7-long": Wkv7Case(batch=1, tokens=32_768, heads=12, floor_ms=0.33),
}
HEAD_DIM = 64
MAX_DECAY = 0.606531  # RWKV-7 keeps the logarithm of its decay between -exp(-0.5) and 0.
MOBA_TOKENS = 65_536
MOBA_HEADS = 16
MOBA_FLOOR_MS = 3.8
CHUNK_SIZE = 512
PAST_CHUNKS = 3
SCALING_LENGTHS = [4096 * 2**power for power in range(7)]


def wkv_inputs(batch: int, tokens: int, heads: int, device: str = "cuda") -> list[Tensor]:
    """Draw r, log_w, k, v, a and b, each `[batch, tokens, heads, HEAD_DIM]`, in the ranges that RWKV-7 gives them."""
    r, w, k, v, removal_key, removal_rate = (
        torch.randn(batch, tokens, heads, HEAD_DIM, device=device, dtype=torch.bfloat16) for _ in range(6)
    )
    removal_key = F.normalize(removal_key, dim=-1)
    return [r, -MAX_DECAY * w.sigmoid(), k, v, -removal_key, removal_key * removal_rate.sigmoid()]


def measure_wkv7(table: MarkdownTable, name: str, fla: bool) -> TimedStep:
    """Add a row for WKV-7, after checking that fla computes our output and gradients. Return our step."""
    case = WKV7_CASES[name]
    inputs = wkv_inputs(case.batch, case.tokens, case.heads)
    our_step, fla_step = forward_and_backward_steps(inputs, [_our_wkv7, _fla_wkv7])
    steps = [our_step]
    if fla:
        for ours, peers in zip(our_step(), fla_step(), strict=True):
            assert_agrees(ours, peers, tolerance=0.03)
        steps.append(fla_step)
    table.add_row(name, f"{case.floor_ms} ms", *map(time_and_memory, steps))
    return our_step


def measure_moba(table: MarkdownTable, fla: bool) -> TimedStep:
    """Add a row for MoBA, check it against dense attention and fla's MoBA, and return our step."""
    forwards = [_our_moba, cudnn_attention, partial(fla_moba, chunk_size=CHUNK_SIZE, past_chunks=PAST_CHUNKS)]
    our_step, dense_step, fla_step = forward_and_backward_steps(_attention_inputs(MOBA_TOKENS), forwards)
    our_cell = time_and_memory(our_step)
    dense_cell = time_and_memory(dense_step)
    fla_cell = time_and_memory(fla_step) if fla else ""
    table.add_row("moba", f"{MOBA_FLOOR_MS} ms", our_cell, fla_cell, dense_cell)

    output, grad_q, _, _ = our_step()
    dense_prefix = (PAST_CHUNKS + 1) * CHUNK_SIZE  # Up to here a query sees every earlier chunk.
    assert_agrees(output[:, :dense_prefix], dense_step()[0][:, :dense_prefix], tolerance=0.01)
    if fla:
        # fla rounds the mean keys to bf16, so a few queries choose other chunks. That changes those queries' rows of
        # the output and of grad_q, but it reaches every row of grad_k and grad_v, which are therefore left out.
        fla_output, fla_grad_q, _, _ = fla_step()
        assert_most_rows_agree(output, fla_output, tolerance=0.03)
        assert_most_rows_agree(grad_q, fla_grad_q, tolerance=0.03)
    return our_step


def measure_scaling() -> None:
    """Print how the time of WKV-7, MoBA and dense attention grows with the length of one sequence."""
    print(f"\nOne sequence, {MOBA_HEADS} heads of {HEAD_DIM}, forward and backward\n")
    table = MarkdownTable("Tokens", "WKV-7", "MoBA", "Dense cuDNN attention")
    for tokens in SCALING_LENGTHS:
        steps = forward_and_backward_steps(wkv_inputs(1, tokens, MOBA_HEADS), [_our_wkv7])
        steps += forward_and_backward_steps(_attention_inputs(tokens), [_our_moba, cudnn_attention])
        table.add_row(f"{tokens:,}", *(f"{milliseconds(step):,.2f} ms" for step in steps))


def _attention_inputs(tokens: int) -> list[Tensor]:
    """Draw q, k and v, each `[1, tokens, MOBA_HEADS, HEAD_DIM]`."""
    return [torch.randn(1, tokens, MOBA_HEADS, HEAD_DIM, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def _our_moba(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ops.moba(q, k, v, chunk_size=CHUNK_SIZE, past_chunks=PAST_CHUNKS)


def _our_wkv7(*inputs: Tensor) -> Tensor:
    output, _ = ops.wkv7(*inputs)
    return output


def _fla_wkv7(*inputs: Tensor) -> Tensor:
    """Run fla's fastest path, which relies on the decay's lower bound."""
    from fla.ops.rwkv7 import chunk_rwkv7

    output, _ = chunk_rwkv7(*inputs, safe_gate=True, lower_bound=-0.61, chunk_size=64)
    return output
