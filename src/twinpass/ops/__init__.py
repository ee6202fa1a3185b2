"""Fused ops. Each has Triton kernels and a plain PyTorch twin (`reference.py`), chosen by `backend=`."""

from .activation import swiglu
from .attention import PagedBatch, paged_attention
from .logprobs import logprobs
from .matmul import linear, linear_parts, norm_linear
from .mhc import mhc_coeffs, mhc_post_res, mhc_pre
from .moe import moe_experts, moe_route
from .moe.types import ExpertLora, Factors
from .norm import add_rms_norm, rms_norm
from .rotary import rope, rope_cache
from .sampling import cutoff, penalize, sample

__all__ = [
    "ExpertLora",
    "Factors",
    "PagedBatch",
    "add_rms_norm",
    "cutoff",
    "linear",
    "linear_parts",
    "logprobs",
    "mhc_coeffs",
    "mhc_post_res",
    "mhc_pre",
    "moe_experts",
    "moe_route",
    "norm_linear",
    "paged_attention",
    "penalize",
    "rms_norm",
    "rope",
    "rope_cache",
    "sample",
    "swiglu",
]
