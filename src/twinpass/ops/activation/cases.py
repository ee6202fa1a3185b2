"""The inputs on which the activations' kernels are checked and compiled. Each function must reach every kernel."""

from collections.abc import Iterator
from functools import partial

from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import gated_activation, soft_cap, squared_relu, swiglu


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield the calls in which `twinpass check` compares the kernels with their twins, forward and backward."""
    tokens = new.size(real=1000, small=5)
    width = new.size(real=3072, small=80)
    gate = new(tokens, width, std=3)  # wide enough to reach both tails of the sigmoid
    up = new(tokens, width, std=3)
    yield Case("swiglu", swiglu, [gate, up])
    yield Case("squared_relu", squared_relu, [new(tokens, width)])
    yield Case("gated_activation, GELU", partial(gated_activation, activation="gelu_tanh"), [gate, up])
    yield Case("soft_cap", partial(soft_cap, cap=3.0), [gate])


def launch_at_real_shapes() -> None:
    """Launch every kernel at the shapes of real models, so that a machine without a GPU can compile it."""
    _launch_gated_activations(tokens=8192)
    _launch_squared_relu(tokens=32768)
    _launch_soft_cap(tokens=1024)


def launch_at_other_lengths() -> None:
    """Launch every kernel with other numbers of tokens, which must compile nothing new."""
    for tokens in (3, 37, 1001):
        _launch_gated_activations(tokens)
        _launch_squared_relu(tokens)
        _launch_soft_cap(tokens)


def _launch_gated_activations(tokens: int) -> None:
    gate = meta_tensor(tokens, 4096).requires_grad_()
    up = meta_tensor(tokens, 4096).requires_grad_()
    for activation in ("silu", "gelu_tanh"):
        gated_activation(gate, up, activation, backend="triton").sum().backward()


def _launch_squared_relu(tokens: int) -> None:
    x = meta_tensor(tokens, 768).requires_grad_()
    squared_relu(x, backend="triton").sum().backward()


def _launch_soft_cap(tokens: int) -> None:
    logits = meta_tensor(tokens, 256_000).requires_grad_()  # of Gemma 2
    soft_cap(logits, 30.0, backend="triton").sum().backward()
