from torch import Tensor, nn

from .norm import RMSNorm
from .residual import Stream, add_branch
from .rotary import Rope
from .sequences import Sequences


class Block(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, self_attn: nn.Module, mlp: nn.Module, hidden: int, eps: float, *, backend: str = "auto") -> None:
        super().__init__()
        self.self_attn, self.mlp = self_attn, mlp
        self.input_layernorm = RMSNorm(hidden, eps, backend=backend)
        self.post_attention_layernorm = RMSNorm(hidden, eps, backend=backend)

    def forward(self, x: Tensor, seqs: Sequences, rope: Rope) -> Tensor:
        return self.advance(Stream(x), seqs, rope)[1].total()

    def advance(self, stream: Stream, seqs: Sequences, rope: Rope) -> tuple[Tensor, Stream]:
        """The value that entered the block, and the stream that leaves it with its last addition still open."""
        attended = add_branch(stream, self.input_layernorm, self.self_attn, seqs, rope)
        return attended.base, add_branch(attended, self.post_attention_layernorm, self.mlp)
