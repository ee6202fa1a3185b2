"""The inputs on which the gated norm's kernels are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator
from functools import partial

from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import gated_rms_norm

# Those of Qwen3.5-9B.
_HEADS = 32
_HEAD_SIZE = 128


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a number of rows that fills no tile."""
    shape = new.size(301, 7), new.size(_HEADS, 3), new.size(_HEAD_SIZE, 24)
    yield Case("gated_rms_norm", partial(gated_rms_norm, eps=1e-6), [new(*shape), new(*shape), new(shape[2])])


def launch_at_real_shapes() -> None:
    """Launch the forward and backward passes."""
    _launch(tokens=4096)


def launch_at_other_lengths() -> None:
    """Launch them with another token count."""
    _launch(tokens=1)


def _launch(tokens: int) -> None:
    x, gate = (meta_tensor(tokens, _HEADS, _HEAD_SIZE).requires_grad_() for _ in range(2))
    gated_rms_norm(x, gate, meta_tensor(_HEAD_SIZE), 1e-6, backend="triton").sum().backward()
