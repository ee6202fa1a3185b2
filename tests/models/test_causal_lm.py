"""`CausalLM`: its logits, losses and gradients, against transformers and against its own twins."""

import copy
import pickle

import pytest
import torch

from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import assert_rule, default_backends, error, everywhere
from tests.support.rwkv_models import SPARSE, save_random
from twinpass import LLM, load_model, parity
from twinpass.ops.logprobs import pieces

IDS = torch.tensor(random_prompts(12, 12, 12))
BIASES = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "pad_token_id": int(IDS[0, 3])}


def gradients(model, ids=IDS):
    """Return the loss, and then each parameter's gradient by name."""
    loss = model(ids, labels=ids).loss
    loss.backward()
    return {"loss": loss} | {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("llama", BIASES), ("qwen2", {}), ("qwen3", {})])
def test_loss_and_every_gradient_against_transformers(tiny, family, config):
    folder = tiny(family, **config)
    models = load_model(folder, device="cpu"), reference_model(folder)
    parity.align(*models, IDS, backward=True).raise_if_failed()
    ours, theirs = map(gradients, models)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert error(ours[name], theirs[name]) < 1e-4, name


@everywhere
def test_gradients_through_the_kernels(tiny, device, dtype):
    runs = ((dtype, "triton"), (dtype, "torch"), (torch.float64, "torch"))
    results = [gradients(load_model(tiny(), run_dtype, device, backend)) for run_dtype, backend in runs]
    for name in list(results[0])[1:]:
        assert_rule(*(result[name] for result in results), dtype, name)


def test_float64_gradients_against_finite_differences(tiny):
    model = load_model(tiny(), "float64", "cpu")
    report = parity.gradcheck(
        model, lambda checked: checked(IDS, labels=IDS).loss, only="proj|embed|head|k_norm", samples=4
    )
    assert max(row.error for row in report.rows) < 1e-6
    assert not report.notes  # no twin casts to fp32


def test_a_model_can_be_copied_and_sent_to_another_process(tiny):
    model = LLM(tiny(), device="cpu").model
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with torch.no_grad():
            assert error(twin(IDS).logits, model(IDS).logits) < 1e-6
            twin.model.layers[0].mlp.up_proj.weight.neg_()
            assert error(twin(IDS).logits, model(IDS).logits) > 0.01


def test_padding_on_either_side(tiny):
    model = load_model(tiny(), device="cpu")
    reference = reference_model(tiny())
    mask = torch.ones_like(IDS)
    mask[0, :5] = mask[1, 8:] = 0
    assert error(model(IDS, mask).logits[mask == 1], reference(IDS, mask).logits[mask == 1]) < 1e-5
    labels = IDS.masked_fill(mask == 0, -100)
    labels[0, 5] = labels[2, :4] = -100  # transformers would predict a row's first token from its padding
    assert error(model(IDS, mask, labels).loss, reference(IDS, mask, labels=labels).loss) < 1e-6


def test_token_logprobs_a_few_rows_at_a_time(tiny, monkeypatch):
    monkeypatch.setattr(pieces, "LOGITS_AT_ONCE", 7 * 260)
    model = load_model(tiny(), device="cpu")
    reference = reference_model(tiny())
    sequences = random_prompts(9, 1, 30)
    rows = []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    ours = model.token_logprobs(sequences)
    assert [len(logprobs) for logprobs in ours] == [8, 0, 29]
    assert max(rows) == 7
    theirs = []
    for ids in sequences:
        all_logprobs = reference(torch.tensor([ids])).logits[0].log_softmax(1)
        theirs.append(all_logprobs[range(len(ids) - 1), ids[1:]])
    weights = torch.randn(37)
    for results in (ours, theirs):
        (torch.cat(results) @ weights).backward()
    assert error(torch.cat(ours), torch.cat(theirs)) < 1e-5
    for name, parameter in reference.named_parameters():
        assert error(model.get_parameter(name).grad, parameter.grad) < 1e-4, name


def test_the_engine_serves_the_model_that_it_trains(tiny):
    llm = LLM(tiny(), device="cpu")
    before = gradients(llm.model)["loss"]
    torch.optim.SGD(llm.model.parameters(), 0.1).step()
    after = llm.model.token_logprobs(IDS)
    assert -torch.cat(after).mean() < before
    with torch.no_grad():  # the fused route, through the stacked weights
        assert error(torch.cat(llm.model.token_logprobs(IDS)), torch.cat(after)) < 1e-5


@default_backends
def test_autocast(tiny, device):
    exact = gradients(load_model(tiny(), "float32", device))
    model = load_model(tiny(), "float32", device)
    with torch.autocast(device, torch.bfloat16):
        loss = model(IDS, labels=IDS).loss
    loss.backward()
    assert 0 < error(loss, exact["loss"]) < 0.01
    assert all(error(parameter.grad, exact[name]) < 0.1 for name, parameter in model.named_parameters())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((IDS[0],), r"\[batch, tokens\]"),
        ((IDS + 200,), "outside the vocabulary"),
        ((IDS, IDS[:2]), "attention_mask must have shape"),
        ((IDS, None, torch.full_like(IDS, -100)), "no token to predict"),
        ((IDS, None, -IDS), "labels holds id"),
    ],
)
def test_bad_input(tiny, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        load_model(tiny(), device="cpu")(*arguments)


def test_position_ids_mark_packed_sequences(tiny):
    model = load_model(tiny(), device="cpu")
    positions = torch.tensor([[*range(5), *range(7)]] * 3)
    logits = model(IDS, position_ids=positions).logits
    reference = reference_model(tiny())
    assert error(logits, torch.cat([reference(part).logits for part in IDS.split([5, 7], 1)], 1)) < 1e-5
    apart = [ids for row in IDS for ids in row.split([5, 7])]
    packed_loss = model(IDS, labels=IDS, position_ids=positions).loss
    assert error(packed_loss, -torch.cat(model.token_logprobs(apart)).mean()) < 1e-6
    with pytest.raises(ValueError, match="count from 0"):
        model(IDS, position_ids=positions + 1)


@default_backends
@pytest.mark.parametrize("kind", ["qwen3_moe", "mhc", "rwkv_x"])
def test_checkpointing_keeps_less_and_changes_no_gradient(tiny, tmp_path, device, kind):
    if kind == "rwkv_x":
        model = load_model(save_random(tmp_path, **SPARSE), "float32", device)
    elif kind == "mhc":
        model = load_model(tiny("qwen3"), "float32", device, hc_streams=2)
    else:
        model = load_model(tiny(kind), "float32", device)
    positions = torch.arange(12).expand(3, -1)

    def count_saved_tensors_and_differentiate():
        saved = []

        def save(tensor):
            saved.append(tensor.shape)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            loss = model(IDS, labels=IDS, position_ids=positions, output_router_logits="moe" in kind).loss
        return len(saved), torch.autograd.grad(loss, list(model.parameters()))

    model.gradient_checkpointing_enable()
    saved_with, gradients_with = count_saved_tensors_and_differentiate()
    model.gradient_checkpointing_disable()
    saved_without, gradients_without = count_saved_tensors_and_differentiate()
    assert saved_with < saved_without / 2
    assert all(map(torch.equal, gradients_with, gradients_without))
