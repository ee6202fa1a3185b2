"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...layers import Block, MoE
from ...ops.moe.arguments import ClampedSwiglu
from ...ops.quantized import Weight
from ..checkpoint.expert_layouts import stacked_layout
from ..checkpoint.files import Destination
from ..checkpoint.quantized_names import QuantizedNames
from .common import (
    WINDOWED_FEATURES,
    Config,
    Family,
    OptimiserRecipe,
    TransformersDefaults,
    WeightPlan,
    build_block,
    check_expert_counts,
    check_positive_numbers,
)
from .common.weights import random_weights


def gpt_oss(config: Config, layer: int, backend: str) -> Block:
    """Build a block of attention with sinks and of experts, whose weights lie transposed as in transformers."""
    moe = MoE(
        config.hidden_size,
        config.intermediate_size,
        config.num_local_experts,
        config.num_experts_per_tok,
        router_name="router",
        bias=True,
        clamp=ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit),
        transposed=True,
        backend=backend,
    )
    bias = config.attention_bias
    return build_block(config, layer, backend, moe, qkv_bias=bias, o_bias=bias, sinks=True)


class GptOssFamily(Family):
    """Adds the checks of the experts' entries, and the names that unsloth gives the experts and the router."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Complete a transformer's config, and check the experts' counts and their activation."""
        entries = super().complete_config(entries, overrides, file)
        check_expert_counts(entries, "num_local_experts")
        check_positive_numbers(entries, "swiglu_alpha", "swiglu_limit")
        return entries

    def find_destinations(self, parameters: Mapping[str, Tensor], stored: Container[str]) -> dict[str, Destination]:
        """Name every tensor that a checkpoint must hold.

        So that bitsandbytes can quantise them, unsloth's files have an `nn.Linear` for each expert's projections, as in
        `experts.down_projs.0.weight`, and one inside the router.
        """
        destinations = super().find_destinations(parameters, stored)
        for name, parameter in parameters.items():
            is_bias = name.endswith("bias")
            ending = "bias" if is_bias else "weight"
            projections = name.removesuffix("_bias") + "s"
            if (linear_name := name.replace(".router.", ".router.linear.")) in stored:
                destinations[linear_name] = destinations.pop(name)
            elif f"{projections}.0.{ending}" in stored:
                del destinations[name]
                for expert in range(len(parameter)):
                    destinations[f"{projections}.{expert}.{ending}"] = Destination(name, (expert,), not is_bias)
        return destinations

    def initial_weights(self, plan: WeightPlan, seed: int) -> dict[str, Weight]:
        """Draw the weights of a new model. As in transformers, the sinks and the routers' biases are normal too."""

        def fill_normal(weight: Tensor, generator: torch.Generator) -> None:
            weight.normal_(0, plan.config.initializer_range, generator=generator)

        return random_weights(plan, seed, {".sinks": fill_normal, ".router.bias": fill_normal})


MODEL_TYPES = {
    "gpt_oss": GptOssFamily(
        block=gpt_oss,
        # Older versions of transformers have these two numbers in their code, and not in the config.
        defaults=TransformersDefaults("gpt_oss", swiglu_alpha=1.702, swiglu_limit=7.0),
        tokenizers=(),
        features=WINDOWED_FEATURES,
        expert_layouts=(stacked_layout,),
        quantized_names=QuantizedNames(expert_layout=None),
        optimiser=OptimiserRecipe(no_decay=("_proj_bias",)),
    )
}
