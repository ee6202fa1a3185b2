"""The dense feed-forward sublayer of a transformer."""

from typing import Any

from torch import Tensor, nn

from ..ops.activation import check_activation, gated_activation
from ..ops.lora.frozen import NormInput, fused_gate_up_mlp, gated_mlp
from .hooks import is_unmodified
from .linear import Linear, can_run_frozen, project_split_k
from .residual import Sublayer


class GatedMLP(Sublayer):
    """The feed-forward sublayer `down(act_fn(gate(h)) * up(h))`. A subclass has the projections, under its own names.

    `activation` is `"silu"`, which makes it SwiGLU, or `"gelu_tanh"`. `act_fn` is there to be hooked or replaced, as in
    transformers. Until it is, a fused kernel does its work.
    """

    GATED = True

    def __init__(self, activation: str, backend: str) -> None:
        super().__init__(backend)
        check_activation(activation)
        self.activation = activation

    @property
    def down(self) -> Linear:
        """The down projection, whatever its name."""
        raise NotImplementedError

    def forward(self, h: Tensor) -> Tensor:
        """Return the sublayer's output `[..., hidden]` for the normalised hidden states `h[..., hidden]`."""
        gate, up = self._gate_and_up(h)
        if self.has_fused_activation():
            return self.down(gated_activation(gate, up, self.activation, backend=self.backend))
        return self.down(self.act_fn(gate) * up)

    def has_fused_activation(self) -> bool:
        """Return whether `act_fn` is still the activation that the fused ops have built in, and has no hooks."""
        if self.activation == "silu":
            return is_unmodified(self.act_fn, nn.SiLU)
        return is_unmodified(self.act_fn, nn.GELU) and self.act_fn.approximate == "tanh"

    def can_fuse(self) -> bool:
        """Return whether the fused path computes what `forward` would."""
        return self._can_skip_forward() and super().can_fuse()

    def forward_projected(self, projected: Tensor, *args: Any) -> Tensor:
        """Apply the down projection to `projected[T, intermediate]`, which has already been through the activation."""
        return project_split_k(self.down, projected)

    def can_run_frozen(self, h: Tensor) -> bool:
        return can_run_frozen([*self.input_projections(), self.down], h) and self._can_skip_forward()

    def _gate_and_up(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """Call the input projections, and return the gate and up, each `[..., intermediate]`."""
        raise NotImplementedError

    def _add_act_fn(self) -> None:
        """Add the activation's module. It comes after the projections, as in transformers."""
        self.act_fn: nn.Module = nn.SiLU() if self.activation == "silu" else nn.GELU(approximate="tanh")

    def _can_skip_forward(self) -> bool:
        """Return whether the fused ops, which have the activation built in, compute what `forward` would."""
        return type(self).forward is GatedMLP.forward and self.has_fused_activation()


class MLP(GatedMLP):
    """The gated feed-forward sublayer of most families, `down_proj(act_fn(gate_proj(h)) * up_proj(h))`."""

    INPUT_PROJECTIONS = ("gate_proj", "up_proj")

    def __init__(
        self, hidden: int, intermediate: int, *, bias: bool = False, activation: str = "silu", backend: str = "auto"
    ) -> None:
        super().__init__(activation, backend)
        self.gate_proj = Linear(hidden, intermediate, bias=bias, backend=backend)
        self.up_proj = Linear(hidden, intermediate, bias=bias, backend=backend)
        self.down_proj = Linear(intermediate, hidden, bias=bias, backend=backend)
        self._add_act_fn()

    @property
    def down(self) -> Linear:
        return self.down_proj

    def forward_frozen(self, h: Tensor, norm_input: NormInput | None, *args: Any) -> Tensor:
        gate = self.gate_proj.as_frozen(len(h))
        up = self.up_proj.as_frozen(len(h))
        down = self.down_proj.as_frozen(len(h))
        return gated_mlp(h, gate, up, down, activation=self.activation, norm_input=norm_input, backend=self.backend)

    def _gate_and_up(self, h: Tensor) -> tuple[Tensor, Tensor]:
        return self.gate_proj(h), self.up_proj(h)


class FusedGateUpMLP(GatedMLP):
    """A gated feed-forward sublayer in which one projection gives the gate and then up, so that they share an adapter.

    `names` are those of that projection and of the down projection. The default ones are Phi-3's.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        *,
        names: tuple[str, str] = ("gate_up_proj", "down_proj"),
        activation: str = "silu",
        backend: str = "auto",
    ) -> None:
        super().__init__(activation, backend)
        self.gate_up_name, self.down_name = names
        setattr(self, self.gate_up_name, Linear(hidden, 2 * intermediate, backend=backend))
        setattr(self, self.down_name, Linear(intermediate, hidden, backend=backend))
        self._add_act_fn()

    @property
    def gate_up(self) -> Linear:
        """The projection to the gate and up, whatever its name."""
        return getattr(self, self.gate_up_name)

    @property
    def down(self) -> Linear:
        return getattr(self, self.down_name)

    def input_projections(self) -> list[Any]:
        """Return the one projection. Its name belongs to the instance, so there is no `INPUT_PROJECTIONS`."""
        return [self.gate_up]

    def forward_frozen(self, h: Tensor, norm_input: NormInput | None, *args: Any) -> Tensor:
        gate_up = self.gate_up.as_frozen(len(h))
        down = self.down.as_frozen(len(h))
        return fused_gate_up_mlp(
            h, gate_up, down, activation=self.activation, norm_input=norm_input, backend=self.backend
        )

    def _gate_and_up(self, h: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = self.gate_up(h).chunk(2, -1)
        return gate, up
