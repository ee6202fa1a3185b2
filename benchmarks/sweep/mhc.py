"""The launch sizes of the mHC kernels."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from twinpass.ops.mhc import kernels, kernels_backward, sizes
from twinpass.ops.mhc.sizes import Tile
from twinpass.ops.mhc.types import MHCSettings

__all__ = ["SEARCH", "calls", "sizes"]

Shape = tuple[int, int]  # tokens and width, of four bf16 streams
SHAPES = ((8192, 4096), (16_384, 1024))


def _tiles(tokens: Any, columns: Any, warps: Any, stages: Any, groups: Any, each: range) -> list[Tile]:
    """Those in which a thread has a number of elements in `each`."""
    tiles = (Tile(*choice) for choice in product(tokens, columns, warps, stages, groups))
    return [tile for tile in tiles if tile.tokens * tile.columns // (32 * tile.warps) in each]


_ROWS = _tiles((1, 2), (512, 1024, 2048), (1, 2, 4, 8), (1,), (1,), range(8, 33))
_WARPS = [Tile(1, 0, warps) for warps in (1, 2, 4)]
# By what is timed: the rule in `sizes`, and its candidates.
_CANDIDATES = {
    "project": ("project", _tiles((64, 128), (64, 128, 256), (4, 8), (3, 4), (2, 4), range(32, 65))),
    "post_project": ("post_project", _tiles((16, 32, 64), (64, 128), (4, 8), (1, 3), (4, 8), range(8, 17))),
    "coefficients": ("pre", _ROWS),
    "post": ("post", _ROWS),
    "pre_backward": ("products", _WARPS),
    "post_backward": ("products", _WARPS),
    "coefficients_backward": ("sinkhorn_backward", [Tile(t, 0, w) for t, w in ((4, 2), (8, 4), (16, 4), (32, 8))]),
    "streams_backward": ("streams_backward", _tiles((16, 32), (64, 128), (4, 8), (1, 2, 3), (264, 528), range(8, 17))),
    "frozen_backward": ("streams_backward", _tiles((16, 32), (64, 128), (4, 8), (1, 3), (2112,), range(8, 17))),
}
SEARCH = {name: (rule, dict.fromkeys(SHAPES, tiles)) for name, (rule, tiles) in _CANDIDATES.items()}


@cache
def calls(shape: Shape, device: str) -> dict[str, Callable[[], Any]]:
    tokens, width = shape

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.rand(shape, dtype=dtype, device=device)

    x, dout, f, phi, draw = (
        new(*shape, dtype=torch.bfloat16)
        for shape in ((tokens, 4, width), (tokens, 4, width), (tokens, width), (4 * width, 24), (tokens, 24))
    )
    h, res, vectors, settings = new(tokens, 4), new(tokens, 4, 4), (new(24), new(), new(), new()), MHCSettings()
    backward = partial(kernels_backward.mhc_streams_backward, x, f, h, dout, res, phi, draw, new(tokens))
    return {
        "project": partial(kernels.mhc_project, x, phi, False),
        "post_project": partial(kernels.mhc_post_project, x, f, h, res, phi, False),
        "coefficients": partial(kernels.mhc_coefficients, x, new(tokens, 4, 25), *vectors, True, *settings),
        "post": partial(kernels.mhc_post, x, f, h, res),
        "pre_backward": partial(kernels_backward.mhc_pre_backward, f, x),
        "post_backward": partial(kernels_backward.mhc_post_backward, dout, x, f, h),
        "coefficients_backward": partial(
            kernels_backward.mhc_coefficients_backward,
            x,
            new(tokens, 25),
            phi,
            *vectors,
            h,
            h,
            res,
            20,
            1e-6,
            2.0,
            False,
        ),
        "streams_backward": partial(backward, True),
        "frozen_backward": partial(backward, False),
    }
