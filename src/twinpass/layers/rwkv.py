"""RWKV-7's two sublayers, RWKV-X's attention, and the block that holds them.

Modules and parameters have the names that RWKV's authors gave them. Their letters stand for the receptance r, which
acts as a query, the decay w, the key k, the value v, the in-context learning rate a, and the output gate g.
"""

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
    """Carries RWKV's `v_first` through one forward pass, from the first time mix to all later ones."""

    value: Tensor | None = None  # [T, heads, D]


def _zero_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def _low_rank_pair(hidden: int, rank: int, backend: str) -> tuple[Linear, Linear]:
    """Return a projection from `hidden` down to `rank`, and one back up."""
    return Linear(hidden, rank, backend=backend), Linear(rank, hidden, backend=backend)


class TimeMix(nn.Module):
    """RWKV-7's recurrent sublayer, which stands where a transformer has attention. It maps `[T, hidden]`.

    `state` gives the number and size of the heads. `ranks` are those of the low-rank projections for w, a, v and g.
    The one for v gates how much of `v_first` is mixed in, so the model's first time mix has None as that rank. `eps`
    belongs to the norm of each head's output.
    """

    def __init__(
        self, state: WkvState, ranks: tuple[int, int, int | None, int], eps: float, *, backend: str = "auto"
    ) -> None:
        super().__init__()
        w_rank, a_rank, v_rank, g_rank = ranks
        hidden = state.heads * state.dim
        self.state = state
        self.shift = ShiftState(2 * state.layer, hidden)
        self.backend = backend
        self.is_first = v_rank is None

        # How much of the previous token goes into the input of each projection.
        self.x_r = _zero_parameter(hidden)
        self.x_w = _zero_parameter(hidden)
        self.x_k = _zero_parameter(hidden)
        self.x_v = _zero_parameter(hidden)
        self.x_a = _zero_parameter(hidden)
        self.x_g = _zero_parameter(hidden)

        self.w0 = _zero_parameter(hidden)  # the bias of the decay
        self.a0 = _zero_parameter(hidden)  # the bias of the in-context learning rate
        self.k_k = _zero_parameter(hidden)  # scales k into the key that is removed from the state
        self.k_a = _zero_parameter(hidden)  # how far that rate scales the key that is added to the state
        self.r_k = _zero_parameter(state.heads, state.dim)  # weighs the bonus for the token's own value

        self.receptance = Linear(hidden, hidden, backend=backend)
        self.key = Linear(hidden, hidden, backend=backend)
        self.value = Linear(hidden, hidden, backend=backend)
        self.w1, self.w2 = _low_rank_pair(hidden, w_rank, backend)
        self.a1, self.a2 = _low_rank_pair(hidden, a_rank, backend)
        self.g1, self.g2 = _low_rank_pair(hidden, g_rank, backend)
        if v_rank is not None:
            self.v0 = _zero_parameter(hidden)  # the bias of the gate of `v_first`
            self.v1, self.v2 = _low_rank_pair(hidden, v_rank, backend)
        self.ln_x = nn.GroupNorm(state.heads, hidden, eps)
        self.output = Linear(hidden, hidden, backend=backend)

    def state_specs(self) -> tuple[WkvState, ShiftState]:
        """Declare the two states that this layer keeps between tokens."""
        return self.state, self.shift

    def forward(self, h: Tensor, seqs: Sequences, first: FirstValues) -> Tensor:
        """Return the sublayer's output `[T, hidden]` for the normalised hidden states `h[T, hidden]`."""
        mixes = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        mixed_r, mixed_w, mixed_k, mixed_v, mixed_a, mixed_g = seqs.shift(self.shift, h, mixes)

        by_head = (-1, *self.r_k.shape)  # [T, heads, D]
        r = self.receptance(mixed_r).view(by_head)
        k = self.key(mixed_k).view(by_head)
        v = self.value(mixed_v).view(by_head)
        w_logits = self.w2(self.w1(mixed_w).tanh()).view(by_head)
        a_logits = self.a2(self.a1(mixed_a)).view(by_head)
        g = self.g2(self.g1(mixed_g).sigmoid()).view(by_head)

        if self.is_first:
            first.value = v
        elif first.value is None:
            raise ValueError("this block needs the values of the model's first RWKV block, which has not run")
        else:
            v_logits = self.v2(self.v1(mixed_v)).view(v.shape)
            v = ops.value_residual(v, first.value, v_logits, self.v0, backend=self.backend)

        # From here on, a and b are the two vectors of the recurrence's rank-one update of its state.
        log_w, k, a, b = ops.wkv7_inputs(
            k, w_logits, a_logits, w0=self.w0, a0=self.a0, k_k=self.k_k, k_a=self.k_a, backend=self.backend
        )
        y = seqs.recur(self.state, [r, log_w, k, v, a, b])
        return self.output(self._normalise_and_gate(y, r, k, v, g).flatten(1))

    def _normalise_and_gate(self, y: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        """Normalise the recurrence's output y, add the token's bonus, and gate it. All are `[T, heads, D]`."""
        norm = self.ln_x
        if is_unmodified(norm, nn.GroupNorm):
            r_k = self.r_k.flatten()
            return ops.wkv7_output(
                y, r, k, v, g, weight=norm.weight, bias=norm.bias, r_k=r_k, eps=norm.eps, backend=self.backend
            )
        normed = norm(y.flatten(1)).view(y.shape)
        bonus = (r * k * self.r_k).sum(2, keepdim=True) * v
        return (normed + bonus) * g


class ChannelMix(nn.Module):
    """RWKV-7's feed-forward sublayer: a token shift, then an MLP with a squared ReLU. `layer` is its block's number."""

    def __init__(self, layer: int, hidden: int, intermediate: int, *, backend: str = "auto") -> None:
        super().__init__()
        self.state = ShiftState(2 * layer + 1, hidden)
        self.backend = backend
        self.x_k = _zero_parameter(hidden)  # how much of the previous token goes into the input
        self.key = Linear(hidden, intermediate, backend=backend)
        self.value = Linear(intermediate, hidden, backend=backend)

    def state_specs(self) -> tuple[ShiftState]:
        """Declare the previous token's input, which this layer keeps."""
        return (self.state,)

    def forward(self, h: Tensor, seqs: Sequences) -> Tensor:
        """Return the sublayer's output `[T, hidden]` for the normalised hidden states `h[T, hidden]`."""
        (mixed,) = seqs.shift(self.state, h, (self.x_k,))
        return self.value(ops.squared_relu(self.key(mixed), backend=self.backend))


class ChunkAttention(nn.Module):
    """RWKV-X's sparse attention (MoBA), in which a query reads its own chunk of keys and a few earlier ones.

    It has no position embedding, since the RWKV blocks before it have encoded the order of the tokens.
    """

    def __init__(self, state: ChunkState, *, backend: str = "auto") -> None:
        super().__init__()
        hidden = state.heads * state.dim
        self.state = state
        self.receptance = Linear(hidden, hidden, backend=backend)
        self.key = Linear(hidden, hidden, backend=backend)
        self.value = Linear(hidden, hidden, backend=backend)
        self.output = Linear(hidden, hidden, backend=backend)

    def state_specs(self) -> tuple[ChunkState]:
        """Declare the keys, values and mean keys that this layer keeps."""
        return (self.state,)

    def forward(self, h: Tensor, seqs: Sequences, first: FirstValues) -> Tensor:
        """Return the sublayer's output for `h[T, hidden]`. It takes `first` only so that it can replace a `TimeMix`."""
        by_head = (-1, self.state.heads, self.state.dim)
        q = self.receptance(h).view(by_head)
        k = self.key(h).view(by_head)
        v = self.value(h).view(by_head)
        return self.output(seqs.attend_chunks(self.state, q, k, v).flatten(1))


class RwkvBlock(nn.Module):
    """A pre-norm layer on `[T, hidden]`, of a `TimeMix` or `ChunkAttention` as `att` and a `ChannelMix` as `ffn`.

    With `normalises_input`, which is for a model's first block, the residual stream itself goes through `ln0` first.
    """

    def __init__(
        self,
        att: nn.Module,
        ffn: nn.Module,
        hidden: int,
        eps: float,
        *,
        bias: bool = True,
        normalises_input: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.ln0 = LayerNorm(hidden, eps, bias=bias, backend=backend) if normalises_input else None
        self.ln1 = LayerNorm(hidden, eps, bias=bias, backend=backend)
        self.att = att
        self.ln2 = LayerNorm(hidden, eps, bias=bias, backend=backend)
        self.ffn = ffn

    def forward(self, x: Tensor, seqs: Sequences, first: FirstValues) -> Tensor:
        """Return the hidden states `[T, hidden]` after this layer."""
        _, stream = self.advance(ResidualStream(x), seqs, first)
        return stream.total()

    def advance(self, stream: ResidualStream, seqs: Sequences, first: FirstValues) -> tuple[Tensor, ResidualStream]:
        """Return the hidden states `[T, hidden]` that entered the block, and the stream that leaves it.

        The last residual addition is still pending in that stream, so that the next block can fuse it into its norm.
        """
        if self.ln0 is None:
            after_att = add_branch(stream, self.ln1, self.att, seqs, first)
            block_input = after_att.base
        else:
            block_input = stream.total()
            after_att = add_branch(ResidualStream(self.ln0(block_input)), self.ln1, self.att, seqs, first)
        return block_input, add_branch(after_att, self.ln2, self.ffn, seqs)
