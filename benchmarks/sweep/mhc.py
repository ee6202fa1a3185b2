"""Candidate launch sizes of the mHC kernels, and the calls that time them. The streams are four, in bf16."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from twinpass.ops.mhc import kernels, kernels_backward, kernels_sinkhorn, sizes
from twinpass.ops.mhc.arguments import MHCSettings
from twinpass.ops.mhc.sizes import MHCTile

__all__ = ["SEARCH", "calls", "sizes"]

Shape = tuple[int, int]  # the tokens, and the width of a stream
SHAPES = ((8192, 4096), (16_384, 1024))
STREAMS = 4
COEFFICIENTS = STREAMS * (STREAMS + 2)


def _tiles(per_thread: range, **choices: Iterable[int]) -> list[MHCTile]:
    """Return each combination of the fields' choices in which a thread's number of elements is in `per_thread`."""
    tiles = [MHCTile(**dict(zip(choices, values, strict=True))) for values in product(*choices.values())]
    return [tile for tile in tiles if tile.tokens * tile.columns // (32 * tile.warps) in per_thread]


_PROJECT = _tiles(range(32, 65), tokens=(64, 128), columns=(64, 128, 256), warps=(4, 8), stages=(3, 4), splits=(2, 4))
_POST_PROJECT = _tiles(range(8, 17), tokens=(16, 32, 64), columns=(64, 128), warps=(4, 8), stages=(1, 3), splits=(4, 8))
_ELEMENTWISE = _tiles(range(8, 33), tokens=(1, 2), columns=(512, 1024, 2048), warps=(1, 2, 4, 8))
_INNER_PRODUCTS = [MHCTile(tokens=1, columns=0, warps=warps) for warps in (1, 2, 4)]
_SINKHORN = [MHCTile(tokens=tokens, columns=0, warps=warps) for tokens, warps in ((4, 2), (8, 4), (16, 4), (32, 8))]
_TRAINED_PHI = _tiles(
    range(8, 17), tokens=(16, 32), columns=(64, 128), warps=(4, 8), stages=(1, 2, 3), programs=(264, 528)
)
_FROZEN_PHI = _tiles(range(8, 17), tokens=(16, 32), columns=(64, 128), warps=(4, 8), stages=(1, 3), programs=(2112,))

# For each call that is timed: the name of its rule in `sizes`, and that rule's candidates.
_CANDIDATES = {
    "project": ("project", _PROJECT),
    "post_project": ("post_project", _POST_PROJECT),
    "coefficients": ("pre", _ELEMENTWISE),
    "post": ("post", _ELEMENTWISE),
    "pre_backward": ("inner_products", _INNER_PRODUCTS),
    "post_backward": ("inner_products", _INNER_PRODUCTS),
    "coefficients_backward": ("coefficients_backward", _SINKHORN),
    "streams_backward": ("streams_backward", _TRAINED_PHI),
    "frozen_backward": ("streams_backward", _FROZEN_PHI),
}
SEARCH = {name: (rule, dict.fromkeys(SHAPES, tiles)) for name, (rule, tiles) in _CANDIDATES.items()}


@cache
def calls(shape: Shape, device: str) -> dict[str, Callable[[], Any]]:
    """Return the call for each name in `SEARCH`. Values do not matter, so a tensor also stands for its gradient."""
    tokens, width = shape

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.rand(shape, dtype=dtype, device=device)

    x = new(tokens, STREAMS, width, dtype=torch.bfloat16)
    grad_out = new(tokens, STREAMS, width, dtype=torch.bfloat16)
    update = new(tokens, width, dtype=torch.bfloat16)  # it also stands for the sublayer's input
    phi = new(STREAMS * width, COEFFICIENTS, dtype=torch.bfloat16)
    b_and_alphas = (new(COEFFICIENTS), new(), new(), new())
    sums = new(tokens, 4, COEFFICIENTS + 1)  # in four splits
    mix = new(tokens, COEFFICIENTS + 1)
    h_pre = h_post = new(tokens, STREAMS)
    h_res = new(tokens, STREAMS, STREAMS)
    grad_projection = new(tokens, COEFFICIENTS, dtype=torch.bfloat16)
    rms_factor = new(tokens)
    settings = MHCSettings()
    exact = False
    with_x_in = True

    def coefficients_backward() -> Any:
        constants = (settings.tmax, settings.sinkhorn_eps, settings.post_mult, settings.transpose)
        return kernels_sinkhorn.mhc_coefficients_backward(x, mix, phi, *b_and_alphas, h_pre, h_post, h_res, *constants)

    def streams_backward(needs_grad_phi: bool) -> Any:
        return kernels_backward.mhc_streams_backward(
            x, update, h_pre, grad_out, h_res, phi, grad_projection, rms_factor, needs_grad_phi
        )

    return {
        "project": partial(kernels.mhc_project, x, phi, exact),
        "post_project": partial(kernels.mhc_post_project, x, update, h_post, h_res, phi, exact),
        "coefficients": partial(kernels_sinkhorn.mhc_coefficients, x, sums, *b_and_alphas, with_x_in, *settings),
        "post": partial(kernels.mhc_post, x, update, h_post, h_res),
        "pre_backward": partial(kernels_backward.mhc_h_pre_backward, update, x),
        "post_backward": partial(kernels_backward.mhc_post_backward, grad_out, x, update, h_post),
        "coefficients_backward": coefficients_backward,
        "streams_backward": partial(streams_backward, needs_grad_phi=True),
        "frozen_backward": partial(streams_backward, needs_grad_phi=False),
    }
