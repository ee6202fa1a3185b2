"""The published configs of the families with Gated DeltaNet."""

import json

import pytest
import torch

from tests.support.family_rows.row import widths
from tests.support.oracle import reference_skeleton, weight_shapes
from twinpass.models.config import context_length
from twinpass.models.load import ModelLoader

SHARED = {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "max_position_embeddings": 262144,
}
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
QWEN3_5 = SHARED | {
    "attn_output_gate": True,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": MROPE | {"rope_theta": 10000000, "rope_type": "default"},
}
# Configs in the spellings of these models' files, with fewer layers.
PUBLISHED = {
    "Qwen3.6-27B": {
        "model_type": "qwen3_5",
        "language_model_only": False,
        "text_config": QWEN3_5
        | {"model_type": "qwen3_5_text", "linear_num_value_heads": 48, "output_gate_type": "swish"}
        | {"partial_rotary_factor": 0.25, "pad_token_id": None}
        | widths(5120, 17408, 24, 4, 256, layers=4),
    },
    "Qwen3.5-122B-A10B": {
        "model_type": "qwen3_5_moe",
        "text_config": QWEN3_5
        | {"model_type": "qwen3_5_moe_text", "linear_num_value_heads": 64, "mlp_only_layers": []}
        | {"hidden_size": 3072, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 256}
        | {"num_hidden_layers": 4, "num_experts": 256, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    },
    "Qwen3-Next-80B-A3B": SHARED
    | {"model_type": "qwen3_next", "linear_num_value_heads": 32, "decoder_sparse_step": 1, "mlp_only_layers": []}
    | {"partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10000000, "use_sliding_window": False}
    | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | widths(2048, 5120, 16, 2, 256, layers=4),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_give_transformers_shapes_and_rope(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    model = ModelLoader.read(tmp_path, device="cpu").skeleton()
    assert context_length(model.config) == 262144

    reference = reference_skeleton(tmp_path)
    assert weight_shapes(model) == weight_shapes(reference)

    x, positions = torch.zeros(1), torch.tensor([0, 7, 300])
    rope = model.model.rotary_emb(x, positions)
    their_positions = positions[None] if name.startswith("Qwen3-Next") else positions.expand(3, 1, -1)
    cos, sin = type(reference.model.rotary_emb)(reference.config)(x, their_positions)
    torch.testing.assert_close((rope.cos, rope.sin), (cos[0], sin[0]))
