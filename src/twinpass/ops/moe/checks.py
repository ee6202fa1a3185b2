"""Checks of the arguments of the MoE ops. Each raises a `ValueError` that names the argument."""

import math

import torch
from torch import Tensor

from ..runtime.backend import expect, expect_floats
from .types import ExpertLora, Factors

MAX_EXPERTS = 4096  # a kernel holds one number for each expert in registers


def check_route(logits: Tensor, k: int) -> None:
    """Check that the logits are floats `[T, E]`, and that k is from 1 to E."""
    if logits.ndim != 2 or not logits.is_floating_point() or not 1 <= logits.shape[1] <= MAX_EXPERTS:
        actual = f"{logits.dtype} {list(logits.shape)}"
        raise ValueError(f"logits must be floats [tokens, experts] with 1 to {MAX_EXPERTS} experts, not {actual}")
    if type(k) is not int or not 1 <= k <= logits.shape[1]:
        raise ValueError(f"k must be an integer from 1 to the {logits.shape[1]} experts, not {k!r}")


def check_experts(x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
    """Check that the tensors of `moe_experts` agree in their shapes, dtypes and device."""
    if x.ndim != 2 or not x.is_floating_point():
        raise ValueError(f"x must be floats [tokens, hidden], not {x.dtype} {list(x.shape)}")
    if down.ndim != 3 or 0 in down.shape or down.shape[0] > MAX_EXPERTS:
        raise ValueError(f"down must be [E, hidden, intermediate] with E up to {MAX_EXPERTS}, not {list(down.shape)}")
    tokens, hidden_size = x.shape
    experts, _, intermediate_size = down.shape
    expect("down", down, (experts, hidden_size, intermediate_size), x, x.dtype)
    expect("gate_up", gate_up, (experts, 2 * intermediate_size, hidden_size), x, x.dtype)
    if topk_ids.ndim != 2 or topk_ids.shape[1] < 1 or topk_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"topk_ids must be int32 or int64 [tokens, k], not {topk_ids.dtype} {list(topk_ids.shape)}")
    expect("topk_ids", topk_ids, (tokens, topk_ids.shape[1]), x, None)
    expect_floats("topk_weights", topk_weights, topk_ids.shape, x)


def check_lora(lora: ExpertLora, x: Tensor, down: Tensor) -> None:
    """Check that each adapter fits the tokens `x[T, H]` and the experts, whose sizes `down[E, H, I]` gives."""
    if not isinstance(lora, ExpertLora):
        raise ValueError(f"lora must be an ops.ExpertLora, not {type(lora).__name__}")
    experts, hidden_size, intermediate_size = down.shape
    _check_factors("gate", lora.gate, x, experts, inputs=hidden_size, outputs=intermediate_size)
    _check_factors("up", lora.up, x, experts, inputs=hidden_size, outputs=intermediate_size)
    _check_factors("down", lora.down, x, experts, inputs=intermediate_size, outputs=hidden_size)
    _check_factors("gate_up", lora.gate_up, x, experts, inputs=hidden_size, outputs=2 * intermediate_size)


def _check_factors(name: str, factors: Factors | None, x: Tensor, experts: int, inputs: int, outputs: int) -> None:
    """Check the adapter `lora.<name>`, if there is one, of a weight `[experts, outputs, inputs]`."""
    if factors is None:
        return
    if not isinstance(factors, Factors) or factors.a.ndim != 3 or factors.a.shape[1] < 1:
        raise ValueError(f"lora.{name} must be an ops.Factors whose a is [{experts}, rank, {inputs}]")
    tokens = x.shape[0]
    rank = factors.a.shape[1]
    expect_floats(f"lora.{name}.a", factors.a, (experts, rank, inputs), x)
    expect_floats(f"lora.{name}.b", factors.b, (experts, outputs, rank), x)
    expect(f"lora.{name}.keep", factors.keep, (tokens, inputs), x, torch.bool)
    if isinstance(factors.scale, Tensor):
        expect_floats(f"lora.{name}.scale", factors.scale, (tokens, rank), x)
        if factors.scale.requires_grad:
            raise ValueError(f"lora.{name}.scale gets no gradient; detach it")
    elif not -math.inf < factors.scale < math.inf:
        raise ValueError(f"lora.{name}.scale must be finite, not {factors.scale}")
