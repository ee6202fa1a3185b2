import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import PagedBatch


def paged_attention(q: Tensor, cache: Tensor, batch: PagedBatch, scale: float) -> Tensor:
    dim = q.shape[2]
    out = torch.empty_like(q)
    for rows, keys, visible in batch.groups:
        k, v = (half.view(-1, dim).index_select(0, keys.flatten()).view(*keys.shape, dim) for half in cache)
        y = F.scaled_dot_product_attention(q[rows].transpose(1, 2), k, v, visible, scale=scale, enable_gqa=True)
        out[rows] = y.transpose(1, 2)
    return out
