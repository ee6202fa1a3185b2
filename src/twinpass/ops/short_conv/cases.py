"""The inputs on which the short convolution's kernels are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..gated_delta.batch import DeltaBatch
from ..gated_delta.sizes import block_length
from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import short_conv_packed

# Those of Qwen3.5-9B.
_CHANNELS = 8192
_WIDTH = 4


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield whole sequences, and sequences that continue in slots."""
    channels = new.size(_CHANNELS, 24)
    x = new(new.size(300, 21), channels)
    weight = new(channels, _WIDTH, std=0.5)
    yield Case("short_conv", _whole, [x, weight])
    yield Case("short_conv with slots", _continued, [x, weight, new(3, _WIDTH, channels)], grad=False)


def _whole(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """Convolve a sequence that is shorter than the kernel, and a long one."""
    batch = DeltaBatch.whole([2, len(x) - 2], block_length(x.itemsize), x.device)
    return short_conv_packed(x, weight, batch, backend=backend)


def _continued(x: Tensor, weight: Tensor, conv_state: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Continue three sequences on a copy of the slots. Return the result and that copy."""
    conv_state = conv_state.clone()
    batch = DeltaBatch.build(counts=[1, 2, len(x) - 3], earlier=[6, 1, 7], slots=[2, 0, 1], device=x.device)
    return short_conv_packed(x, weight, batch, conv_state, backend=backend), conv_state


def launch_at_real_shapes() -> None:
    """Launch a training step and an engine's step."""
    _launch(tokens=4096)


def launch_at_other_lengths() -> None:
    """Launch both with another token count."""
    _launch(tokens=37)


def _launch(tokens: int) -> None:
    x = meta_tensor(tokens, _CHANNELS).requires_grad_()
    weight = meta_tensor(_CHANNELS, _WIDTH).requires_grad_()
    _whole(x, weight, "triton").sum().backward()
    with torch.no_grad():
        _continued(x, weight, meta_tensor(3, _WIDTH, _CHANNELS), "triton")
