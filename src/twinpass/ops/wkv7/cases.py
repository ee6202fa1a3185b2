"""The inputs on which the WKV-7 kernels are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.backend import EXACT, wide
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import StateBatch, wkv7, wkv7_slots

# Those of RWKV-7 0.1B.
_HEADS = 12
_HEAD_SIZE = 64


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a whole sequence from an initial state, by default and exactly, and a decode step of two sequences."""
    tokens = new.size(1100, 19)  # on a GPU, long enough to be split into pieces
    heads = new.size(2, 1)
    dim = new.size(64, 16)
    # As in a model, a and b erase a part of what a unit key holds. Arbitrary ones would make the state diverge.
    r, w, k, v, erased_key, rate = new(6, 1, tokens, heads, dim, dtype=torch.float32)
    erased_key = F.normalize(erased_key, dim=-1)
    log_w = -0.6 * w.sigmoid()
    inputs = [tensor.to(new.dtype) for tensor in (r, log_w, k, v, -erased_key, erased_key * rate.sigmoid())]
    yield Case("wkv7", _from_initial_state, [*inputs, new(1, heads, dim, dim)])
    short = [tensor[:, : new.size(70, 5)] for tensor in inputs]
    yield Case("wkv7, exact", partial(_from_initial_state, exact=True), [*short, new(1, heads, dim, dim)])
    two_tokens = [tensor[0, :2] for tensor in inputs]
    yield Case("wkv7_slots", _decode_step, [*two_tokens, new(2, heads, dim, dim)], grad=False)


def _from_initial_state(
    r: Tensor,
    log_w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state: Tensor,
    backend: str,
    exact: bool = False,
) -> tuple[Tensor, Tensor]:
    """Call `wkv7` with the initial state by position, so that its gradient is checked too."""
    if exact and backend == "triton":
        backend = EXACT
    return wkv7(r, log_w, k, v, a, b, initial_state=initial_state, backend=backend)


def _decode_step(
    r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, states: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Advance a continued and a fresh sequence by a token each, on a copy of `states`. Return y and that copy."""
    states = wide(states).clone()
    batch = StateBatch.build(r, counts=[1, 1], slots=[1, 0], fresh=[False, True])
    return wkv7_slots(r, log_w, k, v, a, b, states, batch, backend=backend), states


def launch_at_real_shapes() -> None:
    """Launch training steps on a sequence that is split into pieces, and an engine's steps."""
    _launch_training(tokens=32768)
    _launch_plain_training(tokens=32768)
    _launch_serving(tokens=1000)


def launch_at_other_lengths() -> None:
    """Launch both steps with other token counts."""
    _launch_training(tokens=1001)
    _launch_plain_training(tokens=1001)
    _launch_serving(tokens=37)


def _launch_training(tokens: int) -> None:
    """Launch the forward and backward passes of one sequence."""
    inputs = [meta_tensor(1, tokens, _HEADS, _HEAD_SIZE).requires_grad_() for _ in range(6)]
    for backend in ("triton", EXACT):
        y, _ = wkv7(*inputs, backend=backend)
        y.sum().backward()


def _launch_plain_training(tokens: int) -> None:
    """Launch the kernels with which other chips train, where Hopper has its own."""
    from .kernels import intra_chunk, scan
    from .kernels_backward import block_gradients
    from .kernels_exact import recurrent

    inputs = [meta_tensor(tokens, _HEADS, _HEAD_SIZE) for _ in range(6)]
    y = inputs[0]
    u = y.float()
    batch = StateBatch.whole([tokens], _HEADS, y.itemsize, y.device)
    states = meta_tensor(len(batch.blocks), _HEADS, _HEAD_SIZE, _HEAD_SIZE, dtype=torch.float32)
    run_scan = partial(scan, inputs, intra_chunk(inputs, batch.blocks), batch.pieces, batch.split, initial=None)
    run_scan(final=states, y=y, u=u, block_states=states)
    run_scan(final=None, y=y, u=u, block_states=states, reverse=True)
    recurrent(inputs, batch.sequences, initial=None, final=states, y=y, u=u, block_states=states)
    block_gradients(inputs, batch.blocks, u=u, du=u, dy=y, block_states=states, block_dstates=states)


def _launch_serving(tokens: int) -> None:
    """Launch a step in which one sequence decodes and another is prefilled."""
    r, log_w, k, v, a, b = (meta_tensor(tokens, _HEADS, _HEAD_SIZE) for _ in range(6))
    states = meta_tensor(3, _HEADS, _HEAD_SIZE, _HEAD_SIZE, dtype=torch.float32)
    batch = StateBatch.build(r, counts=[1, tokens - 1], slots=[2, 0], fresh=[False, True])
    for backend in ("triton", EXACT):
        wkv7_slots(r, log_w, k, v, a, b, states, batch, backend=backend)
