from typing import Any

from torch import Tensor, nn

from .. import ops
from .hooks import is_unmodified
from .linear import Linear, in_parts
from .residual import Sublayer


class MLP(Sublayer):
    """The SwiGLU feed-forward sublayer."""

    ENTRY = ("gate_proj", "up_proj")
    GATED = True

    def __init__(self, hidden: int, intermediate: int, *, bias: bool = False, backend: str = "auto") -> None:
        super().__init__(backend)
        self.gate_proj = Linear(hidden, intermediate, bias, backend=backend)
        self.up_proj = Linear(hidden, intermediate, bias, backend=backend)
        self.down_proj = Linear(intermediate, hidden, bias, backend=backend)
        self.act_fn = nn.SiLU()

    def forward(self, h: Tensor) -> Tensor:
        if is_unmodified(self.act_fn, nn.SiLU):
            return self.down_proj(ops.swiglu(self.gate_proj(h), self.up_proj(h), backend=self.backend))
        return self.down_proj(self.act_fn(self.gate_proj(h)) * self.up_proj(h))

    def fusable(self) -> bool:
        return type(self).forward is MLP.forward and is_unmodified(self.act_fn, nn.SiLU) and super().fusable()

    def finish(self, projected: Tensor, *args: Any) -> Tensor:
        return in_parts(self.down_proj, projected)
