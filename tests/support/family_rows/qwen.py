"""The rows of Qwen's families."""

from .row import FamilyRow, widths

WINDOW = {"use_sliding_window": True, "sliding_window": 12}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
HYBRID_WITH_EXPERTS = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 24}

REAL_WINDOW = {"use_sliding_window": True, "sliding_window": 200, "max_window_layers": 1}
REAL_HYBRID = {"layer_types": HYBRID["layer_types"], "linear_num_key_heads": 16, "linear_num_value_heads": 32}
REAL_HYBRID_WITH_EXPERTS = widths(2048, 5120, 16, 2, 256, layers=2) | REAL_HYBRID | {"num_experts": 32}

ROWS = {
    "qwen2": FamilyRow("qwen2", WINDOW | {"max_window_layers": 1}, widths(896, 4864, 14, 2, 64, 2) | REAL_WINDOW),
    "qwen3": FamilyRow("qwen3", WINDOW | {"max_window_layers": 1}, widths(1024, 3072, 16, 8, 128, 2) | REAL_WINDOW),
    "qwen3_moe": FamilyRow("qwen3_moe", WINDOW | {"sliding_window": 28}),  # wide enough that pages run out
    "qwen3_5": FamilyRow("qwen3_5_text", HYBRID, widths(2560, 9216, 16, 4, 256, layers=2) | REAL_HYBRID),
    "qwen3_5_moe": FamilyRow("qwen3_5_moe_text", HYBRID_WITH_EXPERTS, REAL_HYBRID_WITH_EXPERTS),
    "qwen3_next": FamilyRow(
        "qwen3_next",
        HYBRID_WITH_EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
        REAL_HYBRID_WITH_EXPERTS,
    ),
}
