"""The weights with which RWKV's authors start training."""

import torch
from torch import Tensor, nn

from ....ops.quantized import Weight
from ...checkpoint.files import EMBEDDING, HEAD
from ..common.defaults import Config
from ..common.weights import WeightPlan
from .layouts import LAYER_WEIGHT

# How the names inside a layer begin of the matrices that start at zero, and of those that start at a tenth.
_ZERO_MATRICES = ("att.output", "ffn.value", "att.w1", "att.a1", "att.v1", "att.g1")
_SMALL_MATRICES = ("att.key", "att.w2", "att.a2", "att.v2", "att.g2")
_SHIFT_POWERS = {"att.x_r": 0.2, "att.x_g": 0.2, "att.x_w": 0.9, "att.x_a": 0.9, "att.x_k": 0.7, "att.x_v": 0.7}


def initial_weights(plan: WeightPlan, recipe: str, seed: int) -> dict[str, Weight]:
    """Draw the planned weights by the recipe "authors" or "random", and return them by name.

    The vectors are the authors' in both. In "random" no matrix is zero, so every weight has an effect, as tests and
    benchmarks need.
    """
    generator = torch.Generator(plan.device).manual_seed(seed)
    rounder = plan.rounder()
    weights: dict[str, Weight] = {}
    for name, parameter in plan.parameters.items():
        weight = torch.empty(parameter.shape, dtype=torch.float32, device=plan.device)
        match = LAYER_WEIGHT.fullmatch(name)
        layer, local_name = (int(match[1]), match[2]) if match else (0, name)
        if weight.ndim == 1 or local_name == "att.r_k":
            weight[:] = _initial_vector(plan.config, layer, local_name)
        elif recipe == "random":
            weight.normal_(0, 1 if name == EMBEDDING else weight.shape[1] ** -0.5, generator=generator)
        else:
            _initialise_matrix(weight, local_name, generator)
        weight = weight.to(plan.dtype)
        weights[name] = plan.as_held(name, rounder.round(name, weight)) if name in plan.rounded else weight
    return weights


def _initialise_matrix(weight: Tensor, local_name: str, generator: torch.Generator) -> None:
    """Fill a matrix `[outputs, inputs]` as the authors do: most are orthogonal, and what ends a branch is zero."""
    if local_name == EMBEDDING:
        weight.uniform_(-1e-4, 1e-4, generator=generator)
    elif local_name == HEAD:
        vocab_size, hidden_size = weight.shape
        nn.init.orthogonal_(weight, 0.5 * max(vocab_size / hidden_size, 1) ** 0.5, generator)
    elif local_name.startswith(_ZERO_MATRICES):
        weight.zero_()
    else:
        nn.init.orthogonal_(weight, 0.1 if local_name.startswith(_SMALL_MATRICES) else 1, generator)


def _initial_vector(config: Config, layer: int, local_name: str) -> Tensor | float:
    """Return the authors' values `[hidden]` for a vector, or the one value that fills it."""
    # An RWKV block counts its depth among the RWKV blocks, and an attention block among all.
    stack = list(range(config.num_hidden_layers))
    if layer not in config.moba_layers:
        stack = [number for number in stack if number not in config.moba_layers]
    depth = stack.index(layer)
    share_remaining = 1 - depth / len(stack)  # 1 in the first block, and near 0 in the last
    share_passed = depth / max(len(stack) - 1, 1)  # 0 in the first block, and 1 in the last

    channel = torch.arange(config.hidden_size, dtype=torch.float64, device="cpu")
    if local_name in _SHIFT_POWERS:
        return 1 - (channel / config.hidden_size) ** (_SHIFT_POWERS[local_name] * share_remaining)
    if local_name == "ffn.x_k":
        return 1 - (channel / config.hidden_size) ** (share_remaining**4)

    ramp = channel / (config.hidden_size - 1) - 0.5  # from -0.5 to 0.5 across the model's width
    zigzag = channel % config.head_dim / (config.head_dim - 1) * 2 - 1  # from -1 to 1 across each head
    values: dict[str, Tensor | float] = {
        "att.w0": -5.5 + 6 * (ramp + 0.5) ** (1 + share_passed**0.3) + 2.5 * zigzag * zigzag.abs(),
        "att.a0": -0.19 + 0.3 * zigzag * zigzag.abs() + 0.4 * ramp,
        "att.v0": 0.73 - 0.4 * ramp,
        "att.k_k": 0.71 - 0.1 * ramp,
        "att.k_a": 1.02,
        "att.r_k": -0.04,
        "att.ln_x.weight": ((depth + 1) / len(stack)) ** 0.7,
    }
    if local_name in values:
        return values[local_name]
    return 1.0 if local_name.endswith("weight") else 0.0  # a norm's weight or bias
