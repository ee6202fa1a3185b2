"""Fused ops. Each has Triton kernels and a plain PyTorch twin (`reference.py`), chosen by `backend=`."""

from .activation import squared_relu, swiglu
from .attention import PagedBatch, Partial, WindowBatch, causal_attention, paged_attention, partial_attention
from .logprobs import head_loss, logprobs
from .lora import DenseLora, add_lora
from .matmul import linear, linear_parts, norm_linear
from .mhc import mhc_coeffs, mhc_post_res, mhc_pre
from .moba import ChunkBatch, moba, paged_moba
from .moe import moe_experts, moe_route
from .moe.arguments import ExpertLora, Factors
from .norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .rotary import rope, rope_cache
from .sampling import cutoff, penalize, sample
from .shift import token_shift
from .timemix import value_residual, wkv7_inputs, wkv7_output
from .wkv7 import StateBatch, wkv7, wkv7_slots

__all__ = [
    "ChunkBatch",
    "DenseLora",
    "ExpertLora",
    "Factors",
    "PagedBatch",
    "Partial",
    "StateBatch",
    "WindowBatch",
    "add_layer_norm",
    "add_lora",
    "add_rms_norm",
    "causal_attention",
    "cutoff",
    "head_loss",
    "layer_norm",
    "linear",
    "linear_parts",
    "logprobs",
    "mhc_coeffs",
    "mhc_post_res",
    "mhc_pre",
    "moba",
    "moe_experts",
    "moe_route",
    "norm_linear",
    "paged_attention",
    "paged_moba",
    "partial_attention",
    "penalize",
    "rms_norm",
    "rope",
    "rope_cache",
    "sample",
    "squared_relu",
    "swiglu",
    "token_shift",
    "value_residual",
    "wkv7",
    "wkv7_inputs",
    "wkv7_output",
    "wkv7_slots",
]
