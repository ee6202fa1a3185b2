"""One layer of a transformer: attention and a feed-forward sublayer, each on a residual branch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.norm.arguments import ResidualTransform, RowNorm
from ..ops.norm.reference import sum_parts
from ..ops.runtime.backend import EXACT
from .hooks import is_unmodified
from .hyper_residual import HyperConnection, HyperStreams
from .moe import moe_beside_mlp
from .norm import RMSNorm
from .residual import ResidualStream, add_branch, normalise_and_add
from .rotary import Rope
from .sequences import Sequences

Residual = ResidualStream | HyperStreams


class NormNames(NamedTuple):
    """The names that a block's norms have in transformers, and None where it has no norm."""

    before_mixer: str | None = None
    after_mixer: str | None = None
    before_mlp: str | None = None
    after_mlp: str | None = None


NORM_PLACEMENTS = {
    "before": NormNames(before_mixer="input_layernorm", before_mlp="post_attention_layernorm"),
    "after": NormNames(after_mixer="post_attention_layernorm", after_mlp="post_feedforward_layernorm"),
    "around": NormNames(
        before_mixer="input_layernorm",
        after_mixer="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
    ),
}


class Block(nn.Module):
    """A transformer layer on `[T, hidden]`, or once it has hyper-connections, on `[T, n, hidden]`.

    The decoder gives a block hyper-connections by setting `attn_hc` and `mlp_hc`.

    Args:
        self_attn: The mixer of tokens: attention, or any module that is called like it.
        mlp: The feed-forward sublayer.
        hidden: The width of the hidden states.
        eps: The epsilon of the norms.
        multiplier: The factor on each branch's output.
        mlp_name: The name of `mlp`, so that its weights get the names that the family's checkpoints use.
        mixer_name: The name of `self_attn`, likewise.
        shared_mlp: An MLP beside the experts of `mlp`, as in Granite 4.0. Their outputs are summed.
        norm_placement: `"before"` each sublayer, `"after"` it as in OLMo 2, or `"around"` it as in Gemma. A norm after
            a sublayer applies to that one's output, before the residual addition.
        zero_centered: Whether the norms scale by `1 + weight`.
        backend: The back end of the norms.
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
        shared_mlp: nn.Module | None = None,
        norm_placement: str = "before",
        zero_centered: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if norm_placement not in NORM_PLACEMENTS:
            raise ValueError(f"norm_placement must be one of {', '.join(NORM_PLACEMENTS)}, not {norm_placement!r}")
        self.multiplier = multiplier
        self.mlp_name = mlp_name
        self.mixer_name = mixer_name
        self.norm_names = NORM_PLACEMENTS[norm_placement]
        # The norm before the next sublayer can finish a branch. In exact mode every pass takes the ops of training.
        self._defers_transforms = self.norm_names.before_mixer is not None and backend != EXACT
        self.has_shared_mlp = shared_mlp is not None
        setattr(self, mixer_name, self_attn)
        setattr(self, mlp_name, mlp)
        if shared_mlp is not None:
            self.shared_mlp = shared_mlp
        for name in filter(None, self.norm_names):
            setattr(self, name, RMSNorm(hidden, eps, zero_centered, backend=backend))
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

        The last residual addition may still be pending in that stream. The decoder calls this in place of `forward`
        while the block has no hooks, so that the next block can fuse the addition into its first norm.
        """
        names = self.norm_names
        stream = self._start_branch(self.attn_hc, stream, names.before_mixer, self.mixer, seqs, rope)
        if seqs.attended_rows is not None:
            stream = stream._replace(base=stream.base[seqs.attended_rows])
        block_input = stream.base
        stream = self._finish_branch(stream, names.after_mixer)
        mlp = getattr(self, self.mlp_name)
        if self.has_shared_mlp:
            mlp = partial(moe_beside_mlp, mlp, self.shared_mlp)
        stream = self._start_branch(self.mlp_hc, stream, names.before_mlp, mlp)
        return block_input, self._finish_branch(stream, names.after_mlp)

    def _start_branch(
        self,
        connection: HyperConnection | None,
        stream: Residual,
        norm_name: str | None,
        sublayer: Callable[..., Tensor],
        *args: Any,
    ) -> Residual:
        """Run `sublayer(norm(x), *args)` on a plain residual branch, or on the hyper-connection if there is one."""
        norm = None if norm_name is None else getattr(self, norm_name)
        if connection is None:
            # A model has hyper-connections on all of its sublayers or on none, so this stream is a plain one.
            return add_branch(stream, norm, sublayer, *args)  # type: ignore[arg-type]
        return connection.add_branch(stream, norm, sublayer, *args)

    def _finish_branch(self, stream: Residual, norm_name: str | None) -> Residual:
        """Return the stream whose update has gone through any norm that follows the sublayer, and then the multiplier.

        Without gradients both are left to the kernel of the next norm. Otherwise a norm alone is fused with the
        residual addition, and anything else takes separate ops.
        """
        if stream.update is None or (norm_name is None and self.multiplier == 1):
            return stream
        norm = None if norm_name is None else getattr(self, norm_name)
        if isinstance(stream, HyperStreams):
            one_stream = stream.base[:, 0]  # It shows `sum_parts` the shape and dtype of a whole update.
            return stream._replace(update=self._transform(stream.update, norm, like=one_stream))
        if self._can_defer(norm):
            row_norm = None if norm is None else RowNorm(norm.weight, norm.eps, norm.zero_centered)
            return stream._replace(transform=ResidualTransform(row_norm, self.multiplier))
        if norm is not None and self.multiplier == 1:
            return ResidualStream(normalise_and_add(stream, norm))
        return stream._replace(update=self._transform(stream.update, norm, like=stream.base))

    def _can_defer(self, norm: nn.Module | None) -> bool:
        """Return whether the kernel of the next norm may apply this norm and the multiplier to a branch's update."""
        return (
            self._defers_transforms and not torch.is_grad_enabled() and (norm is None or is_unmodified(norm, RMSNorm))
        )

    def _transform(self, update: Tensor, norm: nn.Module | None, like: Tensor) -> Tensor:
        """Return `norm(update) * multiplier` by separate ops. The update is shaped `like[T, hidden]`, or is parts."""
        if norm is not None:
            update = norm(sum_parts(update, like))
        return update if self.multiplier == 1 else update * self.multiplier
