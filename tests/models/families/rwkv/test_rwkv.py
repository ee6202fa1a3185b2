"""RWKV-7 and RWKV-X as models: their gradients, their authors' packages, and their initialisation."""

import importlib

import pytest
import torch

from tests.support.rule import assert_rule, default_backends, error
from tests.support.rwkv_models import RANKS, SPARSE, authors_tensors, save_random, write_config
from twinpass import load_model, lora, parity
from twinpass.parity.gradients import finite_differences

SIZES = ("hidden_size", "head_dim", "vocab_size", "intermediate_size", "num_hidden_layers", "moba_past_chunks")
# Sizes, the rank, tokens, and the labels that are ignored. Only the last drops chunks.
CASES = {
    "a": ((64, 32, 48, 32, 2, 3), 8, 7, []),
    "b": ((48, 16, 40, 24, 3, 2), 6, 6, []),
    "c": ((32, 16, 40, 24, 3, 1), 4, 11, [3, 4, 9]),
}


def gradcheck_params():
    yield pytest.param("c", "cpu", "torch", False)
    for case in CASES:
        yield pytest.param(case, "cpu", "torch", True, marks=pytest.mark.slow)
        yield pytest.param(case, "cpu", "triton", True, marks=[pytest.mark.interpreter, pytest.mark.slow])
        yield pytest.param(case, "cuda", "triton", False, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("case", "device", "backend", "whole_vectors"), list(gradcheck_params()))
def test_every_gradient_against_finite_differences(tmp_path, monkeypatch, case, device, backend, whole_vectors):
    if not whole_vectors:
        monkeypatch.setattr(finite_differences, "MAX_UNSAMPLED_SIZE", 0)
    sizes, rank, tokens, ignored = CASES[case]
    config = dict(zip(SIZES, sizes, strict=True)) | dict.fromkeys(RANKS, rank)
    model = load_model(save_random(tmp_path, **config, moba_layers=1, moba_chunk_size=2), "float32", device, backend)
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    labels = ids.index_fill(1, torch.tensor(ignored, dtype=torch.long), -100)
    dense = load_model(tmp_path, "float32", device, backend, moba_past_chunks=99)
    assert (error(model(ids).logits, dense(ids).logits) > 1e-3) == (case == "c")
    twin = load_model(tmp_path, "float64", "cpu")
    report = parity.gradcheck(
        model, lambda checked: checked(ids, labels=labels).loss, twin, samples=6 if whole_vectors else 1
    )
    report.raise_if_failed()
    assert {name for name, _ in model.named_parameters()} <= {row.name for row in report.rows}
    assert {row.status for row in report.rows} == {"ok"}


@pytest.mark.parametrize(
    ("device", "dtype"),
    [pytest.param("cpu", "float32", marks=pytest.mark.interpreter)]
    + [pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in ("float32", "bfloat16")],
)
def test_kernels_give_the_twins_gradients_on_packed_sequences(tmp_path, device, dtype):
    folder = save_random(tmp_path, **SPARSE | {"moba_past_chunks": 1 if dtype == "float32" else 999})
    lengths = (11, 2) if device == "cpu" else (150, 2, 70)
    sequences = [torch.randint(300, (length,)).tolist() for length in lengths]

    def gradients(dtype, backend):
        model = load_model(folder, dtype, device, backend)
        return torch.autograd.grad(torch.cat(model.token_logprobs(sequences)).sum(), list(model.parameters()))

    def flat(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors])

    of_kernels = gradients(dtype, "triton")
    of_twins = gradients(dtype, "torch")
    truth = gradients("float64", "torch")
    assert_rule(flat(of_kernels), flat(of_twins), flat(truth), getattr(torch, dtype))
    assert max(map(error, of_kernels, truth)) < (1e-4 if dtype == "float32" else 0.15)


def test_logits_are_those_of_the_rwkv_package(tmp_path, monkeypatch):
    monkeypatch.setenv("RWKV_V7_ON", "1")
    monkeypatch.setenv("RWKV_JIT_ON", "0")
    torch.save(authors_tensors(3), tmp_path / "model.pth")
    ids = torch.randint(100, (1, 40))
    model = load_model(tmp_path / "model.pth", device="cpu")
    model.save_pth(tmp_path / "again.pth")
    for name in ("model", "again"):
        theirs = importlib.import_module("rwkv.model").RWKV(str(tmp_path / name), "cpu fp32")
        prefill, state = theirs.forward(ids[0, :39].tolist(), None, full_output=True)
        logits = torch.cat([prefill, theirs.forward(ids[0, 39:].tolist(), state)[0][None]])
        assert error(model(ids).logits[0], logits) < 1e-5


@pytest.mark.parametrize(("blocks", "attention"), [(2, 2), (4, 2), (3, 1)])  # it never runs leftover RWKV blocks
def test_dense_logits_are_those_of_the_rwkv_x_package(tmp_path, blocks, attention):
    from rwkv_x.model import RWKV_X

    torch.save(authors_tensors(blocks, attention), tmp_path / "model.pth")
    ids = torch.randint(100, (1, 30))
    model = load_model(tmp_path / "model.pth", device="cpu", moba_chunk_size=8, moba_past_chunks=3)
    model.save_pth(tmp_path / "again.pth")
    for name in ("model.pth", "again.pth"):
        logits = RWKV_X(str(tmp_path / name), "cpu fp32").forward(ids[0].tolist(), None, full_output=True)[0]
        assert error(model(ids).logits[0], logits.view(30, -1)) < 1e-5


@default_backends
@pytest.mark.parametrize("places", [[], [0], [0, 2]])
def test_nothing_leaks_between_packed_sequences(tmp_path, device, places):
    model = load_model(save_random(tmp_path, **SPARSE | {"moba_layers": places}), "float32", device)
    sequences = [torch.randint(300, (length,)).tolist() for length in (19, 2, 33)]
    for ids, together in zip(sequences, model.token_logprobs(sequences), strict=True):
        assert error(together, model.token_logprobs([ids])[0]) < 1e-5


def test_hooks_change_nothing(tmp_path):
    model = load_model(save_random(tmp_path, **SPARSE), device="cpu")
    ids = torch.randint(300, (2, 14))
    seen = set()
    before = model(ids).logits
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: seen.add(name))
    assert error(model(ids).logits, before) < 1e-5
    assert seen == {name for name, _ in model.named_modules()} - {"model.layers"}


def test_the_authors_initialisation(tmp_path):
    model = load_model(write_config(tmp_path, num_hidden_layers=4), device="cpu", load_format="dummy")
    att, ffn = model.model.layers[1].att, model.model.layers[1].ffn
    # Channel 8 of 32 in layer 1 of 4, worked by hand from the recipe.
    expected = {"x_r": 0.18775, "x_w": 0.60771, "x_k": 0.51703, "w0": -4.90441, "a0": -0.28544, "v0": 0.82677}
    assert {name: float(getattr(att, name).data[8]) for name in expected} == pytest.approx(expected, abs=2e-5)
    assert float(ffn.x_k.data[8]) == pytest.approx(0.35508, abs=2e-5)
    for linear, gain in ((att.receptance, 1), (att.key, 0.1), (att.w2, 0.1), (model.lm_head, 0.5 * (300 / 32) ** 0.5)):
        assert error(linear.weight.T @ linear.weight, gain**2 * torch.eye(linear.in_features)) < 1e-5
    assert not any(linear.weight.any() for linear in (att.output, ffn.value, att.w1, att.a1, att.v1, att.g1))
    assert 0 < model.model.embed_tokens.weight.abs().max() <= 1e-4
    single = load_model(tmp_path, device="cpu", load_format="dummy", num_hidden_layers=1, norm_first=False)
    assert single.model.layers[0].ln0 is None
    assert all(weight.isfinite().all() for weight in single.parameters())


@pytest.mark.parametrize(("stored", "added", "places"), [("pth", 2, [2, 5]), ("fla", [0, 3], [0, 3])])
def test_an_expanded_model_starts_at_the_same_function_and_learns(tmp_path, stored, added, places):
    source = save_random(tmp_path, num_hidden_layers=4)
    if stored == "pth":
        source = tmp_path / "model.pth"
        torch.save(authors_tensors(4, width=32, head=16), source)
    ids = torch.randint(100, (2, 20))
    model = load_model(source, device="cpu", moba_layers=added, moba_chunk_size=4)
    assert (model.config.num_hidden_layers, model.config.moba_layers) == (6, places)
    assert torch.equal(model(ids).logits, load_model(source, device="cpu")(ids).logits)
    model(ids, labels=ids).loss.backward()
    assert model.model.layers[places[0]].att.output.weight.grad.any()
    model.save_pretrained(tmp_path / "expanded")
    assert torch.equal(load_model(tmp_path / "expanded", device="cpu")(ids).logits, model(ids).logits)


def test_lora_saves_loads_and_merges(tmp_path):
    folder = save_random(tmp_path, **SPARSE)
    ids = torch.randint(300, (1, 12))
    model = lora.add(load_model(folder, device="cpu"), 2, targets=["receptance", "key", "value", "output"])
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.05)
    lora.save(model, tmp_path / "adapter")
    other = load_model(folder, device="cpu")
    assert error(other(ids).logits, model(ids).logits) > 0.01
    assert error(lora.merge(lora.load(other, tmp_path / "adapter"))(ids).logits, model(ids).logits) < 1e-5
