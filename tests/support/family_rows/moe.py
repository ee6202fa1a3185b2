"""The rows of the families with experts, other than Qwen's."""

from .row import FamilyRow, widths

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "truncate": False}

ROWS = {
    "granitemoe": FamilyRow("granitemoe"),
    "mixtral": FamilyRow(
        "mixtral",
        tiny={"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 30},
        real=widths(4096, 14336, 32, 8, 128) | {"num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "gpt_oss": FamilyRow(
        "gpt_oss",
        tiny={"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 12, "rope_parameters": _YARN},
        real=widths(2880, 2880, 64, 8, 64, layers=2) | {"num_local_experts": 6, "sliding_window": 128},
    ),
    "glm4_moe": FamilyRow(
        "glm4_moe",
        tiny={
            "moe_intermediate_size": 12,
            "n_routed_experts": 12,
            "num_experts_per_tok": 3,
            "n_group": 3,
            "topk_group": 2,
            "n_shared_experts": 2,
            "routed_scaling_factor": 2.5,
            "attention_bias": True,
            "use_qk_norm": True,
        },
        real=widths(4096, 10944, 96, 8, 128)
        | {"first_k_dense_replace": 0, "n_routed_experts": 12, "attention_bias": True, "use_qk_norm": True},
    ),
}
