"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next, under transformers' module names."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..ops.gated_delta import delta_gates
from ..ops.gated_delta.arguments import DeltaWeights
from ..ops.gated_delta.layout import Projected
from ..ops.gated_norm import gated_rms_norm
from ..ops.lora.frozen import NormInput, project
from .hooks import is_unmodified
from .linear import Linear, can_run_frozen, project_split_k
from .residual import Sublayer
from .sequences import Sequences
from .state.gated_delta import DeltaSequences, GatedDeltaState


class ShortConvolution(nn.Module):
    """A causal depthwise convolution of `[T, channels]` and then SiLU. Its weight has the shape of `nn.Conv1d`'s."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width).uniform_(-(width**-0.5), width**-0.5))

    def forward(self, x: Tensor, sequences: DeltaSequences) -> Tensor:
        return sequences.convolve(x, self.weight.squeeze(1))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, width={self.weight.shape[2]}"


class GatedRMSNorm(nn.Module):
    """Applies an RMSNorm to each head of `[T, heads, dim]`, and multiplies by the SiLU of a gate of that shape."""

    def __init__(self, dim: int, eps: float, *, backend: str = "auto") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps
        self.backend = backend

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, self.eps, backend=self.backend)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class GatedDeltaNet(Sublayer):
    """Gated DeltaNet from `[T, hidden]` to `[T, hidden]`, with Qwen3.5's four input projections.

    They give the queries, keys and values, the output's gate z, and for each head the logit b of its write strength and
    the number a from which its decay follows.

    `state` gives the number and size of the heads, and declares what the layer remembers. `eps` is that of the gated
    norm. `A_log`, `dt_bias` and the weights of `conv1d` and `norm` may have another float dtype than the projections.
    """

    INPUT_PROJECTIONS: ClassVar[tuple[str, ...]] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    INTERLEAVED: ClassVar[bool] = False

    def __init__(self, hidden: int, state: GatedDeltaState, eps: float, *, backend: str = "auto") -> None:
        super().__init__(backend)
        self.state = state
        for name, width in zip(self.INPUT_PROJECTIONS, self._projection_widths(), strict=True):
            setattr(self, name, Linear(hidden, width, backend=backend))
        self.conv1d = ShortConvolution(state.conv_channels, state.conv_width)
        self.dt_bias = nn.Parameter(torch.ones(state.value_heads))
        self.A_log = nn.Parameter(torch.empty(state.value_heads).uniform_(0.01, 16).log())
        self.norm = GatedRMSNorm(state.value_dim, eps, backend=backend)
        self.out_proj = Linear(state.value_heads * state.value_dim, hidden, backend=backend)

    def state_specs(self) -> tuple[GatedDeltaState]:
        """Declare the slot that this layer keeps for each sequence."""
        return (self.state,)

    def forward(self, h: Tensor, seqs: Sequences, shared: Any = None) -> Tensor:
        """Return the sublayer's output `[T, hidden]` for the normalised hidden states. It has no use for `shared`."""
        outputs = [projection(h) for projection in self.input_projections()]
        projected = Projected.from_interleaved(self.state.heads, *outputs) if self.INTERLEAVED else Projected(*outputs)
        return self.out_proj(self._mix(projected, seqs.run(self.state, projected.qkv)))

    def can_fuse(self) -> bool:
        """Return whether the fused path computes what `forward` would."""
        return type(self).forward is GatedDeltaNet.forward and super().can_fuse()

    def forward_projected(self, projected: Tensor, *args: Any) -> Tensor:
        """Do the rest of `forward`, given the outputs of the input projections side by side, and then `seqs`."""
        return self._finish(projected, None, args[0])

    def forward_separate(self, outputs: Sequence[Tensor], *args: Any) -> Tensor:
        """Do the rest of `forward`, with no copy if only b and a are apart, as quantised models keep them floats."""
        if len(outputs) == 2 and outputs[1].shape[1] == 2 * self.state.value_heads:
            return self._finish(outputs[0], outputs[1], args[0])
        return super().forward_separate(outputs, *args)

    def _finish(self, projected: Tensor, ba: Tensor | None, seqs: Sequences) -> Tensor:
        """Return the sublayer's output, given its projections as `Projected.from_stacked` takes them."""
        sequences: DeltaSequences = seqs.run(self.state, projected)
        can_skip_calls = is_unmodified(self.conv1d, ShortConvolution) and is_unmodified(self.norm, GatedRMSNorm)
        if can_skip_calls and sequences.can_fuse_decode():
            conv_weight = self.conv1d.weight.squeeze(1)
            weights = DeltaWeights(conv_weight, self.A_log, self.dt_bias, self.norm.weight, self.norm.eps)
            mixed = sequences.fused_decode(projected, weights, self.INTERLEAVED, ba)
        else:
            mixed = self._mix(Projected.from_stacked(projected, self.state.heads, self.INTERLEAVED, ba), sequences)
        return project_split_k(self.out_proj, mixed)

    def can_run_frozen(self, h: Tensor) -> bool:
        return type(self).forward is GatedDeltaNet.forward and can_run_frozen(self.input_projections(), h)

    def forward_frozen(self, h: Tensor, norm_input: NormInput | None, *args: Any) -> Tensor:
        projections = [linear.as_frozen(len(h)) for linear in self.input_projections()]
        return self.forward_projected(project(h, projections, norm_input=norm_input, backend=self.backend), *args)

    def _projection_widths(self) -> list[int]:
        """Return the output features of the input projections."""
        q, k, v, z, b, a = self.state.heads.widths
        return [q + k + v + z, b + a] if self.INTERLEAVED else [q + k + v, z, b, a]

    def _mix(self, projected: Projected, sequences: DeltaSequences) -> Tensor:
        """Return the input `[T, value_heads * value_dim]` of the output projection."""
        heads = self.state.heads
        q, k, v = heads.split(self.conv1d(projected.qkv, sequences))
        g, beta = delta_gates(projected.a, projected.b, self.A_log, self.dt_bias, backend=self.backend)
        return self.norm(sequences.recur(q, k, v, g, beta), heads.values(projected.z)).flatten(1)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """Gated DeltaNet with Qwen3-Next's two input projections, whose outputs are grouped by key head.

    A group of `in_proj_qkvz` has the key head's q and k, and then v and z of its value heads. One of `in_proj_ba` has
    their b, and then their a.
    """

    INPUT_PROJECTIONS = ("in_proj_qkvz", "in_proj_ba")
    INTERLEAVED = True
