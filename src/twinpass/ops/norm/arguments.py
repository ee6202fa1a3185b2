"""Norms and factors, as the kernels take them that apply them on the way to something else."""

from typing import NamedTuple

from torch import Tensor


class RowNorm(NamedTuple):
    """The arguments of `rms_norm` after its input."""

    weight: Tensor  # [C]
    eps: float
    zero_centered: bool = False  # whether the scale is 1 + weight


class ResidualTransform(NamedTuple):
    """What a residual goes through before it is added: any norm, as in Gemma, and then a factor, as in Granite."""

    norm: RowNorm | None = None
    scale: float = 1.0
