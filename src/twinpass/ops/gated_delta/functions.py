"""The kernels of the gated delta rule and its gates, put together and made differentiable.

q, k and v may have gaps between their tokens, as views of one projection have. States are fp32 `[slots, H, DV, DK]`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.backend import contiguous_or_none, needs_grad
from . import kernels, kernels_backward, kernels_blocks, kernels_decode, sizes
from .arguments import DeltaInputs, DeltaSlots, dense_rows
from .batch import DeltaBatch


def gates(a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return g and beta."""
    inputs = dense_rows(a), dense_rows(b), log_rate.contiguous(), bias.contiguous()
    return GatesFunction.apply(*inputs) if needs_grad(*inputs) else kernels.gates_forward(*inputs)


def whole_sequences(
    inputs: DeltaInputs, initial: Tensor | None, batch: DeltaBatch, scale: float, qk_l2norm: bool, wants_final: bool
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the final states, which are empty unless they are wanted."""
    inputs = _for_kernels(inputs)
    if needs_grad(*inputs, initial):
        return DeltaRuleFunction.apply(*inputs, initial, batch, scale, qk_l2norm, wants_final)
    return _forward(inputs, initial, batch, scale, qk_l2norm, wants_final, saved=None)


def continue_slots(inputs: DeltaInputs, slots: DeltaSlots, batch: DeltaBatch, scale: float, qk_l2norm: bool) -> Tensor:
    """Return the outputs, and update the slots."""
    inputs = _for_kernels(inputs)
    solved = kernels.solve_chunks(inputs, batch.chunks, scale, qk_l2norm, slots=slots)
    output = inputs.v.new_empty(inputs.v.shape)
    if batch.prompts:
        prompts = batch.sequences[: batch.prompts]
        kernels.scan(inputs, solved, prompts, output, initial=slots.states, final=slots.states, slots=slots)
        kernels.keep_pending(inputs, slots, prompts)
    kernels_decode.decode(inputs, solved, slots, batch.sequences, output)
    return output


def _for_kernels(inputs: DeltaInputs) -> DeltaInputs:
    q, k, v, g, beta = inputs
    return DeltaInputs(dense_rows(q), dense_rows(k), dense_rows(v), g.contiguous(), beta.contiguous())


def _new_states(inputs: DeltaInputs, count: int, dtype: torch.dtype) -> Tensor:
    """Allocate states `[count, H, DV, DK]`."""
    return inputs.v.new_empty(count, *inputs.v.shape[1:], inputs.k.shape[2], dtype=dtype)


def _forward(
    inputs: DeltaInputs,
    initial: Tensor | None,
    batch: DeltaBatch,
    scale: float,
    qk_l2norm: bool,
    wants_final: bool,
    saved: kernels.Saved | None,
) -> tuple[Tensor, Tensor]:
    final = _new_states(inputs, len(batch.sequences) if wants_final else 0, torch.float32)
    solved = kernels.solve_chunks(inputs, batch.chunks, scale, qk_l2norm)
    output = inputs.v.new_empty(inputs.v.shape)
    kernels.scan(
        inputs, solved, batch.sequences, output, initial=initial, final=final if wants_final else None, saved=saved
    )
    return output, final


class DeltaRuleFunction(torch.autograd.Function):
    """The rule on whole sequences. The backward pass solves the chunks again, and does not need v."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial: Tensor | None,
        batch: DeltaBatch,
        scale: float,
        qk_l2norm: bool,
        wants_final: bool,
    ) -> tuple[Tensor, Tensor]:
        inputs = DeltaInputs(q, k, v, g, beta)
        tokens, heads, value_dim = v.shape
        errors = v.new_empty(tokens, heads, sizes.parts(v.itemsize), value_dim)
        saved = kernels.Saved(errors, _new_states(inputs, len(batch.blocks), v.dtype))
        ctx.save_for_backward(q, k, g, beta, *saved)
        ctx.batch = batch
        ctx.scale = scale
        ctx.qk_l2norm = qk_l2norm
        ctx.set_materialize_grads(False)  # the final states are seldom used, and zeros for them would be large
        return _forward(inputs, initial, batch, scale, qk_l2norm, wants_final, saved)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, doutput: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, g, beta, errors, block_states = ctx.saved_tensors
        batch: DeltaBatch = ctx.batch
        doutput = errors.new_zeros(*g.shape, errors.shape[3]) if doutput is None else doutput.contiguous()
        inputs = DeltaInputs(q, k, doutput, g, beta)  # in which v gives only its shape and dtype
        initial_needs_grad = ctx.needs_input_grad[5]
        dinitial = _new_states(inputs, len(batch.sequences), torch.float32) if initial_needs_grad else None
        blocks, heads, *state_shape = block_states.shape
        block_dstates = block_states.new_empty(blocks, heads, sizes.parts(k.itemsize), *state_shape)
        x = kernels_backward.scan_backward(
            inputs,
            kernels.solve_chunks(inputs, batch.chunks, ctx.scale, ctx.qk_l2norm, backward=True),
            batch.sequences,
            doutput,
            dfinal=contiguous_or_none(dfinal),
            dinitial=dinitial,
            block_dstates=block_dstates,
        )
        gradients = kernels_blocks.block_gradients(
            inputs,
            kernels.Saved(errors, block_states),
            batch.blocks,
            ctx.scale,
            ctx.qk_l2norm,
            doutput=doutput,
            x=x,
            block_dstates=block_dstates,
        )
        return *gradients, dinitial, None, None, None, None


class GatesFunction(torch.autograd.Function):
    """Computes g and beta from a, b, the log rate and the bias."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(a, b, log_rate, bias)
        return kernels.gates_forward(a, b, log_rate, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dg: Tensor, dbeta: Tensor) -> tuple[Tensor | None, ...]:
        a, b, log_rate, bias = ctx.saved_tensors
        da, db, sums = kernels_backward.gates_backward(a, b, log_rate, bias, dg.contiguous(), dbeta.contiguous())
        if not any(ctx.needs_input_grad[2:]):
            return da, db, None, None
        dlog_rate, dbias = sums.sum(0)
        return da, db, dlog_rate.to(log_rate.dtype), dbias.to(bias.dtype)
