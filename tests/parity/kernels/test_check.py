"""`check` runs every kernel, and the error rule of `check_op` fails each kind of wrong one."""

import pytest
import torch

from tests.support.bugs import with_gradient_of
from tests.support.kernels import launched_kernels
from tests.support.rule import each_device
from twinpass import ops, parity
from twinpass.ops.activation import cases as activation_cases


@each_device
def test_check_passes_and_runs_every_kernel(device, monkeypatch):
    from twinpass.ops.runtime import launch as kernels_launch

    kernel_class = type(kernels_launch.join)
    run_kernel = kernel_class.run
    kernels_run = set()

    def run_and_note(kernel, *args, **kwargs):
        kernels_run.add(kernel.fn.__name__)
        return run_kernel(kernel, *args, **kwargs)

    monkeypatch.setattr(kernel_class, "run", run_and_note)
    report = parity.check(device)
    report.raise_if_failed()
    too_large_to_interpret = {"_wkv7_chain_pieces"} if device == "cpu" else set()  # it needs 1,025 tokens
    has_hopper = kernels_launch.can_launch_gluon(torch.empty(1, device=device))
    for_hopper = {name for name in launched_kernels() if "_hopper" in name} | {"_deltas"}
    for_another_chip = set() if has_hopper else for_hopper
    assert launched_kernels() - kernels_run == too_large_to_interpret | for_another_chip
    assert any("bfloat16" in row.name for row in report.rows) == (device == "cuda")
    assert torch.__version__ in report.notes[0]


@each_device
def test_a_wrong_kernel_and_one_that_does_not_compile_are_rows(device, monkeypatch):
    def broken(*tensors, backend, eps):
        raise RuntimeError("out of shared memory")

    swiglu = ops.swiglu

    def wrong_swiglu(*tensors, backend):
        return swiglu(*tensors, backend=backend) * (1.02 if backend == "triton" else 1)

    monkeypatch.setattr(ops, "rms_norm", broken)
    monkeypatch.setattr(activation_cases, "swiglu", wrong_swiglu)
    failures = parity.check(device, only=["norm", "activation"]).failures
    assert {row.name.partition(",")[0] for row in failures} == {"rms_norm", "swiglu"}
    assert failures[0].reason == "RuntimeError: out of shared memory"


@pytest.mark.parametrize(
    ("kernel", "name", "reason"),
    [
        (lambda x: x.sin() * (1 + 1e-5), "output", "over budget"),
        (lambda x: x.sin() * torch.nan, "output", "NaN"),
        (lambda x: x.sin().double(), "output", "float64 is not"),
        (lambda x: x.sin()[None], "output", "shape"),
        (lambda x: with_gradient_of(x.sin(), 0 * x), "input 0", "over budget"),
        (lambda x: x.detach().sin(), "input 0", "does not give"),
    ],
)
def test_the_rule_fails(kernel, name, reason):
    def sine(x, backend):
        return kernel(x) if backend == "triton" else x.sin()

    row = parity.check_op(sine, [torch.randn(50)]).failures[0]
    assert (row.name, reason in row.reason) == (name, True), row


def test_a_twin_that_checks_nothing_fails():
    assert "zero" in parity.check_op(lambda x, backend: 0 * x, [torch.randn(5)]).verdict
    assert "turns float64" in parity.check_op(lambda x, backend: x.float().sin(), [torch.randn(5)]).verdict
