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


def squares(model):
    return (model(X) - 0.3).square().mean()


def language_loss(model):
    return model(IDS, labels=IDS).loss


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.LayerNorm(32), nn.Linear(32, 4))


def change_gradient(module, change):
    module.register_forward_hook(lambda _, __, y: bugs.with_gradient_of(y, change(y)))


def test_a_right_model_passes_and_is_left_as_it_was():
    for dtype in (torch.float32, torch.float64):
        model = mlp().to(dtype)
        before = copy.deepcopy(model.state_dict())
        report = parity.gradcheck(model, lambda m: m(X.to(m[0].weight.dtype)).square().mean())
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
        report = parity.gradcheck(model, squares, twin)
        assert report.first_failure.startswith("2.")
        assert {row.name[0] for row in report.failures} == {"0", "2"}
        assert all(row.error == pytest.approx(0.002, rel=0.01) for row in report.failures)


def test_a_small_tensor_is_checked_whole():
    model = mlp()
    least = int(torch.autograd.grad(squares(model), model[3].weight)[0].abs().argmin())
    model[3].weight.register_hook(
        lambda g: g.flatten().index_add(0, torch.tensor([least]), g.max()[None] / 200).view(4, 32)
    )
    row = parity.gradcheck(model, squares).failures[0]
    assert (row.name, f"at {list(divmod(least, 32))}" in row.reason) == ("3.weight", True)


@pytest.mark.parametrize("change", [lambda g: 1.01 * g, torch.zeros_like, lambda g: g.roll(1, 0)])
def test_unused_rows_do_not_make_the_check_empty(change):
    table = nn.Embedding(20_000, 16)
    loss = lambda m: m(IDS).sin().sum()  # noqa: E731
    parity.gradcheck(table, loss).raise_if_failed()
    table.weight.register_hook(change)
    assert parity.gradcheck(table, loss).first_failure == "weight"


def test_a_reference_shows_where_to_sample():
    model = nn.Linear(16, 3000)
    reference = copy.deepcopy(model)
    model.bias.register_hook(lambda g: g.index_fill(0, g.abs().argsort()[1500], 0))
    assert parity.gradcheck(model, squares, reference, samples=2).first_failure == "bias"


def test_missing_unused_and_vanishing_gradients():
    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))  # the norm cancels the first bias
    model.unused = nn.Parameter(torch.ones(3))
    report = parity.gradcheck(model, squares)
    report.raise_if_failed()
    assert report.notes == ["The loss does not depend on unused, 0.bias."]
    with model[0].bias.register_hook(lambda g: g + 0.01):
        assert "true gradient is zero" in parity.gradcheck(model, squares).verdict
    model[2].forward = lambda x: F.linear(x, model[2].weight, model[2].bias.detach())
    assert [(row.name, row.reason) for row in parity.gradcheck(model, squares).failures] == [
        ("2.bias", "no gradient arrives")
    ]


def test_a_gradient_that_nearly_cancels_is_held_to_its_rounding_and_a_tiny_one_is_not():
    model = nn.Sequential(nn.Linear(16, 8), nn.RMSNorm(8, 1e-6))
    model.gain, model.shift = nn.Parameter(torch.ones(())), nn.Parameter(torch.randn(8))
    loss = lambda m: m[1](m.gain * m[0](X) + 1e-7 * m.shift).sin().sum()  # noqa: E731
    report = parity.gradcheck(model, loss)
    assert (report.passed, report.notes[0].endswith("rounding: gain.")) == (True, True), report
    model.shift.register_hook(lambda g: 1.01 * g)
    assert parity.gradcheck(model, loss).first_failure == "shift"


def test_nothing_compared_and_nan_fail():
    assert "nothing was compared" in parity.gradcheck(mlp(), lambda m: 0 * squares(m)).verdict
    assert "nothing was compared" in parity.gradcheck(mlp().requires_grad_(False), squares).verdict
    assert "NaN" in parity.gradcheck(mlp(), lambda m: torch.nan * squares(m)).verdict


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
    router.weight.data[1::2], router.bias.data[1::2] = router.weight.data[::2], router.bias.data[::2]
    router.weight.data[5], router.bias.data[5] = router.weight.data[0], router.bias.data[0]
    parity.gradcheck(router, lambda m: (m(X).softmax(1) * pick(m(X)) * torch.arange(6)).sum()).raise_if_failed()


def test_dropout_repeats():
    report = parity.gradcheck(nn.Sequential(nn.Linear(16, 8), nn.Dropout(0.5), nn.Linear(8, 3)), squares)
    assert (report.passed, "random numbers" in report.notes[0]) == (True, True)


def test_transformers_casts_are_named_and_lifted(tiny):
    report = parity.gradcheck(reference_model(tiny(num_hidden_layers=1)), language_loss, samples=4, only="proj|embed")
    report.raise_if_failed()
    assert "not truly fp64: it casts to float32" in report.notes[0]
    assert "Qwen3RMSNorm.forward" in report.notes[0]


def test_fp32_that_torch_cannot_see_is_named():
    model = mlp()
    rounded = lambda y: torch.from_numpy(y.detach().numpy().astype("f4").astype(y.detach().numpy().dtype))  # noqa: E731
    model[2].register_forward_hook(lambda _, __, y: bugs.with_gradient_of(rounded(y), y))
    assert any("not truly fp64" in note for note in parity.gradcheck(model, squares).notes)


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
        ((lambda m: m(X),), {}, r"one element, not torch.float32 \[9, 4\]"),
        ((lambda m: 1.0,), {}, "not float"),
        ((X,), {}, "a function"),
        ((squares,), {"only": "("}, "regular expression"),
        ((squares,), {"only": "attn"}, "matches no parameter"),
        ((squares,), {"samples": 0}, "samples"),
    ],
)
def test_bad_arguments(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        parity.gradcheck(mlp(), *arguments, **options)
