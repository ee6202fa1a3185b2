"""`update_weights` and `sleep` on an engine whose weights are quantised."""

import pytest
import torch

from tests.support.checkpoints import perturb
from tests.support.family_rows import ROWS
from tests.support.oracle import greedy, random_prompts, reference_model, run
from tests.support.quantized_files import fp8, gptq, quantize_checkpoint
from tests.support.quantized_layouts import as_published, loading_as
from twinpass import LLM, load_model

PROMPTS = random_prompts(20, 3)
Q_PROJ = "model.layers.1.self_attn.q_proj.weight"


def engine(folder, **options):
    return LLM(folder, device="cpu", skip_tokenizer_init=True, block_size=8, num_kv_blocks=16, **options)


def logprobs(llm):
    return [output.outputs[0].token_logprobs for output in run(llm, PROMPTS, greedy(2, logprobs=0))]


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(state[name], tensor), name


@pytest.mark.parametrize(
    ("row_name", "scheme", "dtype"),
    [("qwen2", "fp8_weight_only", "float32"), ("gpt_oss", "int4", "bfloat16"), ("qwen3_moe", "nf4", "float16")],
)
def test_new_floats_are_quantised_in_place_as_loading_them_would(tiny, tmp_path, row_name, scheme, dtype):
    folder = tiny(ROWS[row_name].model_type, **ROWS[row_name].tiny)
    trained = perturb(reference_model(folder))
    trained.save_pretrained(tmp_path)
    llm = engine(folder, quantization=scheme, dtype=dtype)
    logprobs(llm)  # This fills the prefix cache.
    llm.update_weights(trained.named_parameters())
    assert llm.engine.runner.model_is_unchanged()  # so graphs stay valid
    fresh = engine(tmp_path, quantization=scheme, dtype=dtype)
    assert logprobs(llm) == logprobs(fresh)
    assert_same_state(llm.model.state_dict(), fresh.model.state_dict())


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_a_float32_engine_takes_floats_of_either_width_for_a_bfloat16_checkpoint(tiny, tmp_path, scheme):
    reference_model(tiny(), torch.bfloat16).save_pretrained(tmp_path)
    llm = engine(tmp_path, quantization=scheme)
    loaded = {name: tensor.clone() for name, tensor in llm.model.state_dict().items()}
    llm.update_weights(perturb(reference_model(tiny())).named_parameters())
    assert not torch.equal(llm.model.state_dict()[f"{Q_PROJ}.codes"], loaded[f"{Q_PROJ}.codes"])
    llm.update_weights(reference_model(tmp_path, torch.bfloat16).named_parameters())
    assert_same_state(llm.model.state_dict(), loaded)


def test_a_quantised_models_state_dict_is_taken_and_so_are_updates_during_sleep(tiny, tmp_path):
    perturb(reference_model(tiny())).save_pretrained(tmp_path)
    with loading_as(as_published("int4-reordered")):
        llm, other = engine(tiny()), engine(tmp_path)
    llm.sleep()
    llm.update_weights(other.model.state_dict())
    llm.wake_up()
    assert logprobs(llm) == logprobs(other)
    assert len(llm.model.model.layers[0].self_attn.stacked) == 1


def refuse(llm, values, message):
    """Assert that these values are refused, and that a good one before them is not written."""
    before = {name: tensor.clone() for name, tensor in llm.model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        llm.update_weights({"model.norm.weight": torch.zeros_like(before["model.norm.weight"])} | values)
    assert_same_state(llm.model.state_dict(), before)


def test_floats_that_cannot_be_quantised_change_nothing(tiny):
    llm = engine(tiny(), quantization="fp8", dtype="float16")
    floats = torch.randn(192, 48)
    refuse(llm, {Q_PROJ: floats.T}, "do not fit the model")
    refuse(llm, {Q_PROJ: floats[:0]}, "do not fit the model")
    refuse(llm, {Q_PROJ: floats.index_fill(0, torch.tensor(7), torch.nan)}, "q_proj.weight is not finite")
    refuse(llm, {Q_PROJ: 1e5 * floats}, "not finite in torch.float16")
    refuse(llm, {Q_PROJ: floats.to(torch.float8_e4m3fn)}, "lacks its scales")
    refuse(llm, {Q_PROJ: floats, f"{Q_PROJ}_scale_inv": torch.ones(2, 1)}, "weight_scale_inv")
    refuse(llm, {Q_PROJ: floats.int()}, "must be a plain floating tensor")
    refuse(llm, llm.model.state_dict() | {Q_PROJ: floats}, "given twice")
    refuse(llm, load_model(tiny(), device="cpu", quantization="int4").state_dict(), "do not fit the model")


def test_codes_of_another_format_are_refused_though_their_tensors_look_alike(tiny, tmp_path):
    folder = tiny(hidden_size=64, intermediate_size=192)  # int4 and NF4 then both have groups of 64
    llm = engine(folder, quantization="nf4")
    state = load_model(folder, device="cpu", quantization="int4").state_dict()
    refuse(llm, state, "q_proj.weight is int4, and the model's is nf4")
    with pytest.raises(ValueError, match="is int4, and the model's is nf4"):
        llm.model.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match="is int4, and the model's is nf4"):
        llm.model.load_state_dict(state)


def test_naming_a_quantised_checkpoints_own_scheme_does_not_let_floats_in(tiny, tmp_path):
    folder, _ = quantize_checkpoint(tiny(), tmp_path, fp8(block=(16, 16)))
    refuse(engine(folder, quantization="fp8"), {Q_PROJ: torch.randn(192, 48)}, "is fp8 in the checkpoint")


def test_a_quantised_checkpoint_takes_no_floats_and_no_other_layout(tiny, tmp_path):
    folder, _ = quantize_checkpoint(tiny(), tmp_path, gptq(desc_act=True))
    llm = engine(folder)
    stored = {name: tensor for name, tensor in llm.model.state_dict().items() if name.startswith(Q_PROJ)}
    refuse(llm, {Q_PROJ: torch.randn(192, 48)}, "is int4 in the checkpoint.*update_adapter")
    refuse(llm, {f"{Q_PROJ}.codes": stored[f"{Q_PROJ}.codes"]}, "give its tensors together")
    refuse(llm, stored | {f"{Q_PROJ}.scales": stored[f"{Q_PROJ}.scales"].float()}, "the model's is torch.float16")
    refuse(llm, stored | {f"{Q_PROJ}.input_order": torch.arange(48).int()}, "another activation order")
    llm.update_weights({"model.norm.weight": torch.zeros(48)})
    assert not llm.model.model.norm.weight.any()
