"""RWKV-7's two sublayers, RWKV-X's attention, and the block that holds them, under their authors' names."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import ops
from .hooks import is_unmodified
from .linear import Linear
from .norm import LayerNorm
from .residual import ResidualStream, add_branch
from .sequences import ChunkState, Sequences, ShiftState, WkvState


@dataclass
class FirstValues:
    """One pass's `v_first`. The first RWKV block leaves it here for the later ones."""

    value: Tensor | None = None


def _vector(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class TimeMix(nn.Module):
    """On `[T, hidden]`. `ranks` are those of w, a, v and g. The model's first has no v gate, and None as its rank."""

    def __init__(
        self, state: WkvState, ranks: tuple[int, int, int | None, int], eps: float, *, backend: str = "auto"
    ) -> None:
        super().__init__()
        hidden = state.heads * state.dim
        self.state, self.backend, self.is_first = state, backend, ranks[2] is None
        self.shift = ShiftState(2 * state.layer, hidden)
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (_vector(hidden) for _ in range(6))
        self.w0, self.a0, self.k_k, self.k_a = (_vector(hidden) for _ in range(4))
        self.r_k = _vector(state.heads, state.dim)

        def factors(rank: int) -> tuple[Linear, Linear]:
            return Linear(hidden, rank, backend=backend), Linear(rank, hidden, backend=backend)

        self.receptance, self.key, self.value = (Linear(hidden, hidden, backend=backend) for _ in range(3))
        (self.w1, self.w2), (self.a1, self.a2), (self.g1, self.g2) = map(factors, (ranks[0], ranks[1], ranks[3]))
        if ranks[2] is not None:
            self.v0, (self.v1, self.v2) = _vector(hidden), factors(ranks[2])
        self.ln_x = nn.GroupNorm(state.heads, hidden, eps)
        self.output = Linear(hidden, hidden, backend=backend)

    def state_specs(self) -> tuple[WkvState, ShiftState]:
        """Declare the two states that this layer keeps between tokens."""
        return self.state, self.shift

    def forward(self, h: Tensor, seqs: Sequences, first: FirstValues) -> Tensor:
        mixes = self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g
        m_r, m_w, m_k, m_v, m_a, m_g = seqs.shift(self.shift, h, mixes)
        projected = self.receptance(m_r), self.key(m_k), self.value(m_v)
        gates = self.w2(self.w1(m_w).tanh()), self.a2(self.a1(m_a)), self.g2(self.g1(m_g).sigmoid())
        r, k, v, w, a, g = (x.view(-1, *self.r_k.shape) for x in (*projected, *gates))
        if self.is_first:
            first.value = v
        elif first.value is None:
            raise ValueError("this block needs the values of the model's first RWKV block, which has not run")
        else:
            v = ops.value_residual(v, first.value, self.v2(self.v1(m_v)).view(v.shape), self.v0, backend=self.backend)
        log_w, k, a, b = ops.wkv7_inputs(k, w, a, self.w0, self.a0, self.k_k, self.k_a, backend=self.backend)
        y, norm = seqs.recur(self.state, [r, log_w, k, v, a, b]), self.ln_x
        if is_unmodified(norm, nn.GroupNorm):
            y = ops.wkv7_output(
                y, r, k, v, g, norm.weight, norm.bias, self.r_k.flatten(), norm.eps, backend=self.backend
            )
        else:
            y = (norm(y.flatten(1)).view(y.shape) + (r * k * self.r_k).sum(2, keepdim=True) * v) * g
        return self.output(y.flatten(1))


class ChannelMix(nn.Module):
    def __init__(self, layer: int, hidden: int, intermediate: int, *, backend: str = "auto") -> None:
        super().__init__()
        self.state, self.backend = ShiftState(2 * layer + 1, hidden), backend
        self.x_k = _vector(hidden)
        self.key = Linear(hidden, intermediate, backend=backend)
        self.value = Linear(intermediate, hidden, backend=backend)

    def forward(self, h: Tensor, seqs: Sequences) -> Tensor:
        mixed = seqs.shift(self.state, h, (self.x_k,))[0]
        return self.value(ops.squared_relu(self.key(mixed), backend=self.backend))


class ChunkAttention(nn.Module):
    """MoBA on `[T, hidden]`, with no positions of its own."""

    def __init__(self, state: ChunkState, *, backend: str = "auto") -> None:
        super().__init__()
        self.state, hidden = state, state.heads * state.dim
        self.receptance, self.key, self.value, self.output = (Linear(hidden, hidden, backend=backend) for _ in range(4))

    def forward(self, h: Tensor, seqs: Sequences, first: FirstValues) -> Tensor:
        q, k, v = (own(h).view(-1, self.state.heads, self.state.dim) for own in (self.receptance, self.key, self.value))
        return self.output(seqs.attend_chunks(self.state, q, k, v).flatten(1))


class RwkvBlock(nn.Module):
    """With `normalises_input`, the stream itself goes through `ln0` first."""

    def __init__(
        self, att: nn.Module, ffn: nn.Module, hidden: int, eps: float, *, bias: bool = True,
        normalises_input: bool = False, backend: str = "auto",
    ) -> None:  # fmt: skip
        super().__init__()
        self.ln0 = LayerNorm(hidden, eps, bias=bias, backend=backend) if normalises_input else None
        self.ln1, self.att = LayerNorm(hidden, eps, bias=bias, backend=backend), att
        self.ln2, self.ffn = LayerNorm(hidden, eps, bias=bias, backend=backend), ffn

    def forward(self, x: Tensor, seqs: Sequences, first: FirstValues) -> Tensor:
        return self.advance(ResidualStream(x), seqs, first)[1].total()

    def advance(self, stream: ResidualStream, seqs: Sequences, first: FirstValues) -> tuple[Tensor, ResidualStream]:
        """As `Block.advance`."""
        entered = None
        if self.ln0 is not None:
            entered = stream.total()
            stream = ResidualStream(self.ln0(entered))
        mixed = add_branch(stream, self.ln1, self.att, seqs, first)
        return mixed.base if entered is None else entered, add_branch(mixed, self.ln2, self.ffn, seqs)
