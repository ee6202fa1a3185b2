"""The twins of the mHC kernels, in plain PyTorch. They compute in at least fp32, even under autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..runtime.backend import wide
from .arguments import MHCSettings, MHCWeights


def coeffs(x: Tensor, gates: MHCWeights, settings: MHCSettings) -> tuple[Tensor, Tensor, Tensor]:
    """Return `h_pre[..., n]`, `h_post[..., n]` and `h_res[..., n, n]` for the streams `x[..., n, C]`."""
    n = x.shape[-2]
    flat = wide(x).flatten(-2)
    phi, b, alpha_pre, alpha_post, alpha_res = (weight.to(flat.dtype) for weight in gates)
    with _no_autocast(x):
        mix = (flat @ phi) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + settings.rms_eps)
    alpha = torch.cat([alpha_pre.expand(n), alpha_post.expand(n), alpha_res.expand(n * n)])
    pre_logits, post_logits, res_logits = (alpha * mix + b).split([n, n, n * n], -1)

    h_res = _sinkhorn(res_logits.unflatten(-1, (n, n)), settings.tmax, settings.sinkhorn_eps)
    h_pre = pre_logits.sigmoid() + settings.pre_eps
    h_post = settings.post_mult * post_logits.sigmoid()
    if settings.transpose:
        h_res = h_res.mT
    return h_pre, h_post, h_res


def pre(x: Tensor, h_pre: Tensor) -> Tensor:
    """Return the sum `[..., C]` of the streams `x[..., n, C]`, weighted by `h_pre[..., n]`."""
    return (h_pre[..., None] * wide(x)).sum(-2).to(x.dtype)


def post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    """Return the new streams `[..., n, C]`: x mixed by `h_res[..., n, n]`, plus `h_post[..., n] * f_out[..., C]`."""
    streams = wide(x)
    with _no_autocast(x):
        mixed = h_res.to(streams.dtype) @ streams
    return (mixed + h_post[..., None] * wide(f_out)[..., None, :]).to(x.dtype)


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """Make `exp(logits[..., n, n])` nearly doubly stochastic, by normalising its rows and its columns in turn."""
    matrix = logits.softmax(-1) + eps  # the softmax normalises the rows for the first iteration
    matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    for _ in range(iterations - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    return matrix


def _no_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Return a context that turns autocast off on x's device. The meta device has no autocast."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
