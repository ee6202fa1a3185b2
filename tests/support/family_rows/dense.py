"""The rows of the dense families other than Qwen's."""

from ..checkpoints import MULTIPLIERS
from .row import FamilyRow, widths

WINDOW = {"sliding_window": 12}
WINDOW_IN_EVERY_LAYER = {"sliding_window": 28}  # wide enough that the engine runs out of pages
REAL_WINDOW = {"sliding_window": 200}
BOTH_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
MINISTRAL_ROPE = YARN | {"factor": 32.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}
REAL_MINISTRAL_ROPE = YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
LOCAL_ROPE = {"rope_type": "default", "rope_theta": 100.0}
OLMO_ROPE = {"rope_parameters": {"full_attention": YARN, "sliding_attention": LOCAL_ROPE}}
GEMMA_ROPE = {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
        "sliding_attention": LOCAL_ROPE,
    }
}
GEMMA = WINDOW | BOTH_LAYER_TYPES | {"query_pre_attn_scalar": 20}


def longrope(rotated_channels, original_length):
    """Return the entries of Phi-4-mini's RoPE, which rotates three quarters of each head."""
    steps = range(rotated_channels // 2)
    table = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1 + step / 20 for step in steps],
        "long_factor": [1.5 + step for step in steps],
    }
    return {"rope_parameters": table, "original_max_position_embeddings": original_length}


def granite_4(layers, **entries):
    """Return the entries of a Granite 4.0 that has no Mamba layers. transformers checks their sizes all the same."""
    return {"layer_types": ["full_attention"] * layers, "mamba_n_heads": 4} | MULTIPLIERS | entries


# transformers checks LongRoPE's factors against heads of `hidden_size / num_attention_heads`.
PHI_HEADS = {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 20, "position_embedding_type": "nope"}

ROWS = {
    "llama": FamilyRow("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": FamilyRow("mistral", WINDOW_IN_EVERY_LAYER, widths(4096, 14336, 32, 8, 128) | REAL_WINDOW),
    "ministral3": FamilyRow(
        "ministral3",
        {"rope_parameters": MINISTRAL_ROPE},
        widths(3072, 9216, 32, 8, 128) | {"rope_parameters": REAL_MINISTRAL_ROPE, "max_position_embeddings": 1024},
    ),
    "phi3": FamilyRow("phi3", WINDOW_IN_EVERY_LAYER, widths(3072, 8192, 32, 32, 96) | REAL_WINDOW),
    "phi3_longrope": FamilyRow(
        "phi3",
        PHI_HEADS | longrope(24, original_length=128),
        widths(3072, 8192, 24, 8, 128) | longrope(96, original_length=4096) | {"max_position_embeddings": 131072},
    ),
    "smollm3": FamilyRow(
        "smollm3",
        WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True, "attention_bias": True, "mlp_bias": True},
        widths(2048, 11008, 16, 4, 128, layers=2) | {"no_rope_layer_interval": 2},
    ),
    "olmo2": FamilyRow("olmo2", {"attention_bias": True}, widths(2048, 8192, 16, 16, 128, layers=2)),
    "olmo3": FamilyRow(
        "olmo3",
        WINDOW | BOTH_LAYER_TYPES | OLMO_ROPE,
        widths(4096, 11008, 32, 32, 128, layers=2) | REAL_WINDOW | BOTH_LAYER_TYPES | OLMO_ROPE,
    ),
    "granite": FamilyRow(
        "granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}, widths(2048, 8192, 32, 8, 64) | MULTIPLIERS
    ),
    "granite4": FamilyRow(
        "granitemoehybrid",
        granite_4(2, shared_intermediate_size=72, **NO_EXPERTS),
        widths(2048, 8192, 32, 8, 64) | granite_4(1, shared_intermediate_size=8192, **NO_EXPERTS),
    ),
    "granite4_experts": FamilyRow("granitemoehybrid", granite_4(2, shared_intermediate_size=24, **EXPERTS)),
    "gemma2": FamilyRow(
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0, "attention_bias": True},
        widths(2304, 9216, 8, 4, 256, layers=2) | REAL_WINDOW,
    ),
    "gemma3": FamilyRow(
        "gemma3_text",
        GEMMA | GEMMA_ROPE,
        widths(2560, 10240, 8, 4, 256, layers=2) | REAL_WINDOW | BOTH_LAYER_TYPES | GEMMA_ROPE,
    ),
}
