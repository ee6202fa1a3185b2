"""Fused ops. Each has Triton kernels and a plain PyTorch twin (`reference.py`), chosen by `backend=`."""

from .activation import swiglu
from .attention import PagedBatch, paged_attention
from .matmul import linear, linear_parts, norm_linear
from .mhc import mhc_coeffs, mhc_post_res, mhc_pre
from .norm import add_rms_norm, rms_norm
from .rotary import rope, rope_cache
from .sampling import cutoff, penalize, sample

__all__ = [
    "PagedBatch",
    "add_rms_norm",
    "cutoff",
    "linear",
    "linear_parts",
    "mhc_coeffs",
    "mhc_post_res",
    "mhc_pre",
    "norm_linear",
    "paged_attention",
    "penalize",
    "rms_norm",
    "rope",
    "rope_cache",
    "sample",
    "swiglu",
]
