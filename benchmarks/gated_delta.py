"""The gated delta rule against that of flash-linear-attention (fla)."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor
from typer import Option

from twinpass import ops
from twinpass.ops.gated_delta.layout import DeltaHeads

from .report import MarkdownTable, print_machine, require_gpu
from .timing import TimedStep, assert_agrees, milliseconds, peak_mib, print_profiles

HEADS = DeltaHeads(key_heads=16, value_heads=32, key_dim=128, value_dim=128)  # those of Qwen3.5-9B


def gated_delta(
    batch: Annotated[int, Option(min=1, help="The number of sequences.")] = 8,
    tokens: Annotated[int, Option(min=1, help="The length of each.")] = 4096,
    profile: Annotated[bool, Option(help="Also print our time by kernel.")] = False,
) -> None:
    """Measure `ops.gated_delta_rule` against fla, with the L2 norm of queries and keys."""
    require_gpu()
    print_machine(["flash-linear-attention"])
    torch.manual_seed(0)
    inputs = delta_inputs(batch, tokens)
    table = MarkdownTable(f"{batch} x {tokens:,} tokens", "twinpass", "fla", "Our speed")

    def add_row(passes: str, our_step: TimedStep, fla_step: TimedStep) -> None:
        for ours, peers in zip(our_step(), fla_step(), strict=True):
            assert_agrees(ours, peers, tolerance=0.03)
        our_ms, fla_ms = milliseconds(our_step), milliseconds(fla_step)
        table.add_row(passes, _cell(our_ms, our_step), _cell(fla_ms, fla_step), f"{fla_ms / our_ms:.2f}x")

    add_row("forward", partial(our_rule, *inputs), partial(fla_rule, *inputs))
    grad_output = torch.randn_like(inputs[2])
    our_step, fla_step = (partial(both_passes, rule, inputs, grad_output) for rule in (our_rule, fla_rule))
    try:
        add_row("forward and backward", our_step, fla_step)
    except RuntimeError as error:
        if "produces incorrect results" not in str(error):  # as fla says on Hopper under Triton 3.4 to 3.7.0
            raise
        _check_against_twin(inputs, grad_output, our_step())
        table.add_row("forward and backward", _cell(milliseconds(our_step), our_step), "refuses this Triton")
    if profile:
        print_profiles({"forward and backward": our_step})


def delta_inputs(batch: int, tokens: int) -> list[Tensor]:
    """Draw q, k and v in bf16, and g and beta in fp32. The heads' decays range from slow to nearly total."""
    q, k = torch.randn(2, batch, tokens, HEADS.key_heads, HEADS.key_dim, device="cuda", dtype=torch.bfloat16)
    v = torch.randn(batch, tokens, HEADS.value_heads, HEADS.value_dim, device="cuda", dtype=torch.bfloat16)
    a, b = torch.randn(2, batch, tokens, HEADS.value_heads, device="cuda")
    rates = torch.logspace(-3, 1, HEADS.value_heads, device="cuda")
    return [q, k, v, -rates * F.softplus(a), b.sigmoid()]


def both_passes(
    rule: Callable[..., tuple[Tensor, Tensor]], inputs: list[Tensor], grad_output: Tensor
) -> tuple[Tensor, ...]:
    """Return the rule's output, and then the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output, _ = rule(*leaves)
    return output, *torch.autograd.grad(output, leaves, grad_output)


def our_rule(*inputs: Tensor, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Return the outputs and the final states."""
    return ops.gated_delta_rule(*inputs, qk_l2norm=True, backend=backend)


def fla_rule(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same from fla's chunked kernels, which take the key heads without repeating them."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*inputs, output_final_state=True, use_qk_l2norm_in_kernel=True)


def _check_against_twin(inputs: list[Tensor], grad_output: Tensor, results: tuple[Tensor, ...]) -> None:
    """Check the output and gradients of the first sequence against our twin's."""
    expected = both_passes(partial(our_rule, backend="torch"), [tensor[:1] for tensor in inputs], grad_output[:1])
    for ours, twins in zip(results, expected, strict=True):
        assert_agrees(ours[:1], twins, tolerance=0.03)


def _cell(step_ms: float, step: TimedStep) -> str:
    """Return a step's time and peak memory as a table cell."""
    return f"{step_ms:.2f} ms, {peak_mib(step):,.0f} MiB"
