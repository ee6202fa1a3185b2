from collections.abc import Callable

from torch import Tensor, nn

from .hyper_residual import HyperConnection, Streams
from .norm import RMSNorm
from .residual import Stream, add_branch
from .rotary import Rope
from .sequences import Sequences

Residual = Stream | Streams


class Block(nn.Module):
    """A pre-norm transformer layer on `[T, hidden]`, or once it has hyper-connections, on `[T, n, hidden]`."""

    def __init__(self, self_attn: nn.Module, mlp: nn.Module, hidden: int, eps: float, *, backend: str = "auto") -> None:
        super().__init__()
        self.self_attn, self.mlp = self_attn, mlp
        self.input_layernorm = RMSNorm(hidden, eps, backend=backend)
        self.post_attention_layernorm = RMSNorm(hidden, eps, backend=backend)
        self.attn_hc: HyperConnection | None = None
        self.mlp_hc: HyperConnection | None = None

    def forward(self, x: Tensor, seqs: Sequences, rope: Rope) -> Tensor:
        return self.advance(Stream(x), seqs, rope)[1].total()

    def advance(self, stream: Residual, seqs: Sequences, rope: Rope) -> tuple[Tensor, Residual]:
        """The value that entered the block, and the stream that leaves it with its last addition still open."""
        attended = _strategy(self.attn_hc)(stream, self.input_layernorm, self.self_attn, seqs, rope)
        return attended.base, _strategy(self.mlp_hc)(attended, self.post_attention_layernorm, self.mlp)


def _strategy(connection: HyperConnection | None) -> Callable[..., Residual]:
    return add_branch if connection is None else connection.add_branch
