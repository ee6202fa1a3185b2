"""Random arguments for mHC, with no term small enough to hide in."""

import torch

from twinpass import ops
from twinpass.ops.mhc import fused
from twinpass.ops.mhc.types import MHCSettings, MHCWeights


def gates(n, c, device="cpu", dtype=torch.float32):
    """phi, and b joined with the three alphas: the ratio of two errors in a single number says nothing."""
    phi = torch.randn(n * c, n * (n + 2), device=device) * (n * c) ** -0.5
    return [phi.to(dtype), torch.cat([torch.randn(n * (n + 2)), torch.tensor([0.7, -1.1, 0.9])]).to(device)]


def apart(phi, vector):
    return MHCWeights(phi, vector[:-3], *vector[-3:])


def streams(tokens, n, c, device="cpu", dtype=torch.float32):
    return (torch.randn(tokens, n, c, device=device) * (0.2 + 3 * torch.rand(tokens, 1, 1, device=device))).to(dtype)


def coeffs(x, phi, vector, backend="auto", **settings):
    return ops.mhc_coeffs(x, *apart(phi, vector), backend=backend, **settings)


def two_sublayers(x, phi, vector, backend, **settings):
    """The fused halves, with the second connection's projection made as the first one is left."""
    own, options = apart(phi, vector), MHCSettings(**settings)
    x_in, waiting = fused.enter(x, own, options, backend)
    x, sums = fused.leave(waiting, x_in.sin(), own)
    x_in, waiting = fused.enter(x, own, options, backend, sums)
    return fused.leave(waiting, x_in.sin())[0]


def randomise(model):
    """Gives a model's connections weights like trained ones."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "_hc." in name:
            noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
            scale = len(parameter) ** -0.5 if name.endswith("phi") else 0.2
            parameter.data.copy_(scale * noise + 0.7 * ("alpha" in name) if not name.endswith(".b") else noise)
    return model
