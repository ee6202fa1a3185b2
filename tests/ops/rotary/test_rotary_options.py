"""Partial RoPE, the kinds of QK norm, the query scale and skipped gates, as the families combine them."""

from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from tests.ops.rotary.test_rotary import random_cos_and_sin
from tests.support.rule import check_op, error
from twinpass import ops
from twinpass.layers import Packed, RMSNorm
from twinpass.layers.rotary import Rope
from twinpass.layers.state import kv
from twinpass.ops.rotary import kernels_backward, rope_stacked
from twinpass.ops.rotary.reference import split_stack


class Layer(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    rotated: int
    norm: str | None = None  # "zero-centered" on each head, or "across heads"
    gated: bool = False
    scaled: bool = False


LAYERS = {
    "qwen3_5": Layer(16, 4, 256, rotated=64, norm="zero-centered", gated=True),
    "olmo2": Layer(10, 3, 128, rotated=128, norm="across heads"),
    "phi4_mini": Layer(3, 1, 128, rotated=96),
    "few_channels": Layer(3, 1, 128, rotated=24, norm="zero-centered"),
    "ministral3": Layer(2, 1, 128, rotated=128, scaled=True),
    "smollm3": Layer(2, 1, 128, rotated=0),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def random_inputs(layer, tokens, device, dtype):
    """Return a stack with its two norm weights, the cosines and sines, and the options of `rope_stacked`."""
    heads = layer.q_heads * (1 + layer.gated) + 2 * layer.kv_heads
    qkv = torch.randn(tokens, heads, layer.head_dim, device=device, dtype=dtype)
    normed_heads = (layer.q_heads, layer.kv_heads) if layer.norm == "across heads" else (1, 1)
    weights = [qkv.new_empty(count * layer.head_dim).normal_() if layer.norm else None for count in normed_heads]
    options = {
        "eps": 0.1,
        "zero_centered": layer.norm == "zero-centered",
        "query_scale": 1 + torch.rand(tokens, device=device) if layer.scaled else None,
        "gated": layer.gated,
    }
    return [qkv, *weights], random_cos_and_sin(tokens, layer.rotated, device), options


@each_layer
def test_the_twin_computes_what_transformers_does(layer):
    (qkv, *weights), (cos, sin), options = random_inputs(layer, 3, "cpu", torch.float32)
    queries, k, v = qkv.split([qkv.shape[1] - 2 * layer.kv_heads, layer.kv_heads, layer.kv_heads], 1)
    q = queries.reshape(3, layer.q_heads, -1)[..., : layer.head_dim]

    def normalise(x, weight):
        if weight is None:
            return x
        norm = (Gemma3RMSNorm if options["zero_centered"] else Olmo2RMSNorm)(len(weight), eps=options["eps"])
        norm.weight.data = weight
        return norm(x.reshape(-1, len(weight))).view(x.shape)

    q, k = apply_rotary_pos_emb(*map(normalise, (q, k), weights), cos, sin)
    if layer.scaled:
        q = q * options["query_scale"][:, None, None]
    for ours, expected in zip(rope_stacked(qkv, cos, sin, layer.kv_heads, *weights, **options), (q, k, v), strict=True):
        assert error(ours, expected) < 1e-6


@each_layer
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float32, marks=pytest.mark.interpreter),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_and_their_gradients(device, dtype, layer, monkeypatch):
    monkeypatch.setattr(kernels_backward, "MAX_SUMMING_PROGRAMS", 2)  # so that one program takes two tokens
    tensors, angles, options = random_inputs(layer, 3, device, dtype)

    def rotate(qkv, q_weight, k_weight, backend):
        return rope_stacked(qkv, *angles, layer.kv_heads, q_weight, k_weight, **options, backend=backend)

    check_op(rotate, tensors)


@pytest.mark.gpu
@each_layer
def test_training_and_steps_of_any_size_have_one_set_of_bits(layer):
    tokens = 2000
    (qkv, *weights), (cos, sin), options = random_inputs(layer, tokens, "cuda", torch.bfloat16)
    q, k, v = rope_stacked(qkv, cos, sin, layer.kv_heads, *weights, **options)
    query_scale = options.pop("query_scale")
    for count in (500, tokens):
        cache = qkv.new_empty(2, tokens // 50, layer.kv_heads, 50, layer.head_dim)
        slots = torch.arange(count, device="cuda", dtype=torch.int32)
        step_scale = query_scale[:count] if layer.scaled else None
        step_q = ops.rope_cache(
            qkv[:count], cos[:count], sin[:count], cache, slots, *weights, query_scale=step_scale, **options
        )
        assert torch.equal(step_q, q[:count])
        assert torch.equal(cache.transpose(2, 3).flatten(1, 2)[:, :count], torch.stack([k, v])[:, :count])

    if layer.norm != "across heads" and layer.rotated % 16 == 0:  # Otherwise training always takes the stack.
        raw_q, raw_k, _ = split_stack(qkv, layer.kv_heads, options.pop("gated"))
        assert torch.equal(ops.rope(raw_q, cos, sin, weights[0], scale=query_scale, **options), q)
        assert torch.equal(ops.rope(raw_k, cos, sin, weights[1], **options), k)


@pytest.mark.parametrize(("name", "takes_stack"), [("olmo2", True), ("few_channels", True), ("qwen3_5", False)])
def test_training_takes_the_stack_where_only_its_kernel_has_the_engines_bits(name, takes_stack):
    layer = LAYERS[name]._replace(q_heads=4, kv_heads=2)
    (qkv, *weights), angles, _ = random_inputs(layer, 3, "cpu", torch.float32)
    norms = tuple(RMSNorm(len(weight), 0.1) for weight in weights)
    state = kv.KVState(0, layer.q_heads, layer.kv_heads, layer.head_dim)
    with patch.object(kv, "rope_stacked", wraps=rope_stacked) as stacked:
        Packed([3], "cpu").attend(state, *state.split(qkv), norms, Rope(*angles))
    assert stacked.called == takes_stack


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gated": True}, "even number of heads"),
        ({"query_scale": torch.ones(3)}, "scale must have shape"),
        ({"q_weight": torch.ones(3 * 8), "k_weight": torch.ones(8)}, "k_weight must have shape"),
    ],
)
def test_options_that_do_not_fit_the_stack_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rope_stacked(torch.zeros(2, 7, 8), *random_cos_and_sin(2, 4), kv_heads=2, **options)
