"""How a model is divided: attention by heads, MLPs and experts by inner channels, and the vocabulary by ids."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ...layers import MLP, Attention
from ...layers.attention import FusedQKVAttention, GatedAttention
from ...layers.embedding import ScaledEmbedding
from ...layers.mlp import FusedGateUpMLP
from ...layers.moe import Experts
from ...layers.state import KVState, declared_states
from ...models import CausalLM
from ...models.checkpoint.files import EMBEDDING, HEAD
from ...models.checkpoint.slices import WeightSlice
from ...models.load import ModelLoader
from ...ops.runtime.backend import ceil_div
from .communicator import Communicator
from .layers import (
    ParallelExperts,
    ParallelLMHead,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelScaledEmbedding,
)

# The axes of a weight `[..., out, in]`. A bias has the last alone.
_OUTPUTS = -2
_INPUTS = -1
# A quantised model's inner channels are dealt out in blocks, since a cut within a group costs speed and memory. It is
# the largest of these with which no rank gets more than `_MAX_IMBALANCE` times an even share.
_CHANNEL_BLOCKS = (128, 64, 32)
_MAX_IMBALANCE = 1.125


def load_rank(loader: ModelLoader, communicator: Communicator) -> CausalLM:
    """Build a rank's part of a model, with its slices of the weights."""
    return loader.build(partial(shard_model, communicator=communicator, quantized=is_quantized(loader)))


def is_quantized(loader: ModelLoader) -> bool:
    """Return whether the model will have quantised weights, from its files or by being quantised as it is read."""
    return loader.quantization is not None or loader.is_checkpoint_quantized


def weight_slices(whole_model: CausalLM, rank: int, size: int, quantized: bool = False) -> dict[str, WeightSlice]:
    """Return, by name, the slice that one of `size` ranks holds of each divided weight. It holds all of the others."""
    for spec in declared_states(whole_model):
        if not isinstance(spec, KVState):
            raise ValueError(
                "tensor_parallel_size divides attention, MLPs and experts, but no layer with another kind of state, "
                f"such as RWKV or Gated DeltaNet, and this model's layer {spec.layer} is one; use 1"
            )
    token_ids = _rank_range(whole_model.config.vocab_size, rank, size, "token ids")
    slices = dict.fromkeys((EMBEDDING, HEAD), WeightSlice(_OUTPUTS, (token_ids,)))
    for module_name, module in whole_model.named_modules():
        slices_by_name = _slices_of_module(module, rank, size, quantized)
        slices |= {f"{module_name}.{name}": part for name, part in slices_by_name.items()}
    return slices


def shard_model(model: CausalLM, communicator: Communicator, quantized: bool = False) -> None:
    """Make a model that has no data yet into this rank's part of it."""
    rank, size = communicator.rank, communicator.size
    model.weight_slices = weight_slices(model, rank, size, quantized)
    for name, weight_slice in model.weight_slices.items():
        module_name, _, parameter_name = name.rpartition(".")
        module = model.get_submodule(module_name)
        shape = weight_slice.shape(model.get_parameter(name).shape)
        setattr(module, parameter_name, nn.Parameter(torch.empty(shape, device="meta")))
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape
    for module in model.modules():
        if isinstance(module, Attention):
            q_heads, kv_heads = _rank_heads(module.state, rank, size)
            module.state = replace(module.state, q_heads=len(q_heads), kv_heads=len(kv_heads))
            _change_class(module.o_proj, RowParallelLinear, communicator=communicator)
        elif isinstance(module, MLP | FusedGateUpMLP):
            _change_class(module.down, RowParallelLinear, communicator=communicator)
        elif isinstance(module, Experts):
            _change_class(module, ParallelExperts, communicator=communicator, adds_down_bias=rank == 0)
    vocab_ranges = [_rank_range(model.config.vocab_size, other, size, "token ids") for other in range(size)]
    embedding = model.model.embed_tokens
    embedding_class = VocabParallelScaledEmbedding if isinstance(embedding, ScaledEmbedding) else VocabParallelEmbedding
    _change_class(embedding, embedding_class, communicator=communicator, vocab_ranges=vocab_ranges)
    _change_class(model.lm_head, ParallelLMHead, communicator=communicator, vocab_ranges=vocab_ranges)


def _slices_of_module(module: nn.Module, rank: int, size: int, quantized: bool) -> dict[str, WeightSlice]:
    """Return a rank's slices of a sublayer's weights, by their names within it."""
    if isinstance(module, Attention):
        return _slices_of_attention(module, rank, size)
    if isinstance(module, FusedGateUpMLP):
        inner_size = module.down.in_features
        channels = _rank_channels(inner_size, rank, size, quantized)
        outputs = _output_slices(module, **{module.gate_up_name: (channels, _shifted(channels, inner_size))})
        return {f"{module.down_name}.weight": WeightSlice(_INPUTS, (channels,))} | outputs
    if isinstance(module, MLP):
        channels = _rank_channels(module.down_proj.in_features, rank, size, quantized)
        outputs = _output_slices(module, gate_proj=(channels,), up_proj=(channels,))
        return {"down_proj.weight": WeightSlice(_INPUTS, (channels,))} | outputs
    if isinstance(module, Experts):
        return _slices_of_experts(module, _rank_channels(module.sizes.intermediate, rank, size, quantized))
    return {}


def _slices_of_experts(module: Experts, channels: range) -> dict[str, WeightSlice]:
    """Return the slices of the experts' weights that hold these inner channels of each. The down bias stays whole."""
    inner_size = module.sizes.intermediate
    if module.interleaved:
        gate_and_up: tuple[range, ...] = (range(2 * channels.start, 2 * channels.stop),)
    else:
        gate_and_up = (channels, _shifted(channels, inner_size))
    outputs_dim = -1 if module.transposed else _OUTPUTS  # transposed weights are [experts, in, out]
    inputs_dim = -2 if module.transposed else _INPUTS
    slices = {
        "gate_up_proj": WeightSlice(outputs_dim, gate_and_up, module.transposed),
        "down_proj": WeightSlice(inputs_dim, (channels,), module.transposed),
    }
    if module.gate_up_proj_bias is not None:
        slices["gate_up_proj_bias"] = WeightSlice(-1, gate_and_up)
    return slices


def _slices_of_attention(module: Attention, rank: int, size: int) -> dict[str, WeightSlice]:
    """Return a rank's slices of an attention layer's weights: those of its heads."""
    if module.qk_norm_across_heads:
        raise ValueError(
            "tensor_parallel_size divides attention by heads, and this model's QK norm spans all of them; use 1"
        )
    state = module.state
    q_heads, kv_heads = _rank_heads(state, rank, size)
    q_channels = _channels(q_heads, state.dim)
    kv_channels = _channels(kv_heads, state.dim)
    if isinstance(module, FusedQKVAttention):
        k_channels = _shifted(kv_channels, state.q_heads * state.dim)
        v_channels = _shifted(k_channels, state.kv_heads * state.dim)
        slices = _output_slices(module, qkv_proj=(q_channels, k_channels, v_channels))
    else:
        q_outputs = _channels(q_heads, 2 * state.dim) if isinstance(module, GatedAttention) else q_channels
        slices = _output_slices(module, q_proj=(q_outputs,), k_proj=(kv_channels,), v_proj=(kv_channels,))
    if module.sinks is not None:
        slices["sinks"] = WeightSlice(-1, (q_heads,))
    return slices | {"o_proj.weight": WeightSlice(_INPUTS, (q_channels,))}


def _channels(heads: range, per_head: int) -> range:
    return range(heads.start * per_head, heads.stop * per_head)


def _shifted(channels: range, offset: int) -> range:
    return range(channels.start + offset, channels.stop + offset)


def _output_slices(module: nn.Module, **channels_of: tuple[range, ...]) -> dict[str, WeightSlice]:
    """Return the slices of weights and biases that give these output channels of the named projections."""
    slices = {}
    for projection, channels in channels_of.items():
        slices[f"{projection}.weight"] = WeightSlice(_OUTPUTS, channels)
        if getattr(module, projection).bias is not None:
            slices[f"{projection}.bias"] = WeightSlice(-1, channels)
    return slices


def _change_class(module: nn.Module, new_class: type[nn.Module], **attributes: Any) -> None:
    """Turn a module into a subclass in place, so that its name, parameters and parent stay."""
    module.__class__ = new_class
    vars(module).update(attributes)


def _rank_range(count: int, rank: int, size: int, what: str) -> range:
    """Return a rank's share of `count` things. Rank 0 has the most, so what it plans for a step fits the others."""
    if count < size:
        raise ValueError(f"tensor_parallel_size={size} exceeds the model's {count} {what}; lower it")
    per_rank, remainder = divmod(count, size)
    return range(rank * per_rank + min(rank, remainder), (rank + 1) * per_rank + min(rank + 1, remainder))


def _rank_channels(count: int, rank: int, size: int, quantized: bool) -> range:
    """Return a rank's share of an MLP's or an expert's inner channels."""
    for block in _CHANNEL_BLOCKS if quantized else ():
        num_blocks = ceil_div(count, block)
        if num_blocks >= size and ceil_div(num_blocks, size) * block <= _MAX_IMBALANCE * count / size:
            blocks = _rank_range(num_blocks, rank, size, "blocks of inner channels")
            return range(blocks.start * block, min(blocks.stop * block, count))
    return _rank_range(count, rank, size, "inner channels")


def _rank_heads(state: KVState, rank: int, size: int) -> tuple[range, range]:
    """Return a rank's query heads and KV heads. With more ranks than KV heads, several keep a copy of one."""
    if size <= state.kv_heads:
        kv_heads = _rank_range(state.kv_heads, rank, size, "KV heads")
        queries_per_kv = state.q_heads // state.kv_heads
        return range(kv_heads.start * queries_per_kv, kv_heads.stop * queries_per_kv), kv_heads
    if size % state.kv_heads or state.q_heads % size:
        raise ValueError(
            f"tensor_parallel_size={size} must be at most the model's {state.kv_heads} KV heads, or a multiple of them "
            f"that divides its {state.q_heads} query heads"
        )
    kv_head = rank * state.kv_heads // size
    return _rank_range(state.q_heads, rank, size, "heads"), range(kv_head, kv_head + 1)
