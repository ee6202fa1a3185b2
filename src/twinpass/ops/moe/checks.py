"""Checks of the arguments of the MoE ops."""

import math

import torch
from torch import Tensor

from ..runtime.backend import expect, expect_floats
from .types import ExpertLora, Factors

MAX_EXPERTS = 4096  # a kernel holds one number for each in registers


def check_route(logits: Tensor, k: int) -> None:
    if logits.ndim != 2 or not logits.is_floating_point() or not 1 <= logits.shape[1] <= MAX_EXPERTS:
        found = f"{logits.dtype} {list(logits.shape)}"
        raise ValueError(f"logits must be floats [tokens, experts] with 1 to {MAX_EXPERTS} experts, not {found}")
    if type(k) is not int or not 1 <= k <= logits.shape[1]:
        raise ValueError(f"k must be an integer from 1 to the {logits.shape[1]} experts, not {k!r}")


def check_experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> None:
    if x.ndim != 2 or not x.is_floating_point():
        raise ValueError(f"x must be floats [tokens, hidden], not {x.dtype} {list(x.shape)}")
    if down.ndim != 3 or 0 in down.shape or down.shape[0] > MAX_EXPERTS:
        raise ValueError(f"down must be [E, hidden, intermediate] with E up to {MAX_EXPERTS}, not {list(down.shape)}")
    (tokens, hidden), (count, _, inner) = x.shape, down.shape
    expect("down", down, (count, hidden, inner), x, x.dtype)
    expect("gate_up", gate_up, (count, 2 * inner, hidden), x, x.dtype)
    if ids.ndim != 2 or ids.shape[1] < 1 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"topk_ids must be int32 or int64 [tokens, k], not {ids.dtype} {list(ids.shape)}")
    expect("topk_ids", ids, (tokens, ids.shape[1]), x, None)
    expect_floats("topk_weights", weights, ids.shape, x)


def check_lora(lora: ExpertLora, x: Tensor, down: Tensor) -> None:
    if not isinstance(lora, ExpertLora):
        raise ValueError(f"lora must be an ops.ExpertLora, not {type(lora).__name__}")
    count, hidden, inner = down.shape
    shapes = (inner, hidden), (inner, hidden), (hidden, inner), (2 * inner, hidden)
    for name, own, (outputs, inputs) in zip(lora._fields, lora, shapes, strict=True):
        if own is None:
            continue
        if not isinstance(own, Factors) or own.a.ndim != 3 or own.a.shape[1] < 1:
            raise ValueError(f"lora.{name} must be an ops.Factors whose a is [{count}, rank, {inputs}]")
        rank = own.a.shape[1]
        expect_floats(f"lora.{name}.a", own.a, (count, rank, inputs), x)
        expect_floats(f"lora.{name}.b", own.b, (count, outputs, rank), x)
        expect(f"lora.{name}.keep", own.keep, (x.shape[0], inputs), x, torch.bool)
        if isinstance(own.scale, Tensor):
            expect_floats(f"lora.{name}.scale", own.scale, (x.shape[0], rank), x)
            if own.scale.requires_grad:
                raise ValueError(f"lora.{name}.scale gets no gradient; detach it")
        elif not -math.inf < own.scale < math.inf:
            raise ValueError(f"lora.{name}.scale must be finite, not {own.scale}")
