"""The inputs on which the mHC kernels are checked and compiled."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..runtime.cases import Case, TensorMaker, meta_tensor
from . import fused, mhc_coeffs, mhc_post_res, mhc_pre
from .arguments import MHCSettings, MHCWeights


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield a case for each of the three ops, and one for the fused halves."""
    tokens = new.size(1000, 5)
    n = 4
    width = new.size(1024, 40)
    coefficient_count = n * (n + 2)
    x = new(tokens, n, width)
    phi = new(n * width, coefficient_count, std=(n * width) ** -0.5)
    # The alphas and b are one tensor, since the ratio of two errors in a single number says nothing.
    alphas_and_b = new(3 + coefficient_count, dtype=torch.float32)
    h = new(tokens, n, dtype=torch.float32)  # serves as `h_pre` and as `h_post`
    h_res = new(tokens, n, n, dtype=torch.float32)

    def coeffs(x: Tensor, phi: Tensor, alphas_and_b: Tensor, backend: str) -> tuple[Tensor, ...]:
        return mhc_coeffs(x, *_split_gates(phi, alphas_and_b), backend=backend)

    def two_sublayers(x: Tensor, phi: Tensor, alphas_and_b: Tensor, backend: str) -> Tensor:
        return _two_sublayers(x, _split_gates(phi, alphas_and_b), backend)

    yield Case("mhc_coeffs", coeffs, [x, phi, alphas_and_b])
    yield Case("mhc_pre", mhc_pre, [x, h])
    yield Case("mhc_post_res", mhc_post_res, [x, new(tokens, width), h, h_res])
    yield Case("mHC, two fused sublayers", two_sublayers, [x, phi, alphas_and_b])


def launch_at_real_shapes() -> None:
    """Launch every kernel, forward and backward, on four bf16 streams of width 4,096."""
    _train_step(tokens=8192, separate_ops=True)
    _train_step(tokens=8192, phi_dtype=torch.float16)  # phi's gradient then has a kernel to itself
    _train_step(tokens=1)


def launch_at_other_lengths() -> None:
    """Launch the fused halves with token counts on both sides of `sizes.FEW_TOKENS`."""
    for tokens in (16, 37, 3001):
        _train_step(tokens)


def _train_step(tokens: int, phi_dtype: torch.dtype = torch.bfloat16, separate_ops: bool = False) -> None:
    """Run two fused connections forward and backward on meta tensors, with `separate_ops` a third of the three ops."""
    n = 4
    width = 4096
    coefficient_count = n * (n + 2)
    x = meta_tensor(tokens, n, width).requires_grad_()
    phi = meta_tensor(n * width, coefficient_count, dtype=phi_dtype).requires_grad_()
    # Triton specialises on alignment. Here b and `alpha_pre` are aligned, and the other two alphas are not.
    b_and_alphas = meta_tensor(coefficient_count + 3, dtype=torch.float32).requires_grad_()
    b, alphas = b_and_alphas.split([coefficient_count, 3])
    gates = MHCWeights(phi, b, *alphas)
    x = _two_sublayers(x, gates, "triton")
    if separate_ops:
        h_pre, h_post, h_res = mhc_coeffs(x, *gates, backend="triton")
        x_in = mhc_pre(x, h_pre, backend="triton")
        x = mhc_post_res(x, x_in, h_post, h_res, backend="triton")
    x.sum().backward()


def _two_sublayers(x: Tensor, gates: MHCWeights, backend: str) -> Tensor:
    """Return the streams after two fused connections with the same weights, around sublayers that do nothing."""
    x_in, pending = fused.enter(x, gates, MHCSettings(), backend)
    x, sums = fused.leave(pending, x_in, following=gates)
    x_in, pending = fused.enter(x, gates, MHCSettings(), backend, sums)
    x, _ = fused.leave(pending, x_in)
    return x


def _split_gates(phi: Tensor, alphas_and_b: Tensor) -> MHCWeights:
    alpha_pre, alpha_post, alpha_res = alphas_and_b[:3]
    return MHCWeights(phi, alphas_and_b[3:], alpha_pre, alpha_post, alpha_res)
