"""The chunked WKV-7 kernels as an autograd function.

r, log_w, k, v, a, b, y, u and their gradients are `[T, H, N]`, and every tensor is contiguous. `sequences`, `blocks`,
`pieces` and `split` are those of a `StateBatch`. The two launchers are `compilable`, so they take flat arguments by
position.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.backend import contiguous_or_none
from ..runtime.launch import compilable
from .kernels import intra_chunk, new_intra, scan
from .kernels_backward import block_gradients
from .kernels_exact import recurrent
from .kernels_tiles import suits_hopper


def aligned(tensor: Tensor) -> Tensor:
    """Return the tensor contiguous and starting at a multiple of 16 bytes, as the kernels for Hopper need it."""
    tensor = tensor.contiguous()
    if torch.compiler.is_compiling() or tensor.storage_offset() * tensor.itemsize % 16 == 0:
        return tensor
    return tensor.clone()


def _new_states(r: Tensor, count: int) -> Tensor:
    """Allocate fp32 states `[count, H, N, N]` for inputs like `r[T, H, N]`."""
    _, heads, dim = r.shape
    return r.new_empty(count, heads, dim, dim, dtype=torch.float32)


@compilable
def wkv7_forward(
    r: Tensor,
    log_w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial: Tensor | None,
    sequences: Tensor,
    blocks: Tensor,
    pieces: Tensor,
    split: int,
    exact: bool,
    save_for_backward: bool,
) -> list[Tensor]:
    """Return y and the final states `[sequences, H, N, N]`.

    With `save_for_backward`, u and the state before each block follow them, and then, unless `exact`, `intra`. That has
    the intra-chunk matrices, or if the kernels for Hopper ran, the blocks' inverses.
    """
    inputs = [r, log_w, k, v, a, b]
    y = r.new_empty(r.shape)
    final = _new_states(r, sequences.shape[0])
    results = [y, final]
    u = block_states = None
    if save_for_backward:
        u = r.new_empty(r.shape, dtype=torch.float32)
        block_states = _new_states(r, blocks.shape[0])
        results += [u, block_states]
    on_hopper = suits_hopper(inputs)
    if exact:
        recurrent(
            inputs, sequences, initial=initial, final=final, y=y, u=u, block_states=block_states, on_hopper=on_hopper
        )
        return results
    intra = None
    if not on_hopper:
        intra = intra_chunk(inputs, blocks)
    elif save_for_backward:
        intra = new_intra(r, blocks)
    scan(
        inputs,
        intra,
        pieces,
        split,
        initial=initial,
        final=final,
        y=y,
        u=u,
        block_states=block_states,
        on_hopper=on_hopper,
    )
    if save_for_backward and intra is not None:
        results.append(intra)
    return results


@compilable
def wkv7_backward(
    r: Tensor,
    log_w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    blocks: Tensor,
    pieces: Tensor,
    u: Tensor,
    block_states: Tensor,
    intra: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    split: int,
    initial_states: int,
) -> list[Tensor]:
    """Return the gradients of r, log_w, k, v, a and b.

    Unless `initial_states` is 0, the gradient `[initial_states, H, N, N]` of the initial states follows them.
    """
    inputs = [r, log_w, k, v, a, b]
    on_hopper = suits_hopper([*inputs, dy])
    has_matrices = intra is not None and not suits_hopper(inputs)
    if not (on_hopper or has_matrices):
        intra = intra_chunk(inputs, blocks)
    dv = v.new_empty(v.shape)
    du = u.new_empty(u.shape)
    block_dstates = block_states.new_empty(block_states.shape)
    dinitial = _new_states(r, initial_states) if initial_states else None
    scan(
        [r, log_w, k, dy, a, b],
        intra,
        pieces,
        split,
        reverse=True,
        initial=dfinal,
        final=dinitial,
        y=dv,
        u=du,
        block_states=block_dstates,
        on_hopper=on_hopper,
    )
    dr, dlog_w, dk, da, db = block_gradients(
        inputs, blocks, u=u, du=du, dy=dy, block_states=block_states, block_dstates=block_dstates, on_hopper=on_hopper
    )
    grads = [dr, dlog_w, dk, dv, da, db]
    if dinitial is not None:
        grads.append(dinitial)
    return grads


class Wkv7Function(torch.autograd.Function):
    """Joins `wkv7_forward` and `wkv7_backward`. It returns y and the final states."""

    @staticmethod
    def forward(
        ctx: Any,
        r: Tensor,
        log_w: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
        initial: Tensor | None,
        sequences: Tensor,
        blocks: Tensor,
        pieces: Tensor,
        split: int,
        exact: bool,
    ) -> tuple[Tensor, Tensor]:
        inputs = (r, log_w, k, v, a, b)
        save_for_backward = True
        results = wkv7_forward(*inputs, initial, sequences, blocks, pieces, split, exact, save_for_backward)
        y, final, u, block_states, *rest = results
        intra = None if exact else rest[0]
        ctx.save_for_backward(*inputs, blocks, pieces, u, block_states, intra)  # in `wkv7_backward`'s order
        ctx.split = split
        ctx.sequences = sequences.shape[0]
        ctx.set_materialize_grads(False)  # the final states are seldom used, and zeros for them would be large
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        r = saved[0]
        dy = torch.zeros_like(r) if dy is None else aligned(dy)
        initial_needs_grad = ctx.needs_input_grad[6]
        initial_states = ctx.sequences if initial_needs_grad else 0
        grads = wkv7_backward(*saved, dy, contiguous_or_none(dfinal), ctx.split, initial_states)
        without_grad = [None] * (len(ctx.needs_input_grad) - len(grads))
        return *grads, *without_grad
