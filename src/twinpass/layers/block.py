"""One layer of a transformer: attention and a feed-forward sublayer, each on a residual branch."""

from typing import Any

from torch import Tensor, nn

from .hyper_residual import HyperConnection, HyperStreams
from .norm import RMSNorm
from .residual import ResidualStream, add_branch
from .rotary import Rope
from .sequences import Sequences

Residual = ResidualStream | HyperStreams


class Block(nn.Module):
    """A pre-norm transformer layer on `[T, hidden]`, or once it has hyper-connections, on `[T, n, hidden]`.

    Each sublayer's output is scaled by `multiplier`. `self_attn` is the mixer of tokens: attention, or any module that
    is called like it. It is stored under `mixer_name` and the feed-forward sublayer under `mlp_name`, so that their
    weights get the names that the family's checkpoints use. `zero_centered` goes to every norm. The decoder gives a
    block hyper-connections by setting `attn_hc` and `mlp_hc`.
    """

    def __init__(
        self,
        self_attn: nn.Module,
        mlp: nn.Module,
        hidden: int,
        eps: float,
        *,
        multiplier: float = 1.0,
        mlp_name: str = "mlp",
        mixer_name: str = "self_attn",
        zero_centered: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.multiplier = multiplier
        self.mlp_name = mlp_name
        self.mixer_name = mixer_name
        setattr(self, mixer_name, self_attn)
        setattr(self, mlp_name, mlp)
        self.input_layernorm = RMSNorm(hidden, eps, zero_centered, backend=backend)
        self.post_attention_layernorm = RMSNorm(hidden, eps, zero_centered, backend=backend)
        self.attn_hc: HyperConnection | None = None
        self.mlp_hc: HyperConnection | None = None

    @property
    def mixer(self) -> nn.Module:
        """The sublayer that mixes tokens, whatever its name."""
        return getattr(self, self.mixer_name)

    def forward(self, x: Tensor, seqs: Sequences, rope: Rope) -> Tensor:
        """Return the hidden states after this layer, in the shape of x."""
        _, stream = self.advance(ResidualStream(x), seqs, rope)
        return stream.total()

    def advance(self, stream: Residual, seqs: Sequences, rope: Rope) -> tuple[Tensor, Residual]:
        """Return the hidden states that entered the block, and the stream that leaves it.

        The last residual addition is still pending in that stream. The decoder calls this in place of `forward` while
        the block has no hooks, so that the next block can fuse the addition into its first norm.
        """
        after_attention = self._add_branch(self.attn_hc, stream, self.input_layernorm, self.mixer, seqs, rope)
        if seqs.attended_rows is not None:
            after_attention = after_attention._replace(base=after_attention.base[seqs.attended_rows])
        mlp = getattr(self, self.mlp_name)
        after_mlp = self._add_branch(self.mlp_hc, after_attention, self.post_attention_layernorm, mlp)
        return after_attention.base, after_mlp

    def _add_branch(
        self, connection: HyperConnection | None, stream: Residual, norm: RMSNorm, sublayer: nn.Module, *args: Any
    ) -> Residual:
        """Run `sublayer(norm(x), *args)` on a plain residual branch, or on the hyper-connection if there is one."""
        if connection is None:
            # A model has hyper-connections on all of its sublayers or on none, so this stream is a plain one.
            stream = add_branch(stream, norm, sublayer, *args)  # type: ignore[arg-type]
        else:
            stream = connection.add_branch(stream, norm, sublayer, *args)
        if self.multiplier == 1 or stream.update is None:
            return stream
        return stream._replace(update=stream.update * self.multiplier)
