"""Tensor parallelism on quantised weights, against one process."""

import pytest
import torch

from benchmarks.models import write_config
from tests.support.adapters import loaded_by_peft, save_adapter
from tests.support.checkpoints import perturb
from tests.support.family_rows import ROWS
from tests.support.oracle import assert_matches, everything, random_prompts, reference_model
from tests.support.quantized_files import awq, fp8, gptq, mxfp4, quantize_checkpoint
from tests.support.rule import error
from twinpass import LLM, load_model
from twinpass.engine.parallel.sharding import weight_slices
from twinpass.models.load import ModelLoader

SMALL = {"block_size": 8, "num_kv_blocks": 14, "max_num_seqs": 4, "max_num_batched_tokens": 32}
PROMPTS = random_prompts(40, 3)


def assert_same_outputs(engines, adapters=None):
    outputs = [llm.generate(PROMPTS, everything(3), use_tqdm=False, lora=adapters) for llm in engines]
    for several, one in zip(*outputs, strict=True):
        assert several.outputs[0].token_ids == one.outputs[0].token_ids
        assert error(several.outputs[0].hidden_states[-1], one.outputs[0].hidden_states[-1]) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "config", "scheme"),
    [
        # The ranks meet within a group of o_proj and of the experts, and between two of the dense MLP.
        ("qwen3_moe", {"mlp_only_layers": [1], "attention_bias": True, "intermediate_size": 256}, "int4"),
        pytest.param("gpt_oss", ROWS["gpt_oss"].tiny, "nf4", marks=pytest.mark.slow),
        pytest.param("phi3", ROWS["phi3"].tiny, "fp8", marks=pytest.mark.slow),
    ],
    ids=["qwen3_moe", "gpt_oss", "phi3"],
)
def test_two_ranks_with_adapters_new_weights_and_sleep(tiny, tmp_path, model_type, config, scheme):
    folder = tiny(model_type, **config)
    adapter = save_adapter(folder, tmp_path)
    options = {"device": "cpu", "quantization": scheme} | SMALL
    with LLM(folder, tensor_parallel_size=2, **options) as two, LLM(folder, **options) as one:
        assert_same_outputs([two, one], [adapter, None])
        trained = perturb(reference_model(folder))
        two.sleep()
        for llm in (two, one):
            llm.update_weights(trained.named_parameters())
        two.wake_up()
        assert_same_outputs([two, one])
        with pytest.raises(ValueError, match="with tensor_parallel_size above 1 the codes of"):
            two.update_weights(load_model(folder, device="cpu", quantization=scheme).state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["block fp8", "awq", "gptq", "mxfp4"])
def test_ranks_that_meet_within_a_checkpoints_groups_against_transformers(tiny, tmp_path, kind):
    """Each MLP and expert has three groups of 128 channels, or of MXFP4's 32, which two ranks cannot share evenly."""
    if kind == "mxfp4":
        source = tiny("gpt_oss", **ROWS["gpt_oss"].tiny | {"hidden_size": 64, "intermediate_size": 96})
        folder, twin = quantize_checkpoint(source, tmp_path, mxfp4(), only="experts")
    else:
        sizes = {"hidden_size": 128, "intermediate_size": 384, "moe_intermediate_size": 384}
        kinds = {"block fp8": fp8(), "awq": awq(group_size=128), "gptq": gptq(group_size=128, sym=False, desc_act=True)}
        folder, twin = quantize_checkpoint(tiny("qwen3_moe", mlp_only_layers=[1], **sizes), tmp_path, kinds[kind])
    adapter = save_adapter(twin, tmp_path / "adapter")
    with LLM(folder, device="cpu", tensor_parallel_size=2, **SMALL) as llm:
        plain, adapted = llm.generate(PROMPTS, everything(3), use_tqdm=False, lora=[None, adapter])
    assert_matches([plain], reference_model(twin, attn_implementation="eager"))
    assert_matches([adapted], loaded_by_peft(twin, adapter, attn_implementation="eager"))


@pytest.mark.parametrize(
    ("channels", "ranks", "shares"),
    [
        (11008, 4, [2816, 2816, 2688, 2688]),  # An even 2,752 would cut a group of 128.
        (1536, 8, [192] * 8),  # Groups of 128 would give some ranks a third more.
        (2880, 2, [1536, 1344]),
        (40, 2, [20, 20]),
    ],
)
def test_inner_channels_are_divided_between_groups_where_that_is_nearly_even(tmp_path, channels, ranks, shares):
    folder = write_config(tmp_path, "0.6B", num_hidden_layers=1, intermediate_size=channels)
    skeleton = ModelLoader.read(folder, device="cpu").skeleton()
    name = "model.layers.0.mlp.down_proj.weight"
    spans = [weight_slices(skeleton, rank, ranks, quantized=True)[name].spans[0] for rank in range(ranks)]
    assert [len(span) for span in spans] == shares
    assert torch.equal(torch.cat([torch.tensor(span) for span in spans]), torch.arange(channels))
