"""The inputs on which the time mix's kernels are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import value_residual, wkv7_inputs, wkv7_output

# Those of RWKV-7 0.1B.
_HEADS = 12
_HEAD_SIZE = 64
_GROUP_NORM_EPS = 64e-5


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a case for each of the three ops."""
    tokens = new.size(1000, 5)
    heads = new.size(_HEADS, 2)
    dim = new.size(_HEAD_SIZE, 16)

    def inputs(activations: int, vectors: int) -> list[Tensor]:
        return [new(tokens, heads, dim) for _ in range(activations)] + [new(heads * dim) for _ in range(vectors)]

    yield Case("wkv7_inputs", wkv7_inputs, inputs(activations=3, vectors=4))
    yield Case("value_residual", value_residual, inputs(activations=3, vectors=1))
    yield Case("wkv7_output", partial(wkv7_output, eps=_GROUP_NORM_EPS), inputs(activations=5, vectors=3))


def launch_at_real_shapes() -> None:
    """Launch a training step and an engine's step."""
    _launch(tokens=32768, train=True)
    _launch(tokens=1000, train=False)


def launch_at_other_lengths() -> None:
    """Launch both steps with other token counts."""
    _launch(tokens=1001, train=True)
    _launch(tokens=37, train=False)


def _launch(tokens: int, train: bool) -> None:
    """Launch the three ops in a chain, and if `train`, their backward passes."""
    x = meta_tensor(tokens, _HEADS, _HEAD_SIZE).requires_grad_(train)
    vector = meta_tensor(_HEADS * _HEAD_SIZE)
    _, k, _, _ = wkv7_inputs(k=x, w=x, a=x, w0=vector, a0=vector, k_k=vector, k_a=vector, backend="triton")
    v = value_residual(v=x, v_first=x, gate=x, v0=vector, backend="triton")
    out = wkv7_output(
        y=x, r=x, k=k, v=v, g=x, weight=vector, bias=vector, r_k=vector, eps=_GROUP_NORM_EPS, backend="triton"
    )
    if train:
        out.sum().backward()
