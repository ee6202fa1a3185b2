"""WKV-7 and MoBA as their definitions read, and inputs like a model's."""

import torch
import torch.nn.functional as F

STRONGEST_LOG_DECAY = -0.606531  # -exp(-0.5), the limit of RWKV-7's log_w


def recurrence(r, log_w, k, v, a, b, state):
    """Run WKV-7 token by token on `[B, T, H, N]`, from `state[B, H, N, N]`. Return y and the final state."""
    y_by_token = []
    for token in range(r.shape[1]):
        erased = (state @ a[:, token, :, :, None]) * b[:, token, :, None]
        written = v[:, token, :, :, None] * k[:, token, :, None]
        state = state * log_w[:, token, :, None].exp() + erased + written
        y_by_token.append((state @ r[:, token, :, :, None])[..., 0])
    return torch.stack(y_by_token, 1), state


def wkv_inputs(*shape, device="cpu", dtype=torch.float32):
    """Return r, log_w, k, v, a and b of this shape. As in a model, a and b erase a part of what a unit key holds."""
    r, w, k, v, erased_key, rate = torch.randn(6, *shape, device=device)
    erased_key = F.normalize(erased_key, dim=-1)
    log_w = STRONGEST_LOG_DECAY * w.sigmoid()
    return [tensor.to(dtype) for tensor in (r, log_w, k, v, -erased_key, erased_key * rate.sigmoid())]


def masked_attention(q, k, v, chunk_size, past_chunks, last_queries=None):
    """Return dense attention of `[T, H, D]`, or of its last queries, under the mask that MoBA's routing stands for."""
    if last_queries:
        q = q[-last_queries:]
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    key_positions = torch.arange(k.shape[1], device=q.device)
    query_positions = key_positions[-q.shape[1] :, None]
    key_chunks = key_positions // chunk_size
    query_chunks = query_positions // chunk_size

    means = torch.stack([chunk.mean(1) for chunk in k.split(chunk_size, 1)], 1)
    is_earlier = torch.arange(means.shape[1], device=q.device) < query_chunks
    scores = (q @ means.mT).masked_fill(~is_earlier, -torch.inf)
    ranks = scores.argsort(dim=2, descending=True, stable=True).argsort(2)
    is_picked = (ranks < past_chunks) & is_earlier

    in_current_chunk = (key_chunks == query_chunks) & (key_positions <= query_positions)
    visible = is_picked[:, :, key_chunks] | in_current_chunk
    return F.scaled_dot_product_attention(q, k, v, visible).transpose(0, 1)


def moba_inputs(tokens, heads, dim, device="cpu", dtype=torch.float32):
    """Return q, k and v `[1, tokens, heads, dim]`.

    q and k are multiples of 1/8, so with a power of two as the chunk size every dtype routes alike, ties too.
    """
    q, k, v = torch.randn(3, 1, tokens, heads, dim, device=device)
    return [tensor.to(dtype) for tensor in ((q * 8).round() / 8, (k * 8).round() / 8, v)]
