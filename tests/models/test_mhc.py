"""The decoder with hyper-connections."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import SMOLLM
from tests.support.mhc import randomise
from tests.support.oracle import everything, random_prompts, reference_model, run
from tests.support.rule import default_backends, each_device, error, everywhere
from twinpass import LLM, layers, load_model, parity

IDS = torch.tensor(random_prompts(9, 9))


def loss(model):
    return model(IDS, labels=IDS).loss


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    """The folder of a tiny model with four streams, whose connections are far from plain residuals."""
    folder = tmp_path_factory.mktemp("mhc")
    randomise(load_model(tiny(), device="cpu", hc_streams=4)).save_pretrained(folder)
    return folder


@default_backends
@pytest.mark.parametrize(("family", "streams"), [("llama", 4), ("qwen2", 3), ("qwen3", 4), ("qwen3", 1)])
def test_a_converted_model_starts_at_the_same_function(tiny, device, family, streams):
    model = load_model(tiny(family), "float32", device, hc_streams=streams)
    assert error(model(IDS).logits, reference_model(tiny(family))(IDS).logits) < 1e-4
    gain = layers.mhc_gain(model, IDS)
    assert (len(gain.names), gain.max_row_sum, gain.max_column_sum) == pytest.approx((4, 1, 1), abs=1e-4)


@pytest.mark.hub
def test_real_weights_start_at_the_same_function():
    ids = torch.tensor([[1, 504, 3575, 282, 4649, 314, 7042, 30]])
    model = load_model(SMOLLM, device="cpu", hc_streams=4)
    with torch.no_grad():
        assert error(model(ids).logits, reference_model(SMOLLM)(ids).logits) < 1e-3


def test_the_streams_come_apart_in_training(tiny):
    model = load_model(tiny(), device="cpu", hc_streams=4)
    spreads = []
    model.model.layers[1].register_forward_hook(
        lambda _, __, streams: spreads.append((streams.std(1).norm() / streams[:, 0].norm()).item())
    )
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(10):
        optimiser.zero_grad()
        loss(model).backward()
        optimiser.step()
    assert spreads[0] < 1e-6 < 0.01 < spreads[-1]


@everywhere
def test_both_back_ends_give_the_same_logits_and_gradients(saved, device, dtype):
    models = [load_model(saved, dtype, device, backend) for backend in ("triton", "torch")]
    parity.align(*models, IDS[:1, :7], backward=True).raise_if_failed()


@each_device
@pytest.mark.parametrize("converted", [False, True])
def test_gradcheck(tiny, device, converted):
    model = load_model(tiny(num_hidden_layers=1 if converted else 2), "float32", device, "triton", hc_streams=2)
    report = parity.gradcheck(model if converted else randomise(model), loss, samples=3, only="_hc|embed")
    report.raise_if_failed()


@pytest.mark.parametrize(
    ("device", "backend", "dtype"),
    [
        ("cpu", "torch", "float32"),
        pytest.param("cpu", "triton", "float16", marks=pytest.mark.interpreter),
        pytest.param("cuda", "triton", "float32", marks=pytest.mark.gpu),
        pytest.param("cuda", "triton", "bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_the_engine_decodes_what_the_full_forward_gives(saved, device, backend, dtype):
    llm = LLM(saved, dtype, device, backend, max_num_batched_tokens=8, max_num_seqs=2, num_kv_blocks=4)
    assert (llm.engine.runner.graphs is not None) == (device == "cuda")
    model = load_model(saved, "float64", "cpu")
    tolerance = {"float32": 1e-5, "float16": 5e-3}.get(dtype, 4e-2)
    states = []
    model.model.layers[0].register_forward_hook(lambda _, __, streams: states.append(streams.mean(1)))
    for output in run(llm, random_prompts(9, 2), everything(3)):
        sample = output.outputs[0]
        truth = model.token_logprobs([output.prompt_token_ids + sample.token_ids])[0]
        assert error(output.prompt_token_logprobs[1:] + sample.token_logprobs, truth) < tolerance
        assert error(sample.hidden_states[1], states[-1][:-1]) < tolerance
    if (device, backend) != ("cpu", "triton"):  # which would take long
        parity.align(llm, model, random_prompts(9, 2)).raise_if_failed()


def test_a_hook_on_a_connection_can_change_its_coefficients(saved):
    model = load_model(saved, device="cpu")
    before = model(IDS).logits
    with model.model.layers[0].mlp_hc.register_forward_hook(lambda *_: None):
        assert error(model(IDS).logits, before) < 1e-6
    model.model.layers[0].mlp_hc.register_forward_hook(lambda _, __, output: (output[0], 0 * output[1], output[2]))
    loss(model).backward()
    assert not model.model.layers[0].mlp.down_proj.weight.grad.any()


def test_saving_and_loading(saved, tmp_path):
    model = load_model(saved, "bfloat16", "cpu")
    model.save_pretrained(tmp_path)
    again = load_model(tmp_path, "bfloat16", "cpu")
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    assert (again.model.layers[0].attn_hc.b.dtype, again.config.model_type) == (torch.float32, "qwen3")
    config = json.loads((tmp_path / "config.json").read_text())
    assert [config[key] for key in ("model_type", "hc_streams", "hc_sinkhorn_iters")] == ["qwen3_mhc", 4, 20]
    with pytest.raises(ValueError, match="qwen3_mhc"):
        reference_model(tmp_path)  # rather than run without the connections
    weights = load_file(tmp_path / "model.safetensors")
    save_file({name: value for name, value in weights.items() if "_hc." not in name}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"missing: model\.layers\.0\.attn_hc\.phi"):
        load_model(tmp_path, device="cpu")


def test_a_model_without_connections_saves_none(tiny, tmp_path):
    load_model(tiny(), device="cpu", hc_streams=None).save_pretrained(tmp_path)
    assert "hc_" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"hc_streams": 0}, "from 1 to 16"),
        ({"hc_streams": 17}, "from 1 to 16"),
        ({"hc_streams": "4"}, "from 1 to 16"),
        ({"hc_sinkhorn_iters": 0}, "at least 1"),
        ({"hc_streams": 2}, r"attn_hc.phi is \[192, 24\], not \[96, 8\]"),
    ],
)
def test_bad_overrides(saved, overrides, cause):
    with pytest.raises(ValueError, match=cause):
        load_model(saved, device="cpu", **overrides)
