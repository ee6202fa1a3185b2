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

    Each sublayer's output is scaled by `multiplier`.
    """

    def __init__(
        self, self_attn: nn.Module, mlp: nn.Module, hidden: int, eps: float, *, multiplier: float = 1.0,
        mlp_name: str = "mlp", backend: str = "auto",
    ) -> None:  # fmt: skip
        super().__init__()
        self.self_attn, self.multiplier, self.mlp_name = self_attn, multiplier, mlp_name
        setattr(self, mlp_name, mlp)
        self.input_layernorm = RMSNorm(hidden, eps, backend=backend)
        self.post_attention_layernorm = RMSNorm(hidden, eps, backend=backend)
        self.attn_hc: HyperConnection | None = None
        self.mlp_hc: HyperConnection | None = None

    def forward(self, x: Tensor, seqs: Sequences, rope: Rope) -> Tensor:
        return self.advance(ResidualStream(x), seqs, rope)[1].total()

    def advance(self, stream: Residual, seqs: Sequences, rope: Rope) -> tuple[Tensor, Residual]:
        """The value that entered the block, and the stream that leaves it with its last addition still open."""
        attended = self._branch(self.attn_hc, stream, self.input_layernorm, self.self_attn, seqs, rope)
        mlp = getattr(self, self.mlp_name)
        return attended.base, self._branch(self.mlp_hc, attended, self.post_attention_layernorm, mlp)

    def _branch(self, connection: HyperConnection | None, *args: Any) -> Residual:
        stream = add_branch(*args) if connection is None else connection.add_branch(*args)
        if self.multiplier == 1 or stream.update is None:
            return stream
        return stream._replace(update=stream.update * self.multiplier)
