"""`align` on modules that are not ours."""

import copy
import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests.support.bugs import with_gradient_of
from twinpass import parity
from twinpass.parity.alignment import pair


class Apply(nn.Module):
    """A module with these children, whose forward is `function(self, ...)`."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(inplace=True), nn.LayerNorm(32), nn.Linear(32, 16))


def twins(make=mlp):
    """Return a candidate and a reference that are equal."""
    reference = make()
    return copy.deepcopy(reference), reference


def change_output(module, change=lambda y: 1.01 * y):
    """Plant a bug in the module's output."""
    module.register_forward_hook(lambda _, __, y: change(y))


def failing(*args, **kwargs):
    """Return the labels of the rows that fail when `align` gets these arguments."""
    return [row.label for row in parity.align(*args, **kwargs).failures]


X = torch.randn(2, 9, 16, generator=torch.Generator().manual_seed(0))


def test_in_place_writes_reach_neither_the_record_nor_the_callers_input():
    candidate, reference = twins(lambda: nn.Sequential(nn.ReLU(inplace=True), mlp()))
    x = X.clone()
    assert failing(candidate, reference, x, backward=True) == []
    assert torch.equal(x, X)
    change_output(candidate[1][0], lambda y: torch.where(y < 0, 2 * y, y))  # the ReLU after it erases the error
    assert failing(candidate, reference, x) == ["1.0"]


def test_a_caller_that_counts_on_a_write_to_its_tensor():
    def outer(self, x):
        x = self.first(x)
        self.act(x)
        return self.last(x)

    models = twins(lambda: Apply(outer, first=nn.Linear(16, 16), act=nn.ReLU(inplace=True), last=nn.Linear(16, 4)))
    assert failing(*models, X, backward=True) == []


@dataclasses.dataclass(frozen=True)
class Output:
    hidden: torch.Tensor
    extra: dict
    count: int = 3


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda a, b: (a, None, b), lambda y: y[0] + y[2]),
        (lambda a, b: Output(a, {"b": [b]}), lambda y: y.hidden + y.extra["b"][0]),
    ],
)
def test_every_tensor_of_a_container_counts(pack, unpack):
    def make(scale):
        torch.manual_seed(0)
        inner = Apply(lambda self, x: pack(self.a(x), scale * x.sin()), a=nn.Linear(16, 16))
        return Apply(lambda self, x: self.last(unpack(self.inner(x))), inner=inner, last=nn.Linear(16, 4))

    assert failing(make(1), make(1), X, backward=True) == []
    assert failing(make(1.01), make(1), X) == ["inner"]


def test_flat_tokens_against_a_batch():
    inner, reference_inner = twins()
    candidate = Apply(lambda self, x: self.net(x.flatten(0, 1)), net=inner)
    reference = Apply(lambda self, x: (self.net(x),), net=reference_inner)
    assert failing(candidate, reference, X, backward=True) == []
    change_output(inner[2])
    assert failing(candidate, reference, X) == ["net.2"]


def test_a_module_that_is_called_three_times():
    candidate, reference = twins(lambda: Apply(lambda self, x: self.f(self.f(self.f(x))), f=nn.Linear(16, 16)))
    assert failing(candidate, reference, X, backward=True) == []
    outputs = []

    def change_the_second_output(y):
        outputs.append(y)
        return 1.01 * y if len(outputs) == 2 else y

    candidate.register_forward_pre_hook(lambda *_: outputs.clear())
    change_output(candidate.f, change_the_second_output)
    assert failing(candidate, reference, X) == ["f (call 2)"]


def test_the_order_is_that_of_execution():
    models = twins(lambda: Apply(lambda self, x: self.a(self.b(x)), a=nn.Linear(16, 16), b=nn.Linear(16, 16)))
    change_output(models[0].a)
    change_output(models[0].b)
    assert failing(*models, X) == ["b", "a"]


@pytest.mark.parametrize("name_map", [{"ours": "theirs"}, lambda name: name.replace("ours", "theirs")])
def test_a_name_map(name_map):
    inner, reference_inner = twins()
    candidate = Apply(lambda self, x: self.ours(x), ours=inner)
    reference = Apply(lambda self, x: self.theirs(x), theirs=reference_inner)
    assert failing(candidate, reference, X, backward=True, name_map=name_map) == []
    assert "name_map" in parity.align(candidate, reference, X, backward=True).failures[0].reason
    change_output(inner[0])
    assert failing(candidate, reference, X, name_map=name_map) == ["ours.0"]
    unmapped = parity.align(candidate, reference, X)
    assert (unmapped.first_failure, "name_map" in unmapped.notes[0]) == ("(root)", True)


@pytest.mark.parametrize("raises", [False, True])
def test_both_models_are_left_as_they_were(raises):
    def saved_values(model):
        return pickle.dumps([tensor.tolist() for tensor in model.state_dict().values()])

    models = twins(lambda: nn.Sequential(nn.Linear(16, 9), nn.BatchNorm1d(9), nn.Dropout(0.3), nn.Linear(9, 4)))
    for model in models:
        model(X).sum().backward()
        model[0].bias.requires_grad_(False)
    before = [(saved_values(model), list(model.parameters())) for model in models]
    gradients = [(param, param.grad, param.grad.clone()) for model in models for param in model.parameters()]
    rng_state = torch.get_rng_state()
    if raises:
        with models[1][3].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            parity.align(*models, X, backward=True)
    else:
        parity.align(*models, X, backward=True).raise_if_failed()
    assert torch.equal(rng_state, torch.get_rng_state())
    assert all(param.grad is grad and torch.equal(grad, value) for param, grad, value in gradients)
    for model, (values, parameters) in zip(models, before, strict=True):
        assert values == saved_values(model)
        assert list(map(id, parameters)) == list(map(id, model.parameters()))
        assert model.training
        assert not model[0].bias.requires_grad
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_channels_and_a_huge_row_hide_nothing(dtype):
    gain = torch.ones(16).index_fill(0, torch.tensor([2, 7]), 3000).to(dtype)
    x = torch.cat([1000 * X[0, :1], X[0]]).to(dtype)
    reference = Apply(lambda _, x: x * gain)
    wrong = torch.where(gain == 1, 1.05, gain)
    assert not parity.align(Apply(lambda _, x: x * wrong), reference, x)
    assert not parity.align(Apply(lambda _, x: x * torch.cat([gain[None], 1.05 * gain.expand(9, -1)])), reference, x)
    assert parity.align(Apply(lambda _, x: gain * x), reference, x)


def test_the_budget_follows_the_dtype_and_not_the_reference_s_own():
    candidate, reference = twins()
    budgets = [
        parity.align(candidate.to(dtype), reference, X.to(dtype)).rows[0].budget
        for dtype in (torch.float32, torch.bfloat16)
    ]
    assert budgets[0] < 1e-5 < 1e-3 < budgets[1] < 0.03


def test_autocast_is_named_by_dtype():
    inner, reference = twins()
    candidate = Apply(torch.autocast("cpu", torch.bfloat16)(lambda self, x: self.net(x)), net=inner)
    reference = Apply(lambda self, x: self.net(x), net=reference)
    assert failing(candidate, reference, X)[0] == "net.0"
    assert failing(candidate, reference, X, dtype=torch.bfloat16) == []


def test_a_truth_that_does_not_fit(monkeypatch):
    candidate, reference = twins(lambda: nn.Linear(16, 4096).bfloat16())
    monkeypatch.setattr(pair, "free_bytes", lambda _: 600_000)
    report = parity.align(candidate, reference, X[0].bfloat16())
    assert (report.passed, report.title) == (True, "align, bfloat16 against float32")
    with pytest.raises(ValueError, match="GiB are free"):
        parity.align(candidate.float(), reference, X[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda y: y * torch.nan, "NaN"),
        (lambda y: y.index_fill(1, torch.tensor([4]), torch.inf), "NaN or infinity in row 4"),
        (lambda y: y[:, :8], "shapes cannot be matched"),
        (lambda y: y.transpose(1, 2), "shapes cannot be matched"),
        (lambda y: y[:1], "shapes cannot be matched"),
    ],
)
def test_nan_and_wrong_shapes_fail_with_their_reason(change, reason):
    candidate, reference = twins()
    change_output(candidate[3], change)
    row = parity.align(candidate, reference, X).failures[0]
    assert (row.name, reason in row.reason) == ("3", True), row


def test_nan_in_both_models_is_no_pass():
    assert "reference gives NaN" in parity.align(*twins(), X * torch.nan).verdict


def test_nothing_compared_is_no_pass():
    assert "nothing was compared" in parity.align(*twins(lambda: Apply(lambda _, x: "text")), X).verdict
    assert not parity.align(*twins(), X[:0])
    assert not parity.align(*twins(lambda: Apply(lambda _, x: x + 1)), torch.arange(3), backward=True)


def test_gradients_of_the_input_and_frozen_parameters():
    candidate, reference = twins()
    rows = parity.align(candidate, reference, X, backward=True).rows
    assert {"(input)", *dict(candidate.named_parameters())} <= {row.name for row in rows if row.phase == "backward"}
    candidate[2].bias.requires_grad_(False)
    assert failing(candidate, reference, X, backward=True) == ["2.bias"]
    assert failing(Apply(lambda _, x: x.detach().sin()), Apply(lambda _, x: x.sin()), X, backward=True) == ["(input)"]


def test_a_module_that_detaches_its_output_fails_in_the_backward_pass_alone():
    first, last = nn.Linear(8, 8), nn.Linear(8, 8)
    candidate = nn.Sequential(first, Apply(lambda _, x: x.sin().detach()), last)
    reference = copy.deepcopy(nn.Sequential(first, Apply(lambda _, x: x.sin()), last))
    report = parity.align(candidate, reference, torch.randn(3, 5, 8), backward=True)
    assert (report.failures[0].name, report.failures[0].phase) == ("1", "backward")
    assert all(row.phase == "backward" for row in report.failures)


@pytest.mark.parametrize(("slope", "expected"), [(1, []), (1.1, ["gain"])])
def test_a_gradient_of_one_number_that_nearly_cancels(slope, expected):
    def gated(scale):
        module = Apply(lambda self, x: self.last(x) + scale(self.gain, x), last=nn.Linear(16, 16))
        module.gain = nn.Parameter(torch.tensor(0.5))
        return module

    def scale_by_a_difference(gain, x):
        gain = with_gradient_of(gain, slope * gain)
        return gain * 1.001 * x - gain * x

    reference = gated(lambda gain, x: gain * 1e-3 * x)
    candidate = gated(scale_by_a_difference)
    candidate.load_state_dict(reference.state_dict())
    assert failing(candidate, reference, X, backward=True) == expected


def test_a_backward_that_is_right_for_a_cotangent_of_ones():
    candidate = Apply(lambda _, x: with_gradient_of(2 * x, 2 * x.flip(0)))
    assert failing(candidate, Apply(lambda _, x: 2 * x), X, backward=True) == ["(input)"]


def test_a_fast_path_that_hooks_turn_off_is_still_checked():
    def run(self, x):
        return self.f(x) if self.f._forward_hooks else 1.01 * F.linear(x, self.f.weight, self.f.bias)

    candidate, reference = twins(
        lambda: nn.Sequential(mlp(), Apply(lambda self, x: self.f(x), f=nn.Linear(16, 16)), mlp())
    )
    candidate[1].function = run
    assert "only without hooks" in parity.align(candidate[1], reference[1], X).verdict
    assert failing(candidate, reference, X) == ["1"]


def test_checkpointed_layers():
    inner, reference_inner = twins()
    candidate = Apply(lambda self, x: torch.utils.checkpoint.checkpoint(self.net, x, use_reentrant=False), net=inner)
    assert failing(candidate, Apply(lambda self, x: self.net(x), net=reference_inner), X, backward=True) == []


def test_a_compiled_model():
    candidate, reference = twins()
    assert failing(torch.compile(candidate, backend="aot_eager"), reference, X, backward=True) == []
    candidate[0].bias.data += 0.01
    assert failing(torch.compile(candidate, backend="aot_eager"), reference, X) == ["(root)"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    models = twins()
    with mode():
        assert failing(*models, X, backward=True) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt2", "bert", "gemma", "qwen3_moe"])
def test_two_attention_implementations_of_transformers(family, dtype):
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
    sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 1}
    sizes |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    auto_class = AutoModel if family == "bert" else AutoModelForCausalLM
    models = []
    for attention in ("sdpa", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **sizes)
        model = auto_class.from_config(
            config, attn_implementation=attention, experts_implementation="eager", dtype=dtype
        )
        models.append(model.eval())
    ids = torch.randint(1, 99, (2, 11))
    mask = torch.arange(11) < torch.tensor([[11], [7]])
    parity.align(*models, ids, kwargs={"attention_mask": mask.long()}, backward=True).raise_if_failed()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), (2, 9, 16)),
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Flatten()), (4, 3, 8, 8)),
        (lambda: nn.GRU(16, 8, 2), (9, 2, 16)),
    ],
)
def test_torch_s_own_modules(make, shape, dtype):
    candidate, reference = twins(make)
    parity.align(candidate.to(dtype), reference, torch.randn(shape, dtype=dtype), backward=True).raise_if_failed()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name_map": {"9": "0"}}, "key '9'"),
        ({"name_map": {"0": "9"}}, "value '9'"),
        ({"dtype": "bf16"}, "dtype must be"),
        ({"truth_dtype": torch.float16}, "truth_dtype must be"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        parity.align(*twins(), X, **options)
    with pytest.raises(ValueError, match="not function"):
        parity.align(lambda x: x, mlp(), X)
