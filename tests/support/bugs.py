"""Realistic bugs, each planted in one layer of a twinpass model."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from twinpass.ops.rotary.reference import rope

CONFIG = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "num_hidden_layers": 3, "attention_bias": True}
LAYER = "model.layers.1"


class Bug(NamedTuple):
    plant: object  # changes the module
    where: str
    in_bf16: bool  # whether bf16 resolves it
    phase: str = "forward"


def forward(function):
    return lambda module: setattr(module, "forward", partial(function, module))


def attention(rotate_q=rope, rotate_k=rope, group=lambda x: x.repeat_interleave(2, 1), mask=torch.tril, scale=0.25):
    """Attention over one sequence, right by default."""

    def run(self, h, seqs, tables):
        q = rotate_q(self.q_norm(self._heads(self.q_proj(h))), *tables)
        k = rotate_k(self.k_norm(self._heads(self.k_proj(h))), *tables)
        q, k, v = (x.transpose(0, 1) for x in (q, group(k), group(self._heads(self.v_proj(h)))))
        allowed = mask(torch.ones(len(h), len(h), dtype=torch.bool, device=h.device))
        return self.o_proj(F.scaled_dot_product_attention(q, k, v, allowed, scale=scale).transpose(0, 1).flatten(1))

    return forward(run)


def _late(x, cos, sin):
    return rope(rope(x, cos, sin), cos[1].expand_as(cos), sin[1].expand_as(sin))


def _interleaved(x, cos, sin):
    order = torch.arange(x.shape[-1]).view(-1, 2).T.flatten()
    return rope(x[..., order], cos, sin)[..., order.argsort()]


def _rope_base(module):
    frequencies = 1 / 500_000 ** (torch.arange(0, 16, 2) / 16)
    module.frequency_bits = type(module)(frequencies).frequency_bits.to(module.frequency_bits.device)


def _bf16_accumulator(self, x):
    total = 0
    for columns in torch.arange(x.shape[1]).split(8):
        total = (total + x[:, columns].float() @ self.weight[:, columns].T.float()).bfloat16()
    return total.to(x.dtype)


def _one_wrong_row(self, x):
    return F.linear(torch.cat([x[:-1], x[-2:-1]]), self.weight)


def with_gradient_of(value, other):
    return value.detach() + (other - other.detach())


def _norm_without_the_mean_term(self, x):
    scale = (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt().detach()
    return self.weight * (x * scale).to(x.dtype)


def _silu_without_the_second_term(self, h):
    gate = self.gate_proj(h)
    return self.down_proj(with_gradient_of(F.silu(gate), gate * gate.sigmoid().detach()) * self.up_proj(h))


def _weight_gradient_without_the_first_row(self, x):
    return torch.cat([F.linear(x[:1], self.weight.detach()), F.linear(x[1:], self.weight)])


def _block(first=lambda x: x, second=lambda x, h: x):
    def run(self, x, seqs, tables):
        x = first(x) + self.self_attn(self.input_layernorm(x), seqs, tables)
        h = self.post_attention_layernorm(x)
        return second(x, h) + self.mlp(h)

    return forward(run)


ATTENTION, MLP = f"{LAYER}.self_attn", f"{LAYER}.mlp"
BUGS = {
    "norm eps": Bug(lambda m: setattr(m, "eps", 1e-5), "model.layers.0.input_layernorm", False),
    "RoPE base": Bug(_rope_base, "model.rotary_emb", True),
    "position offset": Bug(attention(rotate_q=_late), ATTENTION, True),
    "interleaved RoPE": Bug(attention(_interleaved, _interleaved), ATTENTION, True),
    "mask shows the next token": Bug(attention(mask=lambda ones: ones.tril(1)), ATTENTION, True),
    "mask hides old tokens": Bug(attention(mask=lambda ones: ones.tril().triu(-20)), ATTENTION, True),
    "GQA head order": Bug(attention(group=lambda x: x.repeat(1, 2, 1)), ATTENTION, True),
    "softmax scale": Bug(attention(scale=0.125), ATTENTION, True),
    "transposed weight": Bug(lambda m: m.weight.data.copy_(m.weight.T.clone()), f"{ATTENTION}.o_proj", True),
    "dropped bias": Bug(forward(lambda m, x: F.linear(x, m.weight)), f"{ATTENTION}.k_proj", True),
    "bf16 accumulator": Bug(forward(_bf16_accumulator), f"{MLP}.down_proj", False),
    "1% scale": Bug(forward(lambda m, x: 1.01 * F.linear(x, m.weight)), f"{MLP}.up_proj", True),
    "one wrong row": Bug(forward(_one_wrong_row), f"{MLP}.gate_proj", True),
    "gate and up swapped": Bug(forward(lambda m, h: m.down_proj(F.silu(m.up_proj(h)) * m.gate_proj(h))), MLP, True),
    "residual after the norm": Bug(_block(second=lambda x, h: h), LAYER, True),
    "norm backward": Bug(forward(_norm_without_the_mean_term), f"{LAYER}.input_layernorm", True, "backward"),
    "SiLU backward": Bug(forward(_silu_without_the_second_term), MLP, True, "backward"),
    "detached residual": Bug(_block(first=torch.Tensor.detach), LAYER, True, "backward"),
    "weight gradient skips a row": Bug(
        forward(_weight_gradient_without_the_first_row), f"{MLP}.down_proj.weight", True, "backward"
    ),
    "no bias gradient": Bug(
        forward(lambda m, x: F.linear(x, m.weight, m.bias.detach())), f"{ATTENTION}.v_proj.bias", True, "backward"
    ),
}


def plant(model, name):
    BUGS[name].plant(model.get_submodule(BUGS[name].where.removesuffix(".weight").removesuffix(".bias")))
    return model
