"""Random arguments for mHC, with no term so small that an error in it could hide.

There are n streams of width c. `vector` is always b followed by the three alphas. They are one tensor because the tests
compare two errors of each gradient, and the ratio of two errors in a single number says nothing.
"""

import torch

from twinpass import ops
from twinpass.ops.mhc import fused
from twinpass.ops.mhc.arguments import MHCSettings, MHCWeights


def gates(n, c, device="cpu", dtype=torch.float32):
    """Return a list of phi, in `dtype`, and the fp32 `vector`."""
    coefficient_count = n * (n + 2)
    phi = torch.randn(n * c, coefficient_count, device=device) * (n * c) ** -0.5
    b = torch.randn(coefficient_count)
    alphas = torch.tensor([0.7, -1.1, 0.9])
    return [phi.to(dtype), torch.cat([b, alphas]).to(device)]


def apart(phi, vector):
    """Return phi and `vector` as the five weights of a connection."""
    b = vector[:-3]
    alpha_pre, alpha_post, alpha_res = vector[-3:]
    return MHCWeights(phi, b, alpha_pre, alpha_post, alpha_res)


def streams(tokens, n, c, device="cpu", dtype=torch.float32):
    """Return streams `[tokens, n, c]` whose RMS differs from token to token."""
    x = torch.randn(tokens, n, c, device=device)
    token_scales = 0.2 + 3 * torch.rand(tokens, 1, 1, device=device)
    return (x * token_scales).to(dtype)


def coeffs(x, phi, vector, backend="auto", **settings):
    """Call `ops.mhc_coeffs` with b and the alphas from `vector`."""
    return ops.mhc_coeffs(x, *apart(phi, vector), backend=backend, **settings)


def two_sublayers(x, phi, vector, backend, **settings):
    """Return the streams after two fused connections around `sin`. Leaving the first makes the second's projection."""
    weights = apart(phi, vector)
    settings = MHCSettings(**settings)
    x_in, pending = fused.enter(x, weights, settings, backend)
    x, sums = fused.leave(pending, x_in.sin(), following=weights)
    x_in, pending = fused.enter(x, weights, settings, backend, sums)
    x, _ = fused.leave(pending, x_in.sin())
    return x


def randomise(model):
    """Give a model's connections weights like trained ones, and return the model."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "_hc." not in name:
            continue
        noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
        if name.endswith("phi"):
            parameter.data.copy_(len(parameter) ** -0.5 * noise)
        elif name.endswith(".b"):
            parameter.data.copy_(noise)
        else:  # an alpha
            parameter.data.copy_(0.2 * noise + 0.7)
    return model
