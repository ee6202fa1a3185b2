"""How a model is divided: attention by heads, MLPs and experts by inner channels, and the vocabulary by ids."""

from typing import Any

import torch
from torch import nn

from ...layers import MLP, Attention
from ...layers.moe import Experts
from ...models import CausalLM
from ...models.checkpoint.files import EMBEDDING, HEAD
from ...models.checkpoint.slices import WeightSlice
from ...models.families import is_rwkv
from .group import Group
from .layers import GatheredHead, SummedEmbedding, SummedExperts, SummedLinear


def cuts(whole: CausalLM, rank: int, size: int) -> dict[str, WeightSlice]:
    """By the name of each weight that is divided. Every rank keeps all of the others."""
    if is_rwkv(whole.config):
        raise ValueError("tensor_parallel_size is for the Llama, Qwen and MoE families, not RWKV; use 1")
    found = dict.fromkeys(
        (EMBEDDING, HEAD), WeightSlice(-2, (_share(whole.config.vocab_size, rank, size, "token ids"),))
    )
    for name, module in whole.named_modules():
        outputs: dict[str, range] = {}
        if isinstance(module, Attention):
            heads = _heads(module.state.q_heads, module.state.kv_heads, rank, size)
            q, kv = (range(own.start * module.state.dim, own.stop * module.state.dim) for own in heads)
            outputs, found[f"{name}.o_proj.weight"] = {"q_proj": q, "k_proj": kv, "v_proj": kv}, WeightSlice(-1, (q,))
        elif isinstance(module, MLP):
            own = _share(module.down_proj.in_features, rank, size, "inner channels")
            outputs, found[f"{name}.down_proj.weight"] = {"gate_proj": own, "up_proj": own}, WeightSlice(-1, (own,))
        elif isinstance(module, Experts):
            own = _share(inner := module.down_proj.shape[2], rank, size, "inner channels")
            found[f"{name}.gate_up_proj"] = WeightSlice(-2, (own, range(inner + own.start, inner + own.stop)))
            found[f"{name}.down_proj"] = WeightSlice(-1, (own,))
        for part, span in outputs.items():
            found[f"{name}.{part}.weight"] = WeightSlice(-2, (span,))
            if getattr(module, part).bias is not None:
                found[f"{name}.{part}.bias"] = WeightSlice(-1, (span,))
    return found


def divide(model: CausalLM, group: Group) -> None:
    """Make a model that has no data yet into this rank's part."""
    model.weight_slices = cuts(model, group.rank, group.size)
    for name, cut in model.weight_slices.items():
        owner, _, part = name.rpartition(".")
        shape = cut.shape(model.get_parameter(name).shape)
        setattr(module := model.get_submodule(owner), part, nn.Parameter(torch.empty(shape, device="meta")))
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape
    for module in model.modules():
        if isinstance(module, Attention):
            q, kv = _heads(module.state.q_heads, module.state.kv_heads, group.rank, group.size)
            module.state = module.state._replace(q_heads=len(q), kv_heads=len(kv))
            _become(module.o_proj, SummedLinear, group=group)
        elif isinstance(module, MLP):
            _become(module.down_proj, SummedLinear, group=group)
        elif isinstance(module, Experts):
            _become(module, SummedExperts, group=group)
    shares = [_share(model.config.vocab_size, rank, group.size, "token ids") for rank in range(group.size)]
    _become(model.model.embed_tokens, SummedEmbedding, group=group, shares=shares)
    _become(model.lm_head, GatheredHead, group=group, shares=shares)


def _become(module: nn.Module, kind: type[nn.Module], **attributes: Any) -> None:
    module.__class__ = kind
    vars(module).update(attributes)


def _share(count: int, rank: int, size: int, what: str) -> range:
    """Rank 0 has the most, so what it plans for a step fits the others."""
    if count < size:
        raise ValueError(f"tensor_parallel_size={size} exceeds the model's {count} {what}; lower it")
    each, extra = divmod(count, size)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def _heads(q_heads: int, kv_heads: int, rank: int, size: int) -> tuple[range, range]:
    """With more ranks than KV heads, several keep a copy of one."""
    if size <= kv_heads:
        kv, group = _share(kv_heads, rank, size, "KV heads"), q_heads // kv_heads
        return range(kv.start * group, kv.stop * group), kv
    if size % kv_heads or q_heads % size:
        raise ValueError(
            f"tensor_parallel_size={size} must be at most the model's {kv_heads} KV heads, or a multiple of them that "
            f"divides its {q_heads} query heads"
        )
    return _share(q_heads, rank, size, "heads"), range(first := rank * kv_heads // size, first + 1)
