"""What the table of families leaves out for the dense ones: their configs, their kinds of block, and real weights."""

import json
import logging
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

from tests.support import mhc
from tests.support.adapters import randomise
from tests.support.checkpoints import edit_json
from tests.support.family_rows import ROWS
from tests.support.family_rows.row import widths
from tests.support.oracle import (
    assert_matches,
    everything,
    random_prompts,
    reference_model,
    reference_skeleton,
    run,
    weight_shapes,
)
from tests.support.rule import error
from twinpass import LLM, SamplingParams, load_model, lora
from twinpass.layers import Linear, RMSNorm
from twinpass.layers.embedding import ScaledEmbedding
from twinpass.models.config import context_length
from twinpass.models.load import ModelLoader

IDS = torch.tensor(random_prompts(20, 20))


@pytest.fixture
def folder_of(tiny):
    """`folder_of(name)`: the tiny checkpoint of a row of the table."""
    return lambda name: tiny(ROWS[name].model_type, **ROWS[name].tiny)


def without_head_dim(*sizes, layers):
    return {name: size for name, size in widths(*sizes, None, layers).items() if name != "head_dim"}


def scaled_rope(kind, pairs):
    return {"type": kind, "short_factor": [1.05] * pairs, "long_factor": [2.0 + pair for pair in range(pairs)]}


YARN = {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1}
PHI_128K = {"model_type": "phi3", "max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
GEMMA_3_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 6, "sliding_window": 1024}
# Configs in the spellings of these models' files, with fewer layers. Each has its layers' windows and its context.
PUBLISHED = {
    "Mistral-7B-v0.1": (
        {"model_type": "mistral", "sliding_window": 4096, "rope_theta": 1e4, "max_position_embeddings": 32768}
        | without_head_dim(4096, 14336, 32, 8, layers=2),
        [4096] * 2,
        32768,
    ),
    "Mistral-Nemo": (
        {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e6} | widths(5120, 14336, 32, 8, 128),
        [None],
        131072,
    ),
    "Ministral-3-3B": (
        {
            "model_type": "mistral3",
            "text_config": widths(3072, 9216, 32, 8, 128)
            | {
                "model_type": "ministral3",
                "rope_parameters": YARN
                | {"type": "yarn", "factor": 16.0, "rope_theta": 1e6, "original_max_position_embeddings": 16384}
                | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0},
            },
        },
        [None],
        262144,
    ),
    "Phi-3-mini-4k": (
        {"model_type": "phi3", "sliding_window": 2047, "rope_scaling": None, "rope_theta": 1e4, "attention_bias": False}
        | without_head_dim(3072, 8192, 32, 32, layers=1),
        [2047],
        4096,
    ),
    "Phi-3-mini-128k": (
        PHI_128K | {"rope_scaling": scaled_rope("su", 48)} | without_head_dim(3072, 8192, 32, 32, layers=1),
        [None],
        4096,
    ),
    "Phi-4-mini": (
        PHI_128K
        | {"rope_scaling": scaled_rope("longrope", 48), "partial_rotary_factor": 0.75, "sliding_window": 262144}
        | {"full_attn_mod": 1, "lm_head_bias": False, "mlp_bias": False, "tie_word_embeddings": True}
        | without_head_dim(3072, 8192, 24, 8, layers=1),
        [None],
        4096,
    ),
    "SmolLM3-3B": (
        {"model_type": "smollm3", "no_rope_layers": [1, 1, 1, 0], "layer_types": ["full_attention"] * 4}
        | {"max_window_layers": 28, "use_sliding_window": False, "rope_theta": 5e6, "max_position_embeddings": 65536}
        | without_head_dim(2048, 11008, 16, 4, layers=4),
        [None] * 4,
        65536,
    ),
    "Olmo-3-7B": (
        {"model_type": "olmo3", "rope_theta": 500000, "max_position_embeddings": 65536}
        | {"rope_scaling": YARN | {"factor": 8.0, "original_max_position_embeddings": 8192, "attention_factor": 1.208}}
        | without_head_dim(4096, 11008, 32, 32, layers=4),
        [4096, 4096, 4096, None],
        65536,
    ),
    "granite-3.3-2b": (
        {"model_type": "granite", "rope_theta": 1e7, "rope_scaling": None, "max_position_embeddings": 131072}
        | {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
        | without_head_dim(2048, 8192, 32, 8, layers=1),
        [None],
        131072,
    ),
    "gemma-2-9b": (
        {"model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid", "rope_theta": 1e4}
        | {"sliding_window": 4096, "sliding_window_size": 4096}
        | widths(3584, 14336, 16, 8, 256, layers=2),
        [4096, None],
        8192,
    ),
    "gemma-3-1b": (
        {"model_type": "gemma3_text", "rope_local_base_freq": 10000, "rope_theta": 1000000, "rope_scaling": None}
        | {"sliding_window": 512, "sliding_window_pattern": 6, "max_position_embeddings": 32768, "vocab_size": 262144}
        | widths(1152, 6912, 4, 1, 256, layers=6),
        [512] * 5 + [None],
        32768,
    ),
    "gemma-3-4b": (
        {
            "model_type": "gemma3",
            "text_config": GEMMA_3_4B
            | {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        },
        [1024] * 5 + [None],
        131072,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs_give_transformers_shapes_and_rope(name, tmp_path):
    entries, windows, context = PUBLISHED[name]
    (tmp_path / "config.json").write_text(json.dumps(entries))
    model = ModelLoader.read(tmp_path, device="cpu").skeleton()
    assert [layer.self_attn.state.window for layer in model.model.layers] == windows
    assert context_length(model.config) == context

    reference = reference_skeleton(tmp_path)
    assert weight_shapes(model) == weight_shapes(reference)

    x, positions = torch.zeros(1), torch.tensor([0, 7, 300])
    ropes = model.model.rotary_emb(x, positions)
    their_rope = type(reference.model.rotary_emb)(reference.config)
    for layer_type, rope in ropes.items() if isinstance(ropes, dict) else [(None, ropes)]:
        cos, sin = their_rope(x, positions[None], *filter(None, [layer_type]))
        torch.testing.assert_close((rope.cos, rope.sin), (cos[0], sin[0]))


@pytest.mark.parametrize(
    ("model_type", "entries", "cause"),
    [
        ("mistral", {"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ("ministral3", {"rope_parameters": {"rope_theta": 1e6}}, "incomplete: llama_4_scaling_beta"),
        ("ministral3", {"sliding_window": 8, "layer_types": ["full_attention"] * 2}, "layer_types is not supported"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop is not supported"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "RoPE type 'linear' is not supported"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must have a 0 or a 1 for each of the 2 layers"),
        ("smollm3", {"no_rope_layer_interval": 0}, "no_rope_layer_interval must be a positive integer"),
        ("olmo2", {"clip_qkv": 8.0}, "clip_qkv is not supported"),
        ("granite", {"residual_multiplier": None}, "residual_multiplier must be a positive number"),
        ("granitemoehybrid", {}, "Mamba layers are not supported"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba layers are not supported"),
        (
            "granitemoehybrid",
            {"layers_block_type": ["attention"] * 2, "position_embedding_type": "alibi"},
            "position_embedding_type 'alibi' is not supported",
        ),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation 'gelu' is not supported"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping must be a positive number"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention is not supported"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is not supported"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is not supported"),
        ("gemma3_text", {"sliding_window_pattern": 0}, "sliding_window_pattern must be a positive integer"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model_type, entries, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "num_hidden_layers": 2} | entries))
    with pytest.raises(ValueError, match=cause):
        ModelLoader.read(tmp_path, device="cpu")


def test_a_mistral_with_layer_types_has_a_window_in_those_layers_alone(copy):
    folder = copy("mistral", sliding_window=5)
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    assert error(load_model(folder, device="cpu")(IDS).logits, reference_model(folder)(IDS).logits) < 1e-4


def test_the_embeddings_scale_is_rounded_as_in_transformers():
    theirs = Gemma3TextScaledWordEmbedding(256, 64, padding_idx=None, embed_scale=3072**0.5)
    ours = ScaledEmbedding(256, 64, scale=3072**0.5)
    ours.load_state_dict(theirs.state_dict())
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(ours.to(dtype)(IDS), theirs.to(dtype)(IDS))


def test_a_gemma_that_overflows_float16_is_refused(copy, caplog):
    folder = copy("gemma3_text", **ROWS["gemma3"].tiny)
    with caplog.at_level(logging.WARNING):
        assert load_model(folder, "float16", "cpu")(IDS).logits.isfinite().all()
    assert "may overflow float16" in caplog.text

    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.post_feedforward_layernorm.weight"][3] = 60_000
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert not reference_model(folder, torch.float16)(IDS).logits.isfinite().all()
    with pytest.raises(ValueError, match="overflows float16; use dtype='bfloat16'"):
        load_model(folder, "float16", "cpu")
    assert load_model(folder, "bfloat16", "cpu")(IDS).logits.isfinite().all()


def test_the_cap_on_the_logits_holds_with_a_hook_on_the_head(folder_of):
    model = load_model(folder_of("gemma2"), device="cpu")
    model.lm_head.register_forward_hook(lambda module, inputs, output: output * 2)
    logits = model(IDS).logits
    assert 3 < logits.abs().max() <= 4
    expected = logits[:, :-1].log_softmax(2).gather(2, IDS[:, 1:, None])[..., 0]
    assert error(torch.stack(model.token_logprobs(IDS.tolist())), expected) < 1e-5
    assert error(model(IDS, labels=IDS).loss, -expected.mean()) < 1e-5


def count_calls(monkeypatch):
    """Count the calls of projections and norms as modules, without the hooks that would turn the fused paths off."""
    calls = Counter()
    for kind in (Linear, RMSNorm):

        def forward(module, x, plain_forward=kind.forward):
            calls[module] += 1
            return plain_forward(module, x)

        monkeypatch.setattr(kind, "forward", forward)
    return calls


@pytest.mark.parametrize("name", ["gemma2", "olmo2", "phi3", "granite4"])
def test_the_engine_takes_the_fused_paths_until_a_module_is_hooked(folder_of, name, monkeypatch):
    llm = LLM(folder_of(name), device="cpu", num_kv_blocks=8, skip_tokenizer_init=True)
    calls = count_calls(monkeypatch)
    run(llm, random_prompts(9), everything(2))
    assert set(calls) == {llm.model.lm_head}

    reference = reference_model(folder_of(name), attn_implementation="eager")
    hooked = [path for path, module in llm.model.named_modules() if isinstance(module, RMSNorm)]
    hooked.append(next(path for path, _ in reference.named_modules() if path.endswith(("up_proj", "input_linear"))))
    for model in (llm.model, reference):
        for path in hooked:
            model.get_submodule(path).register_forward_hook(lambda module, inputs, output: output * 0.8)
    assert_matches(run(llm, random_prompts(9, seed=1), everything(2)), reference)


@pytest.mark.parametrize("name", ["gemma3", "olmo2"])
def test_hyper_connections_with_norms_after_the_sublayers(folder_of, name, tmp_path):
    model = load_model(folder_of(name), device="cpu", hc_streams=3)
    assert error(model(IDS).logits, reference_model(folder_of(name))(IDS).logits) < 1e-4
    mhc.randomise(model).save_pretrained(tmp_path)
    output = run(LLM(tmp_path, device="cpu", num_kv_blocks=8), IDS[:1].tolist(), everything(1))[0]
    assert error(output.prompt_token_logprobs[1:], model.token_logprobs(IDS[:1].tolist())[0]) < 1e-4


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.parametrize("name", ["gemma2", "olmo2", "phi3", "granite4"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_adapters_train_on_the_frozen_kernels(folder_of, name, checkpointed, monkeypatch):
    def gradients(backend):
        model = randomise(lora.add(load_model(folder_of(name), device="cpu", backend=backend), rank=3))
        if checkpointed:
            model.gradient_checkpointing_enable()
        model(IDS[:1], labels=IDS[:1]).loss.backward()
        return [weight.grad for weight in model.parameters() if weight.requires_grad], model

    expected, _ = gradients("torch")
    calls = count_calls(monkeypatch)
    ours, model = gradients("triton")
    assert set(calls) == {layer.self_attn.o_proj for layer in model.model.layers}
    assert max(map(error, ours, expected)) < 1e-4


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct"])
def test_real_weights_agree_with_transformers_and_survive_saving(name, tmp_path):
    """One copy of the model is in memory at a time."""
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    params = SamplingParams(temperature=0, max_tokens=32, logprobs=2, prompt_logprobs=2, hidden_states=(0, 7, -1))
    with LLM(name, "float32", "cpu", max_model_len=256) as llm:
        outputs = llm.chat(messages, params, use_tqdm=False)
        inputs = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            logits = llm.model(inputs["input_ids"]).logits
    del llm
    sample = outputs[0].outputs[0]
    assert "Paris" in sample.text
    load_model(name, "bfloat16", "cpu").save_pretrained(tmp_path)

    reference = reference_model(name)
    assert_matches(outputs, reference, 1e-3)
    with torch.no_grad():
        expected = reference(inputs["input_ids"]).logits
    assert error(logits, expected) < 1e-4
    generated = reference.generate(**inputs, max_new_tokens=32, do_sample=False, use_cache=True)
    assert (sample.token_ids, sample.finish_reason) == (generated[0, inputs["input_ids"].shape[1] :].tolist(), "stop")
    del reference

    with torch.no_grad():
        assert torch.equal(reference_model(tmp_path)(inputs["input_ids"]).logits, expected)
