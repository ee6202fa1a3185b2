"""The residual stream, and running a sublayer on a branch of it with as few kernels as hooks allow.

A pre-norm block computes `x + sublayer(norm(x))`. That addition is put off until the next norm, whose kernel reads the
stream anyway. In the engine the norm also joins the sublayer's first projections, so that one op does all three.
A norm or a factor on a sublayer's output can be put off with the addition, as the stream's `transform`.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.activation import gated_activation
from ..ops.lora.frozen import NormInput
from ..ops.norm import rms_norm_add, transform_residual
from ..ops.norm.arguments import ResidualTransform
from ..ops.norm.reference import add_residual, sum_parts
from ..ops.recompute import decide_once
from .hooks import has_hooks, is_unmodified
from .norm import LayerNorm, RMSNorm
from .stacked import StackedProjections, stack_projections


class ResidualStream(NamedTuple):
    """The hidden states `base + transform(update)`, with all of that still pending."""

    base: Tensor  # [T, hidden]; after a sublayer, the hidden states that entered it
    update: Tensor | None = None  # the sublayer's output: [T, hidden], or split-K parts [S, T, hidden]
    transform: ResidualTransform | None = None  # only in a pass without gradients

    def total(self) -> Tensor:
        """Do the addition, and return the hidden states `[T, hidden]`."""
        base, update, transform = self
        if update is None:
            return base
        if transform is not None:
            update = transform_residual(transform, update, base, backend="torch")
        return add_residual(base, update)


class Sublayer(nn.Module):
    """A sublayer that begins with several projections of its input, and can therefore take a fused path.

    `forward` is the plain path, which calls the submodules one by one. Once the engine has called `stack`, and as long
    as `can_fuse` holds, `add_branch` skips it: one op computes the addition, the norm and all input projections, and
    `forward_projected` continues from there. Weights of different formats cannot share a matrix, so they take an op
    for each format, and `forward_separate` continues. While the base weights are frozen, as under LoRA,
    `forward_frozen` takes the place of `forward` instead.
    """

    INPUT_PROJECTIONS: ClassVar[tuple[str, ...]]  # the names of those submodules, in the order of the stacked weight
    GATED: ClassVar[bool] = False  # whether they are a gate and an up projection, whose product the op computes too
    activation = "silu"  # of the gate, if there is one

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.stacked: list[StackedProjections] = []

    def stack(self) -> None:
        """Move the weights of the input projections into one matrix for each format, which enables the fused path."""
        self.stacked = stack_projections(self.input_projections())

    def can_fuse(self) -> bool:
        """Return whether the fused path computes what `forward` would. Subclasses add conditions of their own."""
        if not self.stacked:
            return False
        projections = self.input_projections()
        return all(matrix.can_replace(projections) for matrix in self.stacked)

    def forward_projected(self, projected: Tensor, *args: Any) -> Tensor:
        """Do the rest of `forward(h, *args)`, given the output of the stacked projections of h.

        The result is `[T, hidden]`, or split-K parts `[S, T, hidden]`.
        """
        raise NotImplementedError

    def forward_separate(self, outputs: Sequence[Tensor], *args: Any) -> Tensor:
        """Do what `forward_projected` does, given the output of each of several stacked matrices."""
        if not self.GATED:
            return self.forward_projected(torch.cat(list(outputs), 1), *args)
        gate, up = outputs
        return self.forward_projected(gated_activation(gate, up, self.activation, backend=self.backend), *args)

    def can_run_frozen(self, h: Tensor) -> bool:
        """Return whether `forward_frozen` computes what `forward` would for the input h, and should take its place."""
        return False

    def forward_frozen(self, h: Tensor, norm_input: NormInput | None, *args: Any) -> Tensor:
        """Compute `forward(h, *args)` on `ops.lora.frozen`. `norm_input` is what h was normalised from, if known."""
        raise NotImplementedError

    def input_projections(self) -> list[Any]:
        """Return the submodules that `INPUT_PROJECTIONS` names."""
        return [getattr(self, name) for name in self.INPUT_PROJECTIONS]


def add_and_normalise(stream: ResidualStream, norm: nn.Module | None) -> tuple[Tensor, Tensor]:
    """Return `norm(total)` and the stream's `total`, both `[T, hidden]`. One op does both if the norm is unmodified.

    Without a norm, both are the total.
    """
    base, update, transform = stream
    if isinstance(norm, RMSNorm) and is_unmodified(norm, RMSNorm):
        return ops.add_rms_norm(
            base,
            update,
            norm.weight,
            norm.eps,
            zero_centered=norm.zero_centered,
            residual_transform=transform,
            backend=norm.backend,
        )
    if transform is None and isinstance(norm, LayerNorm) and is_unmodified(norm, LayerNorm):
        return ops.add_layer_norm(base, update, norm.weight, norm.bias, norm.eps, backend=norm.backend)
    total = stream.total()
    return total if norm is None else norm(total), total


def normalise_and_add(stream: ResidualStream, norm: nn.Module) -> Tensor:
    """Return `base + norm(update)` of the stream, `[T, hidden]`. One op does both if the norm is unmodified."""
    base, update, _ = stream
    assert update is not None
    if decide_once(norm, is_unmodified(norm, RMSNorm)):
        assert isinstance(norm, RMSNorm)
        return rms_norm_add(update, base, norm.weight, norm.eps, zero_centered=norm.zero_centered, backend=norm.backend)
    return base + norm(sum_parts(update, base))


def add_branch(
    stream: ResidualStream, norm: RMSNorm | LayerNorm | None, sublayer: Callable[..., Tensor], *args: Any
) -> ResidualStream:
    """Return the stream `x + sublayer(norm(x), *args)`, where x is the total of the given stream.

    Without a norm, the sublayer gets x itself.
    """
    has_plain_norm = norm is None or is_unmodified(norm, RMSNorm)
    if isinstance(sublayer, Sublayer) and has_plain_norm and not has_hooks(sublayer) and sublayer.can_fuse():
        assert not isinstance(norm, LayerNorm)
        if len(sublayer.stacked) > 1:
            outputs, total = _project_separately(stream, norm, sublayer)
            return ResidualStream(total, sublayer.forward_separate(outputs, *args))
        projected, total = _project_stacked(stream, norm, sublayer, sublayer.stacked[0], gated=sublayer.GATED)
        return ResidualStream(total, sublayer.forward_projected(projected, *args))
    normed, total = add_and_normalise(stream, norm)
    if isinstance(sublayer, Sublayer):
        runs_frozen = decide_once(sublayer, not has_hooks(sublayer) and sublayer.can_run_frozen(normed))
        if runs_frozen:
            norm_input = None
            if isinstance(norm, RMSNorm) and decide_once(norm, has_plain_norm):
                norm_input = NormInput(total, norm.weight, norm.eps, norm.zero_centered)
            return ResidualStream(total, sublayer.forward_frozen(normed, norm_input, *args))
    return ResidualStream(total, sublayer(normed, *args))


def run_sublayer(sublayer: Callable[..., Tensor], h: Tensor) -> Tensor:
    """Return `sublayer(h)` for `h[T, hidden]` by its fastest path, as `[T, hidden]` or as parts `[S, T, hidden]`."""
    output = add_branch(ResidualStream(h), None, sublayer).update
    assert output is not None
    return output


def _project_stacked(
    stream: ResidualStream, norm: RMSNorm | None, sublayer: Sublayer, stacked: StackedProjections, *, gated: bool
) -> tuple[Tensor, Tensor]:
    """Return the output of one of the sublayer's matrices, and the stream's total, whose norm is its input."""
    options: dict[str, Any] = {
        "bias": stacked.bias,
        "gated": gated,
        "activation": sublayer.activation,
        "lora": stacked.served_lora,
        "backend": sublayer.backend,
    }
    if norm is None:
        total = stream.total()
        return ops.linear(total, stacked.weight, **options), total
    return ops.norm_linear(
        stream.base,
        stream.update,
        norm.weight,
        norm.eps,
        stacked.weight,
        zero_centered=norm.zero_centered,
        residual_transform=stream.transform,
        **options,
    )


def _project_separately(
    stream: ResidualStream, norm: RMSNorm | None, sublayer: Sublayer
) -> tuple[list[Tensor], Tensor]:
    """Return the output of each of the sublayer's matrices, and the stream's total, whose norm is their input."""
    if len(stream.base) > 1:
        normed, total = add_and_normalise(stream, norm)
        return _project_each(normed, None, sublayer, sublayer.stacked), total
    # For one row, each product's kernel normalises it again, which costs less than a launch.
    first, *others = sublayer.stacked
    first_output, total = _project_stacked(stream, norm, sublayer, first, gated=False)
    return [first_output, *_project_each(total, norm, sublayer, others)], total


def _project_each(
    x: Tensor, norm: RMSNorm | None, sublayer: Sublayer, matrices: Sequence[StackedProjections]
) -> list[Tensor]:
    """Return the output of each of these matrices for the norm of `x[T, hidden]`, or without a norm, for x."""
    return [_project_stacked(ResidualStream(x), norm, sublayer, matrix, gated=False)[0] for matrix in matrices]
