from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..runtime.backend import wide
from .types import MHCSettings, MHCWeights


def coeffs(x: Tensor, gates: MHCWeights, settings: MHCSettings) -> tuple[Tensor, Tensor, Tensor]:
    n, flat, e = x.shape[-2], wide(x).flatten(-2), settings.sinkhorn_eps
    phi, b, *alphas = (tensor.to(flat.dtype) for tensor in gates)
    with _no_autocast(x):
        mix = (flat @ phi) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + settings.rms_eps)
    widths = [n, n, n * n]
    alpha = torch.cat([alpha.expand(width) for alpha, width in zip(alphas, widths, strict=True)])
    pre, post, res = (alpha * mix + b).split(widths, -1)
    res = res.unflatten(-1, (n, n)).softmax(-1) + e
    res = res / (res.sum(-2, keepdim=True) + e)
    for _ in range(settings.tmax - 1):
        res = res / (res.sum(-1, keepdim=True) + e)
        res = res / (res.sum(-2, keepdim=True) + e)
    return pre.sigmoid() + settings.pre_eps, settings.post_mult * post.sigmoid(), res.mT if settings.transpose else res


def pre(x: Tensor, h_pre: Tensor) -> Tensor:
    return (h_pre[..., None] * wide(x)).sum(-2).to(x.dtype)


def post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    streams = wide(x)
    with _no_autocast(x):
        mixed = h_res.to(streams.dtype) @ streams
    return (mixed + h_post[..., None] * wide(f_out)[..., None, :]).to(x.dtype)


def _no_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
