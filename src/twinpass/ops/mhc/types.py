"""The weights and the settings of a hyper-connection, as the mHC ops pass them around."""

from typing import NamedTuple

from torch import Tensor


class MHCWeights(NamedTuple):
    """The learned weights of a hyper-connection between n streams of width C.

    A token has `M = n * (n + 2)` coefficients, in this order: n of `h_pre`, n of `h_post` and `n * n` of `h_res`.
    Their logits are `alpha * mix + b`, where `mix` is the token's RMS-normalised streams, flattened, times phi.
    """

    phi: Tensor  # [n * C, M]
    b: Tensor  # [M]
    alpha_pre: Tensor  # each alpha is [] or [1]
    alpha_post: Tensor
    alpha_res: Tensor


class MHCSettings(NamedTuple):
    """The constants with which a hyper-connection turns logits into coefficients."""

    tmax: int = 20  # the number of Sinkhorn's iterations
    rms_eps: float = 1e-6  # added to the mean square of the streams
    pre_eps: float = 0.0  # added to `h_pre`
    sinkhorn_eps: float = 1e-6  # added to the matrix that the iteration starts from, and to each sum it divides by
    post_mult: float = 2.0  # multiplies `h_post`
    transpose: bool = False  # `h_res` comes transposed, ready to be applied as `h_res[o, i]`
