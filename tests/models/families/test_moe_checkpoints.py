"""What is special to Mixtral, gpt-oss and GLM-4 MoE: their published files, and what must survive training them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import loaded_by_peft, randomise, save_adapter
from tests.support.family_rows import ROWS
from tests.support.oracle import (
    assert_matches,
    everything,
    greedy,
    random_prompts,
    reference_model,
    reference_skeleton,
    run,
    weight_shapes,
)
from tests.support.rule import error
from twinpass import LLM, load_model, lora
from twinpass.models.families.common.rope import rope_frequencies
from twinpass.models.load import ModelLoader
from twinpass.train import export, train

IDS = torch.tensor(random_prompts(20, 20))
SELECTION_BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
# The entries of three models on the hub, in the spellings of transformers 4.
PUBLISHED = {
    "Mixtral-8x7B": {
        "model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2,
        "max_position_embeddings": 32768, "rope_theta": 1000000.0, "router_aux_loss_coef": 0.02,
        "sliding_window": None, "torch_dtype": "bfloat16", "vocab_size": 32000,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True,
        "num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 7.0,
        "layer_types": ["sliding_attention", "full_attention"] * 12, "sliding_window": 128,
        "initial_context_length": 4096, "max_position_embeddings": 131072, "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "pad_token_id": 199999, "vocab_size": 201088,
    },
    "GLM-4.5-Air": {
        "model_type": "glm4_moe", "hidden_size": 4096, "intermediate_size": 10944, "num_hidden_layers": 46,
        "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": True,
        "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
        "n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 1, "num_nextn_predict_layers": 1, "use_qk_norm": False,
        "partial_rotary_factor": 0.5, "rope_scaling": None, "rope_theta": 1000000,
        "eos_token_id": [151329, 151336, 151338], "torch_dtype": "bfloat16", "vocab_size": 151552,
    },
}  # fmt: skip


@pytest.fixture
def folder_of(tiny):
    """A function that gives the tiny checkpoint of a row of the table, with further entries."""
    return lambda family, **entries: tiny(family, **ROWS[family].tiny | entries)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_give_transformers_weights_and_rope(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    loader = ModelLoader.read(tmp_path, device="cpu")
    reference = reference_skeleton(tmp_path)
    assert weight_shapes(loader.skeleton()) == weight_shapes(reference)
    rotary = type(reference.model.rotary_emb)(reference.config)
    frequencies, gain = rope_frequencies(loader.config)
    assert torch.equal(frequencies, rotary.inv_freq)
    assert gain == rotary.attention_scaling


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mixtral", {"router_jitter_noise": -1}, "router_jitter_noise must be a number that is not negative"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit must be a positive number"),
        ("glm4_moe", {"n_group": 3}, "n_group must divide n_routed_experts"),
        ("glm4_moe", {"topk_group": 2}, "topk_group must be a positive integer of at most 1"),
        ("glm4_moe", {"n_group": 32}, "num_experts_per_tok exceeds"),
        ("glm4_moe", {"n_shared_experts": None}, "n_shared_experts must be a positive integer"),
        ("glm4_moe", {"first_k_dense_replace": -1}, "first_k_dense_replace must be a number of layers"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
    ],
)
def test_bad_configs(family, changes, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | changes))
    with pytest.raises(ValueError, match=cause):
        ModelLoader.read(tmp_path, device="cpu")


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_the_load_balancing_loss_is_that_of_transformers(folder_of, family):
    folder = folder_of(family)
    ours, theirs = (
        model(IDS, labels=IDS, output_router_logits=True)
        for model in (load_model(folder, device="cpu"), reference_model(folder, attn_implementation="eager"))
    )
    assert error(ours.aux_loss, theirs.aux_loss) < 1e-5
    assert error(ours.loss, theirs.loss) < 1e-5


def test_mixtral_reads_the_hubs_names_and_draws_transformers_noise(folder_of):
    folder = folder_of("mixtral", router_jitter_noise=0.3)
    assert "model.layers.0.block_sparse_moe.experts.4.w3.weight" in load_file(folder / "model.safetensors")
    models = [load_model(folder, device="cpu"), reference_model(folder)]
    without_noise = models[0](IDS).logits
    assert error(without_noise, models[1](IDS).logits) < 1e-5
    with_noise = []
    for model in models:
        torch.manual_seed(0)
        with_noise.append(model.train()(IDS).logits)
    assert error(*with_noise) < 1e-5
    assert error(with_noise[0], without_noise) > 0.01


def test_a_mixtral_adapter_from_transformers_4(folder_of, tmp_path):
    folder = folder_of("mixtral")
    merged = reference_model(folder)
    tensors = {}
    for number, layer in enumerate(merged.model.layers):
        gate, up = layer.mlp.experts.gate_up_proj.data.chunk(2, 1)
        weights = {"gate": layer.mlp.gate.weight.data}
        for projection, stack in {"w1": gate, "w2": layer.mlp.experts.down_proj.data, "w3": up}.items():
            weights |= {f"experts.{expert}.{projection}": weight for expert, weight in enumerate(stack)}
        for name, weight in weights.items():
            a = torch.randn(2, weight.shape[1]) / 5
            b = torch.randn(weight.shape[0], 2) / 5
            weight += 1.5 * b @ a
            stem = f"base_model.model.model.layers.{number}.block_sparse_moe.{name}"
            tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["gate", "w1", "w2", "w3"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert error(lora.load(load_model(folder, device="cpu"), tmp_path)(IDS).logits, merged(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt_oss", ["up_proj", "router"]),
        ("gpt_oss", ["gate_proj", "down_proj"]),
        ("glm4_moe", ["gate", "gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_adapters_of_single_projections_and_of_routers(folder_of, family, targets, tmp_path):
    """gpt-oss's down projection is square here, as it is in the real model, so no shape gives a transpose away."""
    folder = folder_of(family, intermediate_size=48)
    model = randomise(lora.add(load_model(folder, device="cpu"), rank=3, alpha=5, targets=targets))
    lora.save(model, tmp_path)
    adapted = loaded_by_peft(folder, tmp_path, attn_implementation="eager")
    expected = adapted(IDS).logits
    assert error(model(IDS).logits, expected) < 1e-4
    assert error(lora.merge(model)(IDS).logits, expected) < 1e-4
    with LLM(folder, device="cpu", num_kv_blocks=8) as llm:
        assert_matches(llm.generate(random_prompts(9), everything(2), use_tqdm=False, lora=tmp_path), adapted)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_tensor_parallelism_with_an_adapter_and_new_weights(folder_of, family, tmp_path):
    folder = folder_of(family, intermediate_size=21)
    reference = reference_model(folder, attn_implementation="eager")
    adapter = save_adapter(folder, tmp_path)
    with LLM(folder, "float32", "cpu", tensor_parallel_size=2, num_kv_blocks=16) as llm:
        adapted, plain = llm.generate(random_prompts(20, 9), everything(3), False, [adapter, None])
        assert_matches([adapted], loaded_by_peft(folder, adapter, attn_implementation="eager"))
        assert_matches([plain], reference)
        for weight in reference.state_dict().values():
            weight *= 1 + 0.3 * torch.randn_like(weight)
        llm.update_weights(reference.state_dict())
        assert_matches(run(llm, random_prompts(20), everything(3)), reference)


def test_training_glm_keeps_its_selection_bias_and_its_extra_layer(copy, tmp_path):
    folder = copy("glm4_moe", **ROWS["glm4_moe"].tiny)
    stored = load_file(folder / "model.safetensors")
    assert "model.layers.1.mlp.experts.11.up_proj.weight" in stored
    kept = {
        SELECTION_BIAS: 7 + torch.randn(12) / 100,  # which bfloat16 could not tell apart
        "model.layers.2.eh_proj.weight": torch.randn(48, 96),
        "model.layers.2.mlp.experts.0.up_proj.weight": torch.randn(12, 48),
    }
    (folder / "model.safetensors").unlink()
    save_file(stored | kept, folder / "model.safetensors")
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    run_folder = tmp_path / "run"
    options = {"seq_len": 16, "batch_size": 2, "weight_decay": 0.5, "lr": 0.01, "dtype": "bfloat16", "device": "cpu"}
    train(folder, tmp_path / "text.txt", run_folder, steps=2, **options)
    export(run_folder, tmp_path / "exported")
    for result in (run_folder, tmp_path / "exported"):
        saved = {name: weight for file in result.glob("*.safetensors") for name, weight in load_file(file).items()}
        assert all(torch.equal(saved[name], weight) for name, weight in kept.items())
        assert error(saved["model.layers.1.mlp.gate.weight"], stored["model.layers.1.mlp.gate.weight"]) > 0.01
        assert json.loads((result / "config.json").read_text())["num_nextn_predict_layers"] == 1


def test_glms_extra_layer_is_never_confused_with_a_real_one(copy, tmp_path):
    folder = copy("glm4_moe", **ROWS["glm4_moe"].tiny)
    with pytest.raises(ValueError, match=r"unexpected: model\.layers\.1\."):
        load_model(folder, device="cpu", num_hidden_layers=1)

    stored = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(stored | {"model.layers.2.eh_proj.weight": torch.randn(48, 96)}, folder / "model.safetensors")
    model = load_model(folder, device="cpu")
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    with pytest.raises(ValueError, match=r"model\.layers\.2\.eh_proj.*text_only=True"):
        model.save_pretrained(tmp_path / "saved")
    model.save_pretrained(tmp_path / "saved", text_only=True)
    assert load_model(tmp_path / "saved", device="cpu").config.num_nextn_predict_layers == 0


def test_a_write_to_the_selection_bias_empties_the_prefix_cache(folder_of):
    prompts = random_prompts(40)
    with LLM(folder_of("glm4_moe"), device="cpu", block_size=8, num_kv_blocks=16) as llm:
        run(llm, prompts, greedy(1))
        assert run(llm, prompts, greedy(1))[0].num_cached_tokens > 0
        llm.model.get_buffer(SELECTION_BIAS)[0] += 1
        assert run(llm, prompts, greedy(1))[0].num_cached_tokens == 0
