"""Bringing the arguments of the mHC ops into the shapes, strides and dtypes that the kernels take."""

import torch
from torch import Tensor

from .types import MHCWeights


def flatten_tokens(tensor: Tensor, kept: int) -> Tensor:
    """Return the tensor contiguous, with all but its last `kept` dimensions merged into one of tokens."""
    if tensor.ndim != kept + 1:
        tensor = tensor.reshape(-1, *tensor.shape[-kept:])
    return tensor.contiguous()


def gates_for_kernels(gates: MHCWeights) -> MHCWeights:
    """Return the weights contiguous, and in dtypes that the kernels can read."""
    phi, b, alpha_pre, alpha_post, alpha_res = gates
    if phi.dtype == torch.float64:
        phi = phi.to(torch.float32)
    if alpha_pre.dtype != alpha_post.dtype:  # a kernel selects between their pointers, which must be of one type
        alpha_pre = alpha_pre.to(torch.float32)
        alpha_post = alpha_post.to(torch.float32)
    return MHCWeights(phi.contiguous(), b.contiguous(), alpha_pre, alpha_post, alpha_res)
