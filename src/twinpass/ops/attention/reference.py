import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide
from .batch import PagedBatch, Partial, WindowBatch

AT_ONCE = 1 << 22  # scores


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], scale: float | None, dropout: float = 0.0
) -> Tensor:
    def attend(batch: int, *qkv: Tensor) -> Tensor:
        q, k, v = (x.unflatten(0, (batch, len(x) // batch)).transpose(1, 2) for x in qkv)
        if q.is_cuda and q.dtype.itemsize > 2:
            # Torch's only fp32 kernel that does not store the scores takes no grouped heads.
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        y = F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=q.shape != k.shape)
        return y.transpose(1, 2).flatten(0, 1)

    if len(set(lengths)) == 1:
        return attend(len(lengths), q, k, v)
    return torch.cat([attend(1, *qkv) for qkv in zip(*(x.split(list(lengths)) for x in (q, k, v)), strict=True)])


def paged_attention(q: Tensor, cache: Tensor, batch: PagedBatch, scale: float) -> Tensor:
    dim = q.shape[2]
    out = torch.empty_like(q)
    for rows, keys, visible in batch.groups:
        k, v = (half.view(-1, dim).index_select(0, keys.flatten()).view(*keys.shape, dim) for half in cache)
        y = F.scaled_dot_product_attention(q[rows].transpose(1, 2), k, v, visible, scale=scale, enable_gqa=True)
        out[rows] = y.transpose(1, 2)
    return out


def partial_attention(q: Tensor, cache: Tensor, batch: WindowBatch, so_far: Partial, scale: float) -> None:
    for row, count, position, keys, pages in batch.windows:
        k, v = wide(cache[:, torch.from_numpy(pages).long()]).transpose(1, 2).flatten(2, 3)[:, :, :keys]
        step = max(AT_ONCE // (q.shape[1] * keys), 1)
        for first in range(0, count, step):
            rows = slice(row + first, row + min(first + step, count))
            own = wide(q[rows]).unflatten(1, (len(k), -1)) * (scale * math.log2(math.e))
            seen = min(keys, position + first + len(own))
            score = torch.einsum("thgd,hkd->htgk", own, k[:, :seen])
            late = torch.ones(len(own), seen, dtype=torch.bool, device=q.device).triu(position + first + 1)
            top = score.masked_fill_(late[:, None], -torch.inf).amax(3, keepdim=True)
            p = score.sub_(top).exp2_()
            y = torch.einsum("htgk,hkd->thgd", p, v[:, :seen]).flatten(1, 2)
            top, total = (x.transpose(0, 1).flatten(1, 2) for x in (top, p.sum(3, keepdim=True)))
            sums = torch.logaddexp2(before := so_far.sums[rows, :, None], top + total.log2())
            so_far.out[rows] = so_far.out[rows] * (before - sums).exp2() + y * (top - sums).exp2()
            so_far.sums[rows] = sums[:, :, 0]
