"""WKV-7 beside flash-linear-attention, and MoBA beside dense attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from twinpass import ops

from .report import print_cells, verdict
from .timing import Step, milliseconds, peak_mib

# Sequences, tokens and heads, then the floor on an H100 80GB HBM3 in ms, and our bars in ms and MiB.
WKV = {"R1": ((8, 4096, 64), 1.8, 12, 5000), "R2": ((1, 32_768, 12), 0.33, 7.5, None)}
CHUNKING = {"chunk_size": 512, "past_chunks": 3}
LENGTHS = [4096 << power for power in range(7)]


def wkv_inputs(batch: int, tokens: int, heads: int, device: str = "cuda") -> list[Tensor]:
    r, w, k, v, key, rate = (
        torch.randn(batch, tokens, heads, 64, device=device, dtype=torch.bfloat16) for _ in range(6)
    )
    key = F.normalize(key, dim=-1)
    return [r, -0.606531 * w.sigmoid(), k, v, -key, key * rate.sigmoid()]


def _steps(inputs: list[Tensor], *forwards: Callable[..., Tensor]) -> list[Step]:
    leaves, cotangent = [x.requires_grad_() for x in inputs], torch.randn_like(inputs[0])

    def step(forward: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        y = forward(*leaves)
        return y, *torch.autograd.grad(y, leaves, cotangent)

    return [partial(step, forward) for forward in forwards]


def _wkv(*inputs: Tensor) -> Tensor:
    return ops.wkv7(*inputs)[0]


def _fla(*inputs: Tensor) -> Any:
    from fla.ops.rwkv7 import chunk_rwkv7

    return chunk_rwkv7(*inputs, safe_gate=True, lower_bound=-0.61, chunk_size=64)[0]


def _dense(*qkv: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2)


def _attention_steps(tokens: int) -> list[Step]:
    qkv = [torch.randn(1, tokens, 16, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    return _steps(qkv, partial(ops.moba, **CHUNKING), _dense)


def _row(name: str, what: str, steps: list[Step], floor: float, bar: float, memory: int | None) -> None:
    figures = [(milliseconds(step), peak_mib(step)) for step in steps]
    met = figures[0][0] <= bar and figures[0][1] <= (memory or torch.inf)
    cells = [*(f"{time:.2f} ms, {peak:,.0f} MiB" for time, peak in figures), ""][:2]
    print_cells(
        [name, what, *cells, f"{floor} ms", verdict(f"{bar} ms" + (f", {memory:,} MiB" if memory else ""), met)]
    )


def wkv(name: str, fla: bool) -> Step:
    shape, *limits = WKV[name]
    steps = _steps(wkv_inputs(*shape), *[_wkv, _fla][: 1 + fla])
    for peer in steps[1:]:
        for ours, theirs in zip(steps[0](), peer(), strict=True):
            assert (ours - theirs).norm() < 0.03 * theirs.norm(), "the peer computes something else"
    _row(name, "WKV-7, {} x {:,} tokens, {} heads".format(*shape), steps, *limits)  # type: ignore[arg-type]
    return steps[0]


def moba() -> Step:
    steps = _attention_steps(65_536)
    ours, dense = (step()[0][:, :2048] for step in steps)  # so far, MoBA drops nothing
    assert (ours - dense).norm() < 0.01 * dense.norm(), "the peer computes something else"
    _row("R3", "MoBA, 65,536 tokens, 16 heads", steps, 3.8, 14, 1600)
    return steps[0]


def print_growth() -> None:
    print("\nOne sequence, 16 heads of 64, forward and backward\n")
    print_cells(["Tokens", "WKV-7", "MoBA", "Dense attention"])
    print_cells(["---"] * 4)
    for tokens in LENGTHS:
        steps = [*_steps(wkv_inputs(1, tokens, 16), _wkv), *_attention_steps(tokens)]
        print_cells([f"{tokens:,}", *(f"{milliseconds(step):,.2f} ms" for step in steps)])
