"""The PyTorch twins of the time mix's element-wise ops. Activations are `[T, H, N]`, and vectors `[H * N]`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide

DECAY_SCALE = math.exp(-0.5)  # log_w lies between minus this and 0
KEY_EPS = 1e-12  # a key is divided by its length, or by this if that is more


def wkv7_inputs(k: Tensor, w: Tensor, a: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor) -> list[Tensor]:
    """Return the recurrence's log_w, k, a and b, in k's dtype."""
    w0, a0, k_k, k_a = (vector.view(k.shape[1:]) for vector in (w0, a0, k_k, k_a))
    rate = torch.sigmoid(wide(a) + a0)
    unit_key = F.normalize(wide(k) * k_k, dim=-1, eps=KEY_EPS)
    log_w = -DECAY_SCALE * torch.sigmoid(wide(w) + w0)
    scaled_key = k * (1 + (rate - 1) * k_a)
    return [result.to(k.dtype) for result in (log_w, scaled_key, -unit_key, unit_key * rate)]


def value_residual(v: Tensor, v_first: Tensor, gate: Tensor, v0: Tensor) -> Tensor:
    """Return `v + (v_first - v) * sigmoid(v0 + gate)`, in v's dtype."""
    difference = v_first - wide(v)
    mix = torch.sigmoid(wide(gate) + v0.view(v.shape[1:]))
    return (v + difference * mix).to(v.dtype)


def wkv7_output(
    y: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, weight: Tensor, bias: Tensor, r_k: Tensor, eps: float
) -> Tensor:
    """Return `(group_norm(y) + sum(r * k * r_k) * v) * g`, in y's dtype."""
    weight, bias, r_k = (vector.view(y.shape[1:]) for vector in (weight, bias, r_k))
    bonus = (wide(r) * k * r_k).sum(-1, keepdim=True) * v
    normed = F.layer_norm(wide(y), y.shape[2:], eps=eps) * weight + bias
    return ((normed + bonus) * g).to(y.dtype)
