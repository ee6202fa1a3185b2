"""`gradcheck` passes right gradients, and names the parameter next to a wrong one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import bugs
from tests.support.oracle import random_prompts, reference_model
from tests.support.rule import each_device
from twinpass import load_model, parity

X = torch.randn(9, 16, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor(random_prompts(8))


def squared_error(model):
    return (model(X) - 0.3).square().mean()


def language_loss(model):
    return model(IDS, labels=IDS).loss


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.LayerNorm(32), nn.Linear(32, 4))


def change_gradient(module, change):
    """Leave the module's output `y` as it is, but give it the gradient of `change(y)`."""
    module.register_forward_hook(lambda _, __, y: bugs.with_gradient_of(y, change(y)))


def test_a_right_model_passes_and_is_left_as_it_was():
    for dtype in (torch.float32, torch.float64):
        model = mlp().to(dtype)
        before = copy.deepcopy(model.state_dict())
        report = parity.gradcheck(model, lambda model: model(X.to(model[0].weight.dtype)).square().mean())
        report.raise_if_failed()
        assert {row.name for row in report.rows} == set(before)
        assert all(row.error < 1e-5 and row.budget == 1e-3 for row in report.rows)
        assert not report.notes
        for name, parameter in model.named_parameters():
            assert (parameter.grad, parameter.dtype, parameter.requires_grad) == (None, dtype, True)
            assert torch.equal(parameter, before[name])


def test_the_first_failure_lies_next_to_the_cause():
    model = mlp()
    reference = copy.deepcopy(model)
    change_gradient(model[2], lambda y: 1.002 * y)
    for twin in (reference, None):
        report = parity.gradcheck(model, squared_error, twin)
        assert report.first_failure.startswith("2.")
        assert {row.name[0] for row in report.failures} == {"0", "2"}
        assert all(row.error == pytest.approx(0.002, rel=0.01) for row in report.failures)


def test_a_small_tensor_is_checked_whole():
    model = mlp()
    smallest = int(torch.autograd.grad(squared_error(model), model[3].weight)[0].abs().argmin())

    def change_the_smallest(grad):
        return grad.flatten().index_add(0, torch.tensor([smallest]), grad.max()[None] / 200).view(4, 32)

    model[3].weight.register_hook(change_the_smallest)
    row = parity.gradcheck(model, squared_error).failures[0]
    assert (row.name, f"at {list(divmod(smallest, 32))}" in row.reason) == ("3.weight", True)


@pytest.mark.parametrize("change", [lambda grad: 1.01 * grad, torch.zeros_like, lambda grad: grad.roll(1, 0)])
def test_unused_rows_do_not_make_the_check_empty(change):
    def loss(model):
        return model(IDS).sin().sum()

    table = nn.Embedding(20_000, 16)
    parity.gradcheck(table, loss).raise_if_failed()
    table.weight.register_hook(change)
    assert parity.gradcheck(table, loss).first_failure == "weight"


def test_a_reference_shows_where_to_sample():
    model = nn.Linear(16, 3000)
    reference = copy.deepcopy(model)
    model.bias.register_hook(lambda grad: grad.index_fill(0, grad.abs().argsort()[1500], 0))
    assert parity.gradcheck(model, squared_error, reference, samples=2).first_failure == "bias"


def test_missing_unused_and_vanishing_gradients():
    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))  # the norm cancels the first bias
    model.unused = nn.Parameter(torch.ones(3))
    report = parity.gradcheck(model, squared_error)
    report.raise_if_failed()
    assert report.notes == ["The loss does not depend on unused, 0.bias."]
    with model[0].bias.register_hook(lambda grad: grad + 0.01):
        assert "true gradient is zero" in parity.gradcheck(model, squared_error).verdict
    model[2].forward = lambda x: F.linear(x, model[2].weight, model[2].bias.detach())
    assert [(row.name, row.reason) for row in parity.gradcheck(model, squared_error).failures] == [
        ("2.bias", "no gradient arrives")
    ]


def test_a_gradient_that_nearly_cancels_is_held_to_its_rounding_and_a_tiny_one_is_not():
    model = nn.Sequential(nn.Linear(16, 8), nn.RMSNorm(8, 1e-6))
    model.gain = nn.Parameter(torch.ones(()))
    model.shift = nn.Parameter(torch.randn(8))

    def loss(model):  # the norm nearly cancels the gain
        return model[1](model.gain * model[0](X) + 1e-7 * model.shift).sin().sum()

    report = parity.gradcheck(model, loss)
    assert (report.passed, report.notes[0].endswith("rounding: gain.")) == (True, True), report
    model.shift.register_hook(lambda grad: 1.01 * grad)
    assert parity.gradcheck(model, loss).first_failure == "shift"


def test_nothing_compared_and_nan_fail():
    assert "nothing was compared" in parity.gradcheck(mlp(), lambda model: 0 * squared_error(model)).verdict
    assert "nothing was compared" in parity.gradcheck(mlp().requires_grad_(False), squared_error).verdict
    assert "NaN" in parity.gradcheck(mlp(), lambda model: torch.nan * squared_error(model)).verdict


@pytest.mark.parametrize(
    "pick",
    [
        lambda scores: torch.zeros_like(scores).scatter(1, scores.topk(2).indices, 1),
        lambda scores: F.one_hot(scores.argmax(1), 6),
        lambda scores: scores >= scores.sort(1).values[:, -2:-1],
    ],
)
def test_choices_are_frozen_at_an_exact_tie(pick):
    router = nn.Linear(16, 6)
    for parameter in router.parameters():  # experts 0, 1 and 5 tie, and so do 2 and 3
        parameter.data[1::2] = parameter.data[::2]
        parameter.data[5] = parameter.data[0]

    def loss(model):
        return (model(X).softmax(1) * pick(model(X)) * torch.arange(6)).sum()

    parity.gradcheck(router, loss).raise_if_failed()


def test_dropout_repeats():
    report = parity.gradcheck(nn.Sequential(nn.Linear(16, 8), nn.Dropout(0.5), nn.Linear(8, 3)), squared_error)
    assert (report.passed, "random numbers" in report.notes[0]) == (True, True)


def test_transformers_casts_are_named_and_lifted(tiny):
    report = parity.gradcheck(reference_model(tiny(num_hidden_layers=1)), language_loss, samples=4, only="proj|embed")
    report.raise_if_failed()
    assert "not truly fp64: it casts to float32" in report.notes[0]
    assert "Qwen3RMSNorm.forward" in report.notes[0]


def test_fp32_that_torch_cannot_see_is_named():
    def rounded(y):
        values = y.detach().numpy()
        return torch.from_numpy(values.astype("float32").astype(values.dtype))

    model = mlp()
    model[2].register_forward_hook(lambda _, __, y: bugs.with_gradient_of(rounded(y), y))
    assert any("not truly fp64" in note for note in parity.gradcheck(model, squared_error).notes)


@each_device
def test_our_kernels_against_their_twins(tiny, device):
    model = load_model(tiny(num_hidden_layers=1), "float32", device, "triton")
    report = parity.gradcheck(model, language_loss, samples=8)
    report.raise_if_failed()
    assert (len(report.rows), report.notes) == (len(list(model.parameters())), [])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bits(tiny, dtype):
    model = load_model(tiny(num_hidden_layers=1), dtype, "cpu")
    parity.gradcheck(model, language_loss, samples=4, only="proj|embed").raise_if_failed()


@pytest.mark.parametrize("name", [name for name, bug in bugs.BUGS.items() if bug.phase == "backward"])
def test_planted_bugs(tiny, name):
    model = bugs.plant(load_model(tiny(**bugs.CONFIG), device="cpu"), name)
    assert not parity.gradcheck(model, language_loss, samples=3, only=r"down_proj|1.self_attn.v_proj")


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((lambda model: model(X),), {}, r"one element, not torch.float32 \[9, 4\]"),
        ((lambda model: 1.0,), {}, "not float"),
        ((X,), {}, "a function"),
        ((squared_error,), {"only": "("}, "regular expression"),
        ((squared_error,), {"only": "attn"}, "matches no parameter"),
        ((squared_error,), {"samples": 0}, "samples"),
    ],
)
def test_bad_arguments(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        parity.gradcheck(mlp(), *arguments, **options)
