"""The inputs on which the activations' kernels are checked and compiled. Each function must reach every kernel."""

from collections.abc import Iterator

from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import squared_relu, swiglu


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield the calls in which `twinpass check` compares the kernels with their twins, forward and backward."""
    tokens = new.size(real=1000, small=5)
    width = new.size(real=3072, small=80)
    gate = new(tokens, width, std=3)  # wide enough to reach both tails of the sigmoid
    up = new(tokens, width, std=3)
    yield Case("swiglu", swiglu, [gate, up])
    yield Case("squared_relu", squared_relu, [new(tokens, width)])


def launch_at_real_shapes() -> None:
    """Launch every kernel at the shapes of real models, so that a machine without a GPU can compile it."""
    _launch_swiglu(tokens=8192)
    _launch_squared_relu(tokens=32768)


def launch_at_other_lengths() -> None:
    """Launch every kernel with other numbers of tokens, which must compile nothing new."""
    for tokens in (3, 37, 1001):
        _launch_swiglu(tokens)
        _launch_squared_relu(tokens)


def _launch_swiglu(tokens: int) -> None:
    gate = meta_tensor(tokens, 4096).requires_grad_()
    up = meta_tensor(tokens, 4096).requires_grad_()
    swiglu(gate, up, backend="triton").sum().backward()


def _launch_squared_relu(tokens: int) -> None:
    x = meta_tensor(tokens, 768).requires_grad_()
    squared_relu(x, backend="triton").sum().backward()
