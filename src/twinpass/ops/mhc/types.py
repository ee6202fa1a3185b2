"""The arguments of mHC's ops, in groups."""

from typing import NamedTuple

from torch import Tensor


class MHCWeights(NamedTuple):
    """What a hyper-connection learns."""

    phi: Tensor
    b: Tensor
    alpha_pre: Tensor
    alpha_post: Tensor
    alpha_res: Tensor


class MHCSettings(NamedTuple):
    tmax: int = 20
    rms_eps: float = 1e-6
    pre_eps: float = 0.0
    sinkhorn_eps: float = 1e-6
    post_mult: float = 2.0
    transpose: bool = False  # the coefficients come transposed, ready to be applied as `h_res[o, i]`
