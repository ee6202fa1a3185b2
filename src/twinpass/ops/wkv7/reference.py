import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import wide
from .batch import StateBatch

CHUNK = 32
RANGE = 40.0  # of the decay's logarithm within a chunk, whose exponential scales the keys up


def wkv7(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """r, log_w, k, v, a and b, each `[B, T, H, N]`, a chunk at a time. `u` is the old state times a."""
    length, strongest = inputs[0].shape[1], max(map(abs, inputs[1].detach().aminmax())) if inputs[1].numel() else 0
    size = max(min(CHUNK, length, 1 + int(RANGE / max(1.0, float(strongest)))), 1)
    r, log_w, k, v, a, b = (
        F.pad(x.to(state.dtype), (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)
        for x in inputs
    )  # [chunks, B, H, size, N]
    first, since = log_w[..., :1, :].exp(), F.pad(log_w[..., 1:, :], (0, 0, 1, 0)).cumsum(-2)
    decay, keys = since.exp(), torch.cat([b, k], -2)
    r, undone = r * decay, (-since).exp().repeat(1, 1, 1, 2, 1)
    ab, ak = ((a * F.pad(decay[..., :-1, :], (0, 0, 1, 0))) @ (keys * undone).mT).split(size, -1)
    rb, rk = (r @ (keys * undone).mT).split(size, -1)
    a = a * F.pad(first * decay[..., :-1, :], (0, 0, 1, 0), value=1.0)
    solved = torch.linalg.solve_triangular(
        -ab.tril(-1), torch.cat([a, ak.tril(-1) @ v], -1), upper=False, unitriangular=True
    )
    last = decay[..., -1:, :]
    steps = *solved.chunk(2, -1), r * first, rb.tril(), rk.tril() @ v, v, keys * (undone * last), first * last
    ys = []
    for a, u, r, rb, y, v, keys, kept in zip(*(x.unbind() for x in steps), strict=True):
        u = u + a @ state.mT
        ys.append(y + r @ state.mT + rb @ u)
        state = state * kept + torch.cat([u, v], -2).mT @ keys
    y = torch.cat(ys, 2).transpose(1, 2)[:, :length] if ys else inputs[0] * 0
    return y.to(inputs[0].dtype), state


def packed(inputs: list[Tensor], states: Tensor | None, batch: StateBatch) -> tuple[Tensor, list[Tensor]]:
    """For inputs `[T, H, N]`. The final states are those of each of the batch's groups."""
    r, ys, finals = inputs[0], [], []
    for rows, slots, fresh in batch.groups:
        zeros = wide(r.new_zeros(len(rows), *r.shape[1:], r.shape[2]))
        state = zeros if states is None else torch.where(fresh[:, None, None, None], zeros, states[slots])
        with torch.autocast(r.device.type, enabled=False):
            y, final = wkv7([x[rows] for x in inputs], state)
        ys.append(y.flatten(0, 1))
        finals.append(final)
    order = torch.cat([group.rows.flatten() for group in batch.groups]).argsort()
    return torch.cat(ys)[order], finals
