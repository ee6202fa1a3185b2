"""An engine that is updated from a checkpoint's files equals one that loads that checkpoint."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.oracle import greedy, run
from tests.support.rule import error
from tests.support.rwkv_models import SPARSE, save_random
from tests.support.sampling import trained
from twinpass import LLM, load_model
from twinpass.server.client import _in_parts, _stored_tensors
from twinpass.server.engine_process.updates import float32_bytes, read_update


def prompt_logprobs(llm):
    return run(llm, list(range(20)), greedy(1, prompt_logprobs=0))[0].prompt_token_logprobs[1:]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("mixtral", {}),
        ("granitemoe", {"quantization": "fp8"}),
        ("gemma2", {"quantization": "nf4"}),
        pytest.param("qwen3_moe", {"tensor_parallel_size": 2}, marks=pytest.mark.integration),
    ],
    ids=str,
)
def test_the_shards_that_transformers_saves_update_the_engine(tiny, tmp_path, family, options):
    trained(tiny(family)).save_pretrained(tmp_path / "new", max_shard_size="30KB")
    shards = sorted((tmp_path / "new").glob("*.safetensors"))
    assert len(shards) > 1
    assert sum(tensor.nbytes for shard in shards for tensor in load_file(shard).values()) <= float32_bytes(
        load_model(tiny(family), device="cpu", quantization=options.get("quantization"))
    )
    expected = prompt_logprobs(LLM(tmp_path / "new", device="cpu", quantization=options.get("quantization")))
    with LLM(tiny(family), device="cpu", **options) as llm:
        assert error(prompt_logprobs(llm), expected) > 1e-3
        llm.update_weights(read_update(llm.engine, shards))
        assert error(prompt_logprobs(llm), expected) < 1e-5


@pytest.mark.parametrize("config", [{}, SPARSE], ids=["rwkv7", "rwkv_x"])
def test_an_rwkv_checkpoint_updates_the_engine_under_its_own_names(tmp_path, config):
    llm = LLM(save_random(tmp_path / "old", **config), device="cpu", skip_tokenizer_init=True, max_model_len=64)
    file = save_random(tmp_path / "new", **config) / "model.safetensors"
    stored = {key: tensor + 0.1 * torch.randn_like(tensor) for key, tensor in load_file(file).items()}
    save_file(stored, file, metadata={"format": "pt"})
    expected = prompt_logprobs(LLM(file.parent, device="cpu", skip_tokenizer_init=True, max_model_len=64))
    assert error(prompt_logprobs(llm), expected) > 1e-3
    llm.update_weights(read_update(llm.engine, [file]))
    assert prompt_logprobs(llm) == expected

    key = "model.layers.0.attn.w_lora.lora.0.weight"
    for tensors, cause in [
        ({key: stored[key].T.contiguous()}, f"misshapen: {key}"),
        ({key: stored[key], "model.layers.0.att.w1.weight": stored[key].clone()}, "twice"),
        ({key.replace("layers.0", "layers.9"): stored[key]}, "unexpected: model.layers.9"),
    ]:
        save_file(tensors, tmp_path / "part")
        with pytest.raises(ValueError, match=cause):
            read_update(llm.engine, [tmp_path / "part"])


def test_a_quantised_trainer_sends_its_codes(tiny, tmp_path):
    trained(tiny()).save_pretrained(tmp_path)
    model = load_model(tmp_path, device="cpu", quantization="nf4")
    files = []
    for number, part in enumerate(_in_parts(_stored_tensors(model).items(), part_bytes=5000)):
        files.append(tmp_path / f"part-{number}")
        files[-1].write_bytes(part)
    llm = LLM(tiny(), device="cpu", quantization="nf4")
    llm.update_weights(read_update(llm.engine, files))
    assert prompt_logprobs(llm) == prompt_logprobs(LLM(tmp_path, device="cpu", quantization="nf4"))


def test_the_experts_of_a_layer_must_come_together(tiny, tmp_path):
    llm = LLM(tiny("qwen3_moe"), device="cpu")
    stored = load_file(tiny("qwen3_moe") / "model.safetensors")
    key = "model.layers.0.mlp.experts.1.up_proj.weight"
    stacked = "model.layers.0.mlp.experts.gate_up_proj"
    for tensors, cause in [
        ({name: tensor for name, tensor in stored.items() if name != key}, f"missing: {key}"),
        (stored | {key: stored[key][:1].clone()}, f"misshapen: {key}"),
        (stored | {key: stored[key].long()}, "other pieces"),
        (stored | {stacked: torch.zeros_like(llm.engine.whole_model.get_parameter(stacked))}, "twice"),
    ]:
        save_file(tensors, tmp_path / "part")
        with pytest.raises(ValueError, match=cause):
            read_update(llm.engine, [tmp_path / "part"])
