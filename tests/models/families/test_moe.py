"""Qwen3-MoE and GraniteMoE."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import GRANITE, edit_json, in_layout
from tests.support.oracle import assert_matches, everything, greedy, ids, random_prompts, reference_model, run
from tests.support.rule import default_backends, each_device, error
from twinpass import LLM, load_model, parity
from twinpass.parity.checkpoints import align_checkpoint

IDS = torch.tensor(random_prompts(9, 9))
MIXED = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False}
models = pytest.mark.parametrize(("family", "config"), [("qwen3_moe", {}), ("qwen3_moe", MIXED), ("granitemoe", {})])


@default_backends
@models
def test_logits_losses_and_gradients_are_those_of_transformers(tiny, device, family, config):
    folder = tiny(family, router_aux_loss_coef=0.5, **config)
    model = load_model(folder, "float32", device)
    reference = reference_model(folder)
    assert model.state_dict().keys() == reference.state_dict().keys()
    assert error(model(IDS).logits, reference(IDS).logits) < 1e-5
    balances_load = family == "qwen3_moe"
    ours = model(IDS, labels=IDS, output_router_logits=balances_load)
    theirs = reference(IDS, labels=IDS, output_router_logits=balances_load)
    assert error(ours.loss, theirs.loss) < 1e-5
    for output in (ours, theirs):
        output.loss.backward()
    for name, parameter in model.named_parameters():
        assert error(parameter.grad, reference.get_parameter(name).grad) < 1e-4, name


def test_the_load_balancing_loss_leaves_out_padding(tiny):
    folder = tiny("qwen3_moe", output_router_logits=True)
    mask = torch.tensor([[1] * 9, [1] * 4 + [0] * 5])
    ours = load_model(folder, device="cpu")(IDS, mask)
    theirs = reference_model(folder)(IDS, mask)
    assert error(ours.aux_loss, theirs.aux_loss) < 1e-5
    assert error(ours.router_logits[1], theirs.router_logits[1][:13]) < 1e-5
    assert load_model(tiny("granitemoe"), device="cpu")(IDS).aux_loss is None
    with pytest.raises(ValueError, match="needs a model with experts"):
        load_model(tiny(), device="cpu")(IDS, output_router_logits=True)


@pytest.mark.parametrize("layout", ["per expert", "stacked", "fused"])
def test_every_layout_and_its_missing_tensor(copy, layout):
    folder = copy("qwen3_moe", **MIXED)
    reference = reference_model(folder)
    file = folder / "model.safetensors"
    weights = in_layout(reference.state_dict(), layout)
    expected = reference(IDS).logits
    file.unlink()
    save_file(weights, file)
    edit_json(folder / "config.json", "num_local_experts", num_experts=5)  # as on the hub
    assert error(load_model(folder, device="cpu")(IDS).logits, expected) < 1e-5
    lost = [name for name in weights if "layers.1.mlp" in name and "up_proj" in name][-1]
    save_file({name: value for name, value in weights.items() if name != lost}, file)
    with pytest.raises(ValueError, match=f"missing: {re.escape(lost)}$"):
        load_model(folder, device="cpu")


def test_granite_under_its_names_on_the_hub(copy):
    folder = copy("granitemoe")
    reference = reference_model(folder)
    expected = reference(IDS).logits
    hub_names = {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    }
    weights = in_layout(reference.state_dict(), "stacked")
    for ours, theirs in hub_names.items():
        weights = {name.replace(ours, theirs): weight for name, weight in weights.items()}
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")
    assert error(load_model(folder, device="cpu")(IDS).logits, expected) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_shards_that_split_a_layer_and_saving(tiny, tmp_path, family):
    model = load_model(tiny(family, shard="20KB"), device="cpu")
    model.save_pretrained(tmp_path)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    expected = reference_model(tiny(family))(IDS).logits
    for again in (model, reference_model(tmp_path), load_model(tmp_path, device="cpu")):
        assert error(again(IDS).logits, expected) < 1e-5


@pytest.mark.gpu
def test_loading_takes_no_more_gpu_memory_than_the_weights(tiny):
    folder = tiny("qwen3_moe", shard="5MB", hidden_size=256, moe_intermediate_size=128, num_experts=32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weights = sum(parameter.nbytes for parameter in load_model(folder, "bfloat16", "cuda").parameters())
    assert torch.cuda.max_memory_allocated() - before < 1.1 * weights


@default_backends
@models
def test_the_engine(tiny, device, family, config):
    folder = tiny(family, **config)
    with LLM(folder, "float32", device, max_num_batched_tokens=16, max_num_seqs=4, num_kv_blocks=8) as llm:
        assert (llm.engine.runner.graphs is not None) == (device == "cuda")
        for prompts in (random_prompts(40, 3, 9), random_prompts(5)):
            assert_matches(run(llm, prompts, everything()), reference_model(folder))


@default_backends
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_align(tiny, device, family, dtype):
    folder = tiny(family)
    align_checkpoint(str(folder), None, None, 4, True, dtype, device, "auto").raise_if_failed()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_near_ties_do_not_excuse_a_wrong_expert(tiny, dtype):
    llm = LLM(tiny("granitemoe"), dtype, "cpu")
    llm.model.model.layers[1].block_sparse_moe.experts.down_proj.data[2] *= 1.2
    report = parity.align(llm, reference_model(tiny("granitemoe")), random_prompts(40, 9))
    assert report.first_failure == "model.layers.1.block_sparse_moe.experts"


@each_device
def test_the_kernels_pass_gradcheck_and_their_choices_are_seen(tiny, device):
    model = load_model(tiny("qwen3_moe", num_hidden_layers=1), "float32", device, "triton")
    router = model.model.layers[0].mlp.gate.weight.data
    router[1] = router[0] * (1 + 1e-7 * torch.randn_like(router[0]))  # a near-tie in every token
    report = parity.gradcheck(
        model, lambda checked: checked(IDS, labels=IDS, output_router_logits=True).loss, samples=4, only="mlp"
    )
    report.raise_if_failed()


def test_hyper_connections_start_at_the_same_function(tiny):
    folder = tiny("granitemoe")
    assert error(load_model(folder, device="cpu", hc_streams=4)(IDS).logits, reference_model(folder)(IDS).logits) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 6}, "num_experts_per_tok must be a positive integer of at most 5"),
        ("qwen3_moe", {"num_experts": 4}, r"unexpected: model.layers.0.mlp.experts.4"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling must be a positive number"),
        ("granitemoe", {"num_local_experts": "5"}, "num_local_experts"),
    ],
)
def test_bad_configs(tiny, family, changes, cause):
    with pytest.raises(ValueError, match=cause):
        load_model(tiny(family), device="cpu", **changes)


@pytest.mark.slow
@pytest.mark.hub
def test_real_granite_gives_the_greedy_tokens_of_transformers():
    with LLM(GRANITE, "float32", max_model_len=256) as llm:
        outputs = run(llm, ["The capital of France is", "def fibonacci(n):"], greedy(24))
    reference = reference_model(GRANITE)
    for output, ours in zip(outputs, ids(outputs), strict=True):
        prompt = torch.tensor([output.prompt_token_ids])
        theirs = reference.generate(prompt, do_sample=False, max_new_tokens=24)[0, prompt.shape[1] :].tolist()
        assert ours[: len(theirs)] == theirs
    assert "Paris" in outputs[0].outputs[0].text


@pytest.mark.slow
@pytest.mark.hub
def test_real_granite_aligns_in_bf16():
    align_checkpoint(GRANITE, None, None, 8, False, "bfloat16", "auto", "auto").raise_if_failed()
