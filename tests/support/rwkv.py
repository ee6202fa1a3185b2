"""WKV-7 and MoBA as their definitions read, and inputs like a model's."""

import torch
import torch.nn.functional as F


def recurrence(r, log_w, k, v, a, b, state):
    ys = []
    for t in range(r.shape[1]):
        erased = (state @ a[:, t, :, :, None]) * b[:, t, :, None]
        state = state * log_w[:, t, :, None].exp() + erased + v[:, t, :, :, None] * k[:, t, :, None]
        ys.append((state @ r[:, t, :, :, None])[..., 0])
    return torch.stack(ys, 1), state


def wkv_inputs(*shape, device="cpu", dtype=torch.float32):
    r, w, k, v, key, rate = torch.randn(6, *shape, device=device)
    key = F.normalize(key, dim=-1)
    return [x.to(dtype) for x in (r, -0.606531 * w.sigmoid(), k, v, -key, key * rate.sigmoid())]


def masked_attention(q, k, v, size, past, last=None):
    """Dense attention of `[T, H, N]`, or of its last queries, under the mask that MoBA's routing stands for."""
    q, k, v = (x.transpose(0, 1) for x in (q[-(last or len(q)) :], k, v))
    keys = torch.arange(k.shape[1], device=q.device)
    queries, means = keys[-q.shape[1] :, None], torch.stack([chunk.mean(1) for chunk in k.split(size, 1)], 1)
    earlier = keys[: means.shape[1]] < queries // size
    ranks = (q @ means.mT).masked_fill(~earlier, -torch.inf).argsort(dim=2, descending=True, stable=True).argsort(2)
    visible = ((ranks < past) & earlier)[:, :, keys // size] | ((keys // size == queries // size) & (keys <= queries))
    return F.scaled_dot_product_attention(q, k, v, visible).transpose(0, 1)


def moba_inputs(tokens, heads, dim, device="cpu", dtype=torch.float32):
    """q and k are multiples of 1/8, so with a power of two as the chunk size every dtype routes alike, ties too."""
    q, k, v = torch.randn(3, 1, tokens, heads, dim, device=device)
    return [x.to(dtype) for x in ((q * 8).round() / 8, (k * 8).round() / 8, v)]
