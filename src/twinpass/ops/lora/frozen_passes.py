"""The forward and backward passes of frozen projections with adapters, on plain tensors, outside autograd.

In every method `low_rank[T, parts * r]` is the scaled `x @ a.T`, or None where there is no adapter.
"""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..activation.kernels import gated_activation_backward, gated_activation_forward
from ..matmul import linear
from ..quantized import QuantizedWeight, Weight, dequantize
from ..quantized.stacking import stacked_view
from ..runtime.backend import EXACT, autocast_dtype, ceil_div
from . import kernels, kernels_backward, sizes_backward
from .arguments import RANK_MULTIPLE, DenseLora
from .frozen import FrozenProjection

Masks = Sequence[Tensor | None]  # for each projection, its adapter's dropout mask [T, K], or None


class StackGradients(NamedTuple):
    """The fp32 gradients of a `ProjectionStack`'s padded factors."""

    a: Tensor  # [parts * r, K]
    b: Tensor  # [N, r]


class ProjectionStack:
    """Frozen projections of one input, with their adapters rounded, padded and stacked as the kernels take them.

    It holds no dropout mask, since those are activations, which autograd must keep.
    """

    def __init__(self, projections: Sequence[FrozenProjection], backend: str) -> None:
        adapters = [projection.factors for projection in projections]
        self.backend = backend
        self.widths = tuple(len(projection.weight) for projection in projections)
        self.ranks = [0 if factors is None else len(factors.a) for factors in adapters]
        self.has_dropout = any(factors is not None and factors.keep is not None for factors in adapters)
        self.weights, self.biases = _join_weights(projections)
        self.backward_weights = self.weights  # those that the input's gradient is multiplied by
        self.lora: DenseLora | None = None
        if any(self.ranks):
            self.lora = _empty_lora(self.weights[0], self.widths, max(self.ranks))
            for part, factors in enumerate(adapters):
                kernels_backward.cast_factors(factors, self.lora, part)

    @property
    def lora_tensors(self) -> list[Tensor]:
        """The `lora`'s a, b and scales, or nothing if there is none."""
        return [] if self.lora is None else [self.lora.a, self.lora.b, self.lora.scales]

    def with_lora_tensors(self, tensors: Sequence[Tensor]) -> "ProjectionStack":
        """Return a stack on the same weights, whose `lora_tensors` are these."""
        stack = copy.copy(self)
        stack.lora = None
        if tensors:
            a, b, scales = tensors
            stack.lora = DenseLora(a, b, scales, self.widths)
        return stack

    def dequantized(self, for_backward: bool) -> "ProjectionStack":
        """Return a stack that holds floats for quantised weights, so that many pieces of rows dequantise each once.

        A forward product still takes the quantised weight if that rounds its input, and always in exact mode, because
        floats would give it other bits. With `for_backward`, the input's gradient gets floats for every weight.
        """
        stack = copy.copy(self)
        stack.weights = [
            self._floats(weight) if self.backend != EXACT and not _rounds_input(weight) else weight
            for weight in self.weights
        ]
        stack.backward_weights = [self._floats(weight) for weight in stack.weights] if for_backward else stack.weights
        return stack

    def _floats(self, weight: Weight) -> Tensor:
        return dequantize(weight, backend=self.backend) if isinstance(weight, QuantizedWeight) else weight

    @property
    def adapters(self) -> DenseLora:
        """The `lora` of a stack that is known to have one."""
        assert self.lora is not None
        return self.lora

    @property
    def suits_kernels(self) -> bool:
        """Whether there is an adapter, and its gradients can come from the backward kernels and not from cuBLAS."""
        return self.lora is not None and self.lora.rank <= sizes_backward.MAX_KERNEL_RANK and not self.has_dropout

    def forward(self, x: Tensor, masks: Masks) -> tuple[Tensor, Tensor | None]:
        """Return the projections `[T, N]` of `x[T, K]`, and the `low_rank`."""
        if self.lora is None:
            return self.base_product(x), None
        partials, low_rank = self.shrink(x, masks)
        return kernels.expand(self.base_product(x), partials, self.lora, gated=False), low_rank

    def base_product(self, x: Tensor) -> Tensor:
        """Return the projections `[T, N]` of `x[T, K]` without their adapters."""
        operands = list(zip(self.weights, self.biases, strict=True))
        float_weights = [weight for weight in self.weights if isinstance(weight, Tensor)]
        if len(operands) == 1 or self.backend == EXACT or len(float_weights) < len(operands):
            # Autocast has nothing to cast, but would change the route, which a backward pass must be able to repeat.
            with torch.autocast(x.device.type, enabled=False) if autocast_dtype(x) else nullcontext():
                products = [linear(x, weight, bias, backend=self.backend) for weight, bias in operands]
            return products[0] if len(products) == 1 else torch.cat(products, 1)
        y = x.new_empty(len(x), sum(self.widths))
        for weight, bias, columns in zip(float_weights, self.biases, y.split(self.widths, 1), strict=True):
            if bias is None:
                torch.mm(x, weight.T, out=columns)
            else:
                torch.addmm(bias, x, weight.T, out=columns)
        return y

    def shrink(self, x: Tensor, masks: Masks) -> tuple[Tensor, Tensor]:
        """Return the partial sums `[T, S, parts * r]` that `expand` takes, and the `low_rank`."""
        lora = self.adapters
        exact = self.backend == EXACT
        if self.has_dropout:
            by_part = [kernels.shrink(_drop(x, mask), lora.part(part), exact) for part, mask in enumerate(masks)]
            partials = torch.cat(by_part, 2)
        else:
            partials = kernels.shrink(x, lora, exact)
        parts = len(self.widths)
        by_split = partials.transpose(0, 1).unflatten(2, (parts, lora.rank))
        return partials, kernels_backward.sum_partials(by_split, (len(by_split),) * parts, lora)

    def backward(
        self, grad_y: Tensor, x: Tensor | None, masks: Masks, low_rank: Tensor | None, grad_x: Tensor | None
    ) -> StackGradients | None:
        """Write the gradient of `x[T, K]` into any `grad_x`, and return the factors'. Only an adapter needs x."""
        if self.lora is None:
            self.base_backward(grad_y, grad_x, accumulate=False)
            return None
        assert x is not None
        assert low_rank is not None
        grad_low_rank, grad_b = self.expand_backward(grad_y, low_rank)
        grad_a = self.shrink_backward(grad_low_rank, x, masks, grad_x)
        self.base_backward(grad_y, grad_x, accumulate=True)
        return StackGradients(grad_a, grad_b)

    def base_backward(self, grad_y: Tensor, grad_x: Tensor | None, accumulate: bool) -> None:
        """Write `grad_y[T, N] @ weight` into any `grad_x[T, K]`, or if `accumulate`, add it there."""
        if grad_x is None:
            return
        grad_parts = grad_y.split([len(weight) for weight in self.weights], 1)
        for number, (grad_part, weight) in enumerate(zip(grad_parts, self.backward_weights, strict=True)):
            if accumulate or number > 0:
                grad_x.addmm_(grad_part, self._floats(weight))
            else:
                torch.mm(grad_part, self._floats(weight), out=grad_x)

    def expand_backward(self, grad_y: Tensor, low_rank: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient of `x @ a.T`, `[T, parts * r]`, and in fp32 that of b."""
        lora = self.adapters
        if lora.rank <= sizes_backward.MAX_KERNEL_RANK:
            return kernels_backward.expand_backward(grad_y, low_rank, lora)
        grad_parts = grad_y.split(self.widths, 1)
        grad_scaled = [grad @ b for grad, b in zip(grad_parts, lora.b[0].split(self.widths), strict=True)]
        grad_low_rank = kernels_backward.sum_partials(torch.stack(grad_scaled, 1)[None], (1,) * len(grad_parts), lora)
        grad_b = [grad.T @ part for grad, part in zip(grad_parts, low_rank.split(lora.rank, 1), strict=True)]
        return grad_low_rank, torch.cat(grad_b).float()

    def shrink_backward(self, grad_low_rank: Tensor, x: Tensor, masks: Masks, grad_x: Tensor | None) -> Tensor:
        """Return the fp32 gradient of a, and write the adapters' share of the gradient of x into any `grad_x`."""
        lora = self.adapters
        if self.suits_kernels:
            return kernels_backward.shrink_backward(grad_low_rank, x, lora, grad_x)
        if not self.has_dropout:
            if grad_x is not None:
                torch.mm(grad_low_rank, lora.a[0], out=grad_x)
            return (grad_low_rank.T @ x).float()
        grad_a = []
        for part, (grad_part, mask) in enumerate(zip(grad_low_rank.split(lora.rank, 1), masks, strict=True)):
            grad_a.append(grad_part.T @ _drop(x, mask))
            if grad_x is None:
                continue
            grad_kept = grad_part @ lora.part(part).a[0]
            keep = x.new_ones(()) if mask is None else mask
            if part == 0:
                torch.mul(grad_kept, keep, out=grad_x)
            else:
                grad_x.addcmul_(grad_kept, keep)
        return torch.cat(grad_a).float()

    def split_gradients(self, gradients: StackGradients | None) -> list[Tensor]:
        """Return the gradients of a and of b, without their padding, for each projection that has an adapter."""
        if self.lora is None or gradients is None:
            return []
        parts = zip(self.ranks, gradients.a.split(self.lora.rank), gradients.b.split(self.widths), strict=True)
        return [grad for rank, grad_a, grad_b in parts if rank for grad in (grad_a[:rank], grad_b[:, :rank])]


class MLPActivations(NamedTuple):
    """What the backward pass needs of some rows' pass through an MLP, besides their input."""

    gate_up: Tensor | None  # [T, 2 * I], without the adapters' terms if `MLPStacks.is_fused`; None to compute it again
    low_rank: Tensor | None  # of the gate and up projections
    down_low_rank: Tensor | None


class MLPStacks(NamedTuple):
    """The projections of a gated MLP of width I. Its methods take the masks of all of them, with down's last."""

    gate_up: ProjectionStack  # the gate and up projections, or one whose halves they are
    down: ProjectionStack
    activation: str

    @property
    def is_fused(self) -> bool:
        """Whether one kernel in each pass does all that lies between the base products."""
        return self.gate_up.suits_kernels and self.down.suits_kernels

    def dequantized(self, for_backward: bool) -> "MLPStacks":
        """Return the MLP with both stacks `dequantized`."""
        return MLPStacks(self.gate_up.dequantized(for_backward), self.down.dequantized(for_backward), self.activation)

    def forward(self, x: Tensor, masks: Masks) -> tuple[Tensor, MLPActivations]:
        """Return the MLP's output for `x[T, K]`, and its activations."""
        low_rank: Tensor | None
        if self.is_fused:
            partials, low_rank = self.gate_up.shrink(x, masks[:-1])
            gate_up = self.gate_up.base_product(x)
            activated = kernels.expand(gate_up, partials, self.gate_up.adapters, gated=True, activation=self.activation)
        else:
            gate_up, low_rank = self.gate_up.forward(x, masks[:-1])
            activated = self._activate(gate_up)
        output, down_low_rank = self.down.forward(activated, masks[-1:])
        return output, MLPActivations(gate_up, low_rank, down_low_rank)

    def backward(
        self, grad_output: Tensor, x: Tensor | None, masks: Masks, activations: MLPActivations, grad_x: Tensor | None
    ) -> tuple[StackGradients | None, StackGradients | None]:
        """Write the gradient of x into any `grad_x`, and return those of the factors of gate and up, and of down."""
        gate_up, low_rank, down_low_rank = activations
        if gate_up is None:
            assert x is not None
            gate_up = self.gate_up.base_product(x) if self.is_fused else self.gate_up.forward(x, masks[:-1])[0]
        grad_activated = grad_output.new_empty(len(grad_output), gate_up.shape[1] // 2)
        if not self.is_fused:
            activated = None if self.down.lora is None else self._activate(gate_up)
            down_gradients = self.down.backward(grad_output, activated, masks[-1:], down_low_rank, grad_activated)
            grad_gate_up = torch.empty_like(gate_up)
            gate, up = gate_up.chunk(2, 1)
            gated_activation_backward(grad_activated, gate, up, self.activation, out=grad_gate_up)
            return self.gate_up.backward(grad_gate_up, x, masks[:-1], low_rank, grad_x), down_gradients

        assert x is not None
        assert low_rank is not None
        assert down_low_rank is not None
        grad_down_low_rank, grad_down_b = self.down.expand_backward(grad_output, down_low_rank)
        self.down.base_backward(grad_output, grad_activated, accumulate=False)
        middle = kernels_backward.gated_backward(
            grad_activated,
            gate_up,
            low_rank=low_rank,
            lora=self.gate_up.adapters,
            grad_down_low_rank=grad_down_low_rank,
            down_lora=self.down.adapters,
            activation=self.activation,
        )
        grad_a = self.gate_up.shrink_backward(middle.low_rank, x, masks[:-1], grad_x)
        self.gate_up.base_backward(middle.gate_up, grad_x, accumulate=True)
        return StackGradients(grad_a, middle.b), StackGradients(middle.down_a, grad_down_b)

    def _activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return gated_activation_forward(gate, up, self.activation)


def _join_weights(projections: Sequence[FrozenProjection]) -> tuple[list[Weight], list[Tensor | None]]:
    """Return the weights and the biases of the base products, of which there is one if the weights allow it."""
    weights = [projection.weight for projection in projections]
    biases = [projection.bias for projection in projections]
    present_biases = [bias for bias in biases if bias is not None]
    stacked = stacked_view(weights)
    if len(weights) == 1 or stacked is None or 0 < len(present_biases) < len(biases):
        return weights, biases
    return [stacked], [torch.cat(present_biases) if present_biases else None]


def _rounds_input(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.rounds_input


def _empty_lora(weight: Weight, widths: tuple[int, ...], rank: int) -> DenseLora:
    """Allocate one slot for adapters of at most this rank, on projections with the input and dtype of `weight`."""
    padded_rank = ceil_div(rank, RANK_MULTIPLE) * RANK_MULTIPLE
    return DenseLora(
        a=torch.empty(1, len(widths) * padded_rank, weight.shape[1], dtype=weight.dtype, device=weight.device),
        b=torch.empty(1, sum(widths), padded_rank, dtype=weight.dtype, device=weight.device),
        scales=torch.empty(1, len(widths), dtype=torch.float32, device=weight.device),
        widths=widths,
    )


def _drop(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask
