"""The dense feed-forward sublayer of a transformer."""

from typing import Any

from torch import Tensor, nn

from .. import ops
from ..ops.lora.frozen import NormInput, gated_mlp
from .hooks import is_unmodified
from .linear import Linear, can_run_frozen, project_split_k
from .residual import Sublayer


class MLP(Sublayer):
    """The SwiGLU feed-forward sublayer, `down_proj(silu(gate_proj(h)) * up_proj(h))`.

    `act_fn` is there to be hooked or replaced, as in transformers. Until it is, a fused kernel does its work.
    """

    INPUT_PROJECTIONS = ("gate_proj", "up_proj")
    GATED = True

    def __init__(self, hidden: int, intermediate: int, *, bias: bool = False, backend: str = "auto") -> None:
        super().__init__(backend)
        self.gate_proj = Linear(hidden, intermediate, bias=bias, backend=backend)
        self.up_proj = Linear(hidden, intermediate, bias=bias, backend=backend)
        self.down_proj = Linear(intermediate, hidden, bias=bias, backend=backend)
        self.act_fn = nn.SiLU()

    def forward(self, h: Tensor) -> Tensor:
        """Return the sublayer's output `[..., hidden]` for the normalised hidden states `h[..., hidden]`."""
        if is_unmodified(self.act_fn, nn.SiLU):
            activated = ops.swiglu(self.gate_proj(h), self.up_proj(h), backend=self.backend)
        else:
            activated = self.act_fn(self.gate_proj(h)) * self.up_proj(h)
        return self.down_proj(activated)

    def can_fuse(self) -> bool:
        """Return whether the fused path computes what `forward` would."""
        return self._can_skip_forward() and super().can_fuse()

    def forward_projected(self, projected: Tensor, *args: Any) -> Tensor:
        """Apply the down projection to `projected[T, intermediate]`, which has already been through SwiGLU."""
        return project_split_k(self.down_proj, projected)

    def can_run_frozen(self, h: Tensor) -> bool:
        return can_run_frozen([self.gate_proj, self.up_proj, self.down_proj], h) and self._can_skip_forward()

    def forward_frozen(self, h: Tensor, norm_input: NormInput | None, *args: Any) -> Tensor:
        gate = self.gate_proj.as_frozen(len(h))
        up = self.up_proj.as_frozen(len(h))
        down = self.down_proj.as_frozen(len(h))
        return gated_mlp(h, gate, up, down, norm_input=norm_input, backend=self.backend)

    def _can_skip_forward(self) -> bool:
        """Return whether the fused ops, which have SiLU built in, compute what `forward` would."""
        return type(self).forward is MLP.forward and is_unmodified(self.act_fn, nn.SiLU)
