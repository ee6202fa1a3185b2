"""Realistic bugs, each planted in one layer of a tiny twinpass Qwen3 that is built with `CONFIG`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from twinpass.ops.rotary.reference import rope

HEAD_DIM = 16
CONFIG = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "head_dim": HEAD_DIM,
    "num_hidden_layers": 3,
    "attention_bias": True,
}
LAYER = "model.layers.1"
ATTENTION = f"{LAYER}.self_attn"
MLP = f"{LAYER}.mlp"


class Bug(NamedTuple):
    """A bug, and what `align` should say about it."""

    plant: Callable  # changes the module that it is given
    location: str  # the module or parameter that should be blamed
    phase: str = "forward"
    found_in_bf16: bool = True  # False if the bug is smaller than bfloat16's rounding


def with_gradient_of(value, other):
    """Return a tensor that equals `value` and has the gradient of `other`."""
    return value.detach() + (other - other.detach())


def replace_forward(function):
    """Return a `plant` that makes `function(module, ...)` a module's forward."""
    return lambda module: setattr(module, "forward", partial(function, module))


def _split_heads(x):
    return x.view(len(x), -1, HEAD_DIM)


def _repeat_kv_heads(x):
    return x.repeat_interleave(2, 1)


def replace_attention(rotate_q=rope, rotate_k=rope, repeat_kv=_repeat_kv_heads, mask=torch.tril, scale=0.25):
    """Return a `plant` for attention over one sequence. With the defaults it is right."""

    def forward(self, hidden, sequences, rope_tables):
        q = rotate_q(self.q_norm(_split_heads(self.q_proj(hidden))), *rope_tables)
        k = rotate_k(self.k_norm(_split_heads(self.k_proj(hidden))), *rope_tables)
        v = _split_heads(self.v_proj(hidden))
        q, k, v = (x.transpose(0, 1) for x in (q, repeat_kv(k), repeat_kv(v)))
        allowed = mask(torch.ones(len(hidden), len(hidden), dtype=torch.bool, device=hidden.device))
        attended = F.scaled_dot_product_attention(q, k, v, allowed, scale=scale)
        return self.o_proj(attended.transpose(0, 1).flatten(1))

    return replace_forward(forward)


def _replace_block(attention_residual=lambda x: x, mlp_residual=lambda x, normed: x):
    """Return a `plant` for a decoder block whose residuals come from these functions. With the defaults it is right."""

    def forward(self, x, sequences, rope_tables):
        x = attention_residual(x) + self.self_attn(self.input_layernorm(x), sequences, rope_tables)
        normed = self.post_attention_layernorm(x)
        return mlp_residual(x, normed) + self.mlp(normed)

    return replace_forward(forward)


def _rope_one_position_late(x, cos, sin):
    return rope(rope(x, cos, sin), cos[1].expand_as(cos), sin[1].expand_as(sin))


def _interleaved_rope(x, cos, sin):
    order = torch.arange(x.shape[-1]).view(-1, 2).T.flatten()
    return rope(x[..., order], cos, sin)[..., order.argsort()]


def _change_rope_base(module):
    frequencies = 1 / 500_000 ** (torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    module.frequency_bits = type(module)(frequencies).frequency_bits.to(module.frequency_bits.device)


def _transpose_weight(module):
    module.weight.data.copy_(module.weight.T.clone())


def _linear_without_bias(self, x):
    return F.linear(x, self.weight)


def _linear_with_bf16_accumulator(self, x):
    total = 0
    for columns in torch.arange(x.shape[1]).split(8):
        total = (total + x[:, columns].float() @ self.weight[:, columns].T.float()).bfloat16()
    return total.to(x.dtype)


def _linear_one_percent_too_large(self, x):
    return 1.01 * F.linear(x, self.weight)


def _linear_with_a_wrong_last_row(self, x):
    return F.linear(torch.cat([x[:-1], x[-2:-1]]), self.weight)


def _mlp_with_gate_and_up_swapped(self, hidden):
    return self.down_proj(F.silu(self.up_proj(hidden)) * self.gate_proj(hidden))


def _norm_backward_without_the_mean_term(self, x):
    scale = (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt().detach()
    return self.weight * (x * scale).to(x.dtype)


def _silu_backward_without_the_second_term(self, hidden):
    gate = self.gate_proj(hidden)
    activated = with_gradient_of(F.silu(gate), gate * gate.sigmoid().detach())
    return self.down_proj(activated * self.up_proj(hidden))


def _weight_gradient_without_the_first_row(self, x):
    return torch.cat([F.linear(x[:1], self.weight.detach()), F.linear(x[1:], self.weight)])


def _linear_without_bias_gradient(self, x):
    return F.linear(x, self.weight, self.bias.detach())


BUGS = {
    "norm eps": Bug(lambda norm: setattr(norm, "eps", 1e-5), "model.layers.0.input_layernorm", found_in_bf16=False),
    "RoPE base": Bug(_change_rope_base, "model.rotary_emb"),
    "position offset": Bug(replace_attention(rotate_q=_rope_one_position_late), ATTENTION),
    "interleaved RoPE": Bug(replace_attention(rotate_q=_interleaved_rope, rotate_k=_interleaved_rope), ATTENTION),
    "mask shows the next token": Bug(replace_attention(mask=lambda ones: ones.tril(1)), ATTENTION),
    "mask hides old tokens": Bug(replace_attention(mask=lambda ones: ones.tril().triu(-20)), ATTENTION),
    "GQA head order": Bug(replace_attention(repeat_kv=lambda x: x.repeat(1, 2, 1)), ATTENTION),
    "softmax scale": Bug(replace_attention(scale=0.125), ATTENTION),
    "transposed weight": Bug(_transpose_weight, f"{ATTENTION}.o_proj"),
    "dropped bias": Bug(replace_forward(_linear_without_bias), f"{ATTENTION}.k_proj"),
    "bf16 accumulator": Bug(replace_forward(_linear_with_bf16_accumulator), f"{MLP}.down_proj", found_in_bf16=False),
    "1% scale": Bug(replace_forward(_linear_one_percent_too_large), f"{MLP}.up_proj"),
    "one wrong row": Bug(replace_forward(_linear_with_a_wrong_last_row), f"{MLP}.gate_proj"),
    "gate and up swapped": Bug(replace_forward(_mlp_with_gate_and_up_swapped), MLP),
    "residual after the norm": Bug(_replace_block(mlp_residual=lambda x, normed: normed), LAYER),
    "norm backward": Bug(replace_forward(_norm_backward_without_the_mean_term), f"{LAYER}.input_layernorm", "backward"),
    "SiLU backward": Bug(replace_forward(_silu_backward_without_the_second_term), MLP, "backward"),
    "detached residual": Bug(_replace_block(attention_residual=torch.Tensor.detach), LAYER, "backward"),
    "weight gradient skips a row": Bug(
        replace_forward(_weight_gradient_without_the_first_row), f"{MLP}.down_proj.weight", "backward"
    ),
    "no bias gradient": Bug(replace_forward(_linear_without_bias_gradient), f"{ATTENTION}.v_proj.bias", "backward"),
}


def plant(model, name):
    """Plant the bug of this name in the model, and return the model."""
    bug = BUGS[name]
    module_name = bug.location.removesuffix(".weight").removesuffix(".bias")
    bug.plant(model.get_submodule(module_name))
    return model
