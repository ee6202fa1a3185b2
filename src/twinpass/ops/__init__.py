"""Fused ops. Each has Triton kernels and a plain PyTorch twin (`reference.py`), chosen by `backend=`."""

from .activation import gated_activation, soft_cap, squared_relu, swiglu
from .attention import (
    PagedBatch,
    Partial,
    WindowBatch,
    causal_attention,
    gate_output,
    paged_attention,
    partial_attention,
)
from .gated_delta import gated_delta_rule
from .gated_norm import gated_rms_norm
from .logprobs import head_loss, logprobs, logprobs_and_entropy
from .lora import DenseLora, add_lora
from .matmul import linear, linear_parts, norm_linear
from .mhc import mhc_coeffs, mhc_post_res, mhc_pre
from .moba import ChunkBatch, moba, paged_moba
from .moe import moe_add_shared, moe_experts, moe_route, moe_wide_logits
from .moe.arguments import ClampedSwiglu, ExpertLora, Factors, SharedExpert, SigmoidScoring
from .norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm, rms_norm_add
from .norm.arguments import ResidualTransform, RowNorm
from .quantized import QuantizedWeight, dequantize, quantize
from .rotary import rope, rope_cache
from .sampling import cutoff, penalize, sample
from .shift import token_shift
from .short_conv import short_conv
from .timemix import value_residual, wkv7_inputs, wkv7_output
from .wkv7 import StateBatch, wkv7, wkv7_slots

__all__ = [
    "ChunkBatch",
    "ClampedSwiglu",
    "DenseLora",
    "ExpertLora",
    "Factors",
    "PagedBatch",
    "Partial",
    "QuantizedWeight",
    "ResidualTransform",
    "RowNorm",
    "SharedExpert",
    "SigmoidScoring",
    "StateBatch",
    "WindowBatch",
    "add_layer_norm",
    "add_lora",
    "add_rms_norm",
    "causal_attention",
    "cutoff",
    "dequantize",
    "gate_output",
    "gated_activation",
    "gated_delta_rule",
    "gated_rms_norm",
    "head_loss",
    "layer_norm",
    "linear",
    "linear_parts",
    "logprobs",
    "logprobs_and_entropy",
    "mhc_coeffs",
    "mhc_post_res",
    "mhc_pre",
    "moba",
    "moe_add_shared",
    "moe_experts",
    "moe_route",
    "moe_wide_logits",
    "norm_linear",
    "paged_attention",
    "paged_moba",
    "partial_attention",
    "penalize",
    "quantize",
    "rms_norm",
    "rms_norm_add",
    "rope",
    "rope_cache",
    "sample",
    "short_conv",
    "soft_cap",
    "squared_relu",
    "swiglu",
    "token_shift",
    "value_residual",
    "wkv7",
    "wkv7_inputs",
    "wkv7_output",
    "wkv7_slots",
]
