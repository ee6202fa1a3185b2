import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide

STRONGEST = math.exp(-0.5)  # of the log decay
KEY_EPS = 1e-12


def inputs(k: Tensor, w: Tensor, a: Tensor, *vectors: Tensor) -> list[Tensor]:
    w0, a0, k_k, k_a = (vector.view(k.shape[1:]) for vector in vectors)
    rate, unit = torch.sigmoid(wide(a) + a0), F.normalize(wide(k) * k_k, dim=-1, eps=KEY_EPS)
    results = -STRONGEST * torch.sigmoid(wide(w) + w0), k * (1 + (rate - 1) * k_a), -unit, unit * rate
    return [result.to(k.dtype) for result in results]


def values(v: Tensor, v_first: Tensor, gate: Tensor, v0: Tensor) -> Tensor:
    return (v + (v_first - wide(v)) * torch.sigmoid(wide(gate) + v0.view(v.shape[1:]))).to(v.dtype)


def output(y: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, *vectors: Tensor, eps: float) -> Tensor:
    weight, bias, r_k = (vector.view(y.shape[1:]) for vector in vectors)
    bonus = (wide(r) * k * r_k).sum(-1, keepdim=True) * v
    return ((F.layer_norm(wide(y), y.shape[2:], eps=eps) * weight + bias + bonus) * g).to(y.dtype)
