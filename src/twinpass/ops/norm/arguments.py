"""An RMSNorm's parameters, as the kernels take them that apply the norm on the way to something else."""

from typing import NamedTuple

from torch import Tensor


class RowNorm(NamedTuple):
    """The arguments of `rms_norm` after its input."""

    weight: Tensor  # [C]
    eps: float
    zero_centered: bool = False  # whether the scale is 1 + weight
