"""Tensors as the kernels take them."""

import torch
from torch import Tensor

from .types import MHCWeights


def flatten_tokens(tensor: Tensor, kept: int) -> Tensor:
    """Contiguous, with all but the last `kept` dimensions merged into one."""
    return (tensor if tensor.ndim == kept + 1 else tensor.reshape(-1, *tensor.shape[-kept:])).contiguous()


def for_kernels(gates: MHCWeights) -> MHCWeights:
    phi, b, alpha_pre, alpha_post, alpha_res = gates
    phi = phi.to(torch.float32) if phi.dtype == torch.float64 else phi
    if alpha_pre.dtype != alpha_post.dtype:  # a kernel chooses between their addresses
        alpha_pre, alpha_post = alpha_pre.to(torch.float32), alpha_post.to(torch.float32)
    return MHCWeights(phi.contiguous(), b.contiguous(), alpha_pre, alpha_post, alpha_res)
