"""GLM-4 MoE (GLM-4.5 to 4.7): partial RoPE, and after some dense layers, a sigmoid router and a shared expert."""

from pathlib import Path
from typing import Any

from ...layers import Block, MoE
from ...ops.moe.arguments import SigmoidScoring
from .common import (
    LLAMA_FEATURES,
    Config,
    Family,
    TransformersDefaults,
    build_block,
    check_expert_counts,
    check_flags,
    check_positive_integers,
    check_positive_numbers,
)

# Other libraries read these entries. transformers takes these values, whatever a config says.
_FIXED_ENTRIES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def glm4_moe(config: Config, layer: int, backend: str) -> Block:
    """Build a block of attention and experts, or in the first `first_k_dense_replace` layers, an MLP."""
    moe = None
    if layer >= config.first_k_dense_replace:
        moe = MoE(
            config.hidden_size,
            config.moe_intermediate_size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
            sigmoid=SigmoidScoring(config.n_group, config.topk_group, config.routed_scaling_factor),
            shared_intermediate=config.n_shared_experts * config.moe_intermediate_size,
            shared_name="shared_experts",
            backend=backend,
        )
    qk_norm_eps = config.rms_norm_eps if config.use_qk_norm else None
    return build_block(config, layer, backend, moe, qkv_bias=config.attention_bias, qk_norm_eps=qk_norm_eps)


class Glm4MoeFamily(Family):
    """Adds the checks of the router's and the experts' entries, and the layers for multi-token prediction."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Complete a transformer's config, and check the experts' sizes and their groups."""
        stored_layers = entries["num_hidden_layers"]
        entries = super().complete_config(entries, overrides, file)
        if entries["num_hidden_layers"] != stored_layers:  # or a real layer would be taken for one of the extra ones
            entries["num_nextn_predict_layers"] = overrides.get("num_nextn_predict_layers", 0)
        del entries["num_mtp_layers"]  # the class's name for `num_nextn_predict_layers`, which files and vLLM use
        check_expert_counts(entries, "n_routed_experts")
        check_positive_integers(entries, "moe_intermediate_size", "n_shared_experts", "n_group")
        check_positive_integers(entries, "topk_group", at_most=entries["n_group"])
        check_positive_numbers(entries, "routed_scaling_factor")
        check_flags(entries, "use_qk_norm")
        for name in ("first_k_dense_replace", "num_nextn_predict_layers"):
            if type(entries[name]) is not int or entries[name] < 0:
                raise ValueError(f"{name} must be a number of layers, not {entries[name]!r}")
        for name, value in _FIXED_ENTRIES.items():
            if entries.get(name, value) != value:
                raise ValueError(f"{name} {entries[name]!r} is not supported; this family has {value}")

        group_size, remainder = divmod(entries["n_routed_experts"], entries["n_group"])
        if remainder or group_size < 2:
            raise ValueError("n_group must divide n_routed_experts into groups of at least 2")
        if entries["num_experts_per_tok"] > entries["topk_group"] * group_size:
            raise ValueError("num_experts_per_tok exceeds the number of experts in topk_group groups")
        return entries

    def unused_prefixes(self, config: Config) -> tuple[str, ...]:
        """Return the names of the layers for multi-token prediction, which are numbered on from the last real one."""
        first = config.num_hidden_layers
        return tuple(f"model.layers.{first + offset}." for offset in range(config.num_nextn_predict_layers))


MODEL_TYPES = {
    "glm4_moe": Glm4MoeFamily(
        block=glm4_moe,
        # transformers has no load-balancing loss for this family, so its coefficient is 0 until a user sets it.
        defaults=TransformersDefaults(
            "glm4_moe", num_nextn_predict_layers=1, output_router_logits=False, router_aux_loss_coef=0.0
        ),
        tokenizers=(),
        features=LLAMA_FEATURES.plus("partial_rotary_factor"),
        unused_layers_entry="num_nextn_predict_layers",
        fp32_weights=(".e_score_correction_bias",),
    )
}
