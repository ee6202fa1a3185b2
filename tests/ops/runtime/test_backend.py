"""The choice of back end, the checks of arguments, the error rule and the loading of kernels."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from tests.support.rule import assert_rule
from twinpass import ops
from twinpass.ops.runtime import backend, launch

X = torch.ones(2, 4)
WEIGHT = torch.ones(4)
CACHE = torch.zeros(2, 3, 1, 4, 8)
Q = torch.zeros(1, 2, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(X, WEIGHT, 0.1, backend="cuda"), "backend must be"),
        (lambda: ops.rms_norm(X.double(), WEIGHT, 0.1, backend="triton"), "not torch.float64"),
        (lambda: ops.rms_norm(X, WEIGHT[:3], 0.1), r"weight must have shape \[4\]"),
        (lambda: ops.rms_norm(X, WEIGHT.to("meta"), 0.1), "weight must be on cpu"),
        (lambda: ops.swiglu(X, X.half()), "up must be torch.float32"),
        (lambda: ops.linear(X, torch.ones(3, 4), gated=True), "even number of rows"),
        (lambda: ops.linear(X, torch.ones(3, 5)), r"weight must have shape \[3, 4\]"),
        (lambda: ops.rope(torch.ones(1, 1, 3), X, X), "even D"),
        (lambda: ops.sample(X, torch.ones(2), torch.ones(2, 2)), "keys must be torch.int32"),
        (lambda: ops.PagedBatch.build(Q, CACHE, [1], [5], [[0]]), "do not fit"),
        (lambda: ops.PagedBatch.build(Q, CACHE, [1], [2], [[3]]), "do not fit"),
        (
            lambda: ops.paged_attention(
                Q.clone().requires_grad_(), CACHE, ops.PagedBatch.build(Q, CACHE, [1], [1], [[0]])
            ),
            "no gradient",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.interpreter
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ValueError, match="bfloat16 wrongly"):
        ops.rms_norm(X.bfloat16(), WEIGHT, 0.1, backend="triton")


@pytest.mark.parametrize(
    ("prelude", "message"), [("", "needs a CUDA device"), ("sys.modules['triton'] = None", "not installed")]
)
def test_triton_never_falls_back_and_the_twins_need_none(prelude, message):
    program = f"""import sys, torch
{prelude}
from twinpass import LLM, ops
x = torch.ones(2, 4)
print(ops.swiglu(x, x).shape)
ops.swiglu(x, x, backend="triton")"""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=env)
    assert "[2, 4]" in result.stdout
    assert message in result.stderr


@pytest.mark.parametrize(
    "spoil", [lambda x: x * 1.002, lambda x: x * torch.nan, torch.zeros_like, lambda x: x.bfloat16()]
)
def test_the_rule_itself_fails_wrong_results(spoil):
    truth = torch.randn(1000, dtype=torch.float64)
    with pytest.raises(AssertionError):
        assert_rule(spoil(truth), truth.half(), truth, torch.float16)


def test_launchers_are_built_in_parallel_and_loaded_in_turn(monkeypatch):
    """Triton 3.6 may give a kernel another's launcher if two are loaded at once."""
    building_threads = []
    loads = []  # Each is the thread that loaded a kernel, and how many launchers had been built by then.

    class Kernel:
        src = metadata = None
        run = property(lambda _: loads.append((threading.current_thread(), len(building_threads))))

    driver = SimpleNamespace(launcher_cls=lambda *_: building_threads.append(threading.current_thread()))
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=driver))
    launch.load_kernels([Kernel(), Kernel(), Kernel()] * 2)
    assert threading.current_thread() not in building_threads
    assert loads == [(threading.current_thread(), 3)] * 3


@pytest.mark.parametrize(
    ("hip", "capability", "has_triton", "cause"),
    [
        ("6.4", (9, 4), True, "built for ROCm"),
        (None, (7, 5), True, "compute capability 8.0, and it has 7.5"),
        (None, (9, 0), False, "Triton is not installed"),
        (None, (8, 0), True, None),
    ],
)
def test_auto_takes_the_twins_on_a_gpu_that_cannot_run_the_kernels(hip, capability, has_triton, cause, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(backend, "find_spec", lambda _: has_triton or None)
    monkeypatch.setattr(backend, "_gpu_obstacles", {})
    gpu = torch.device("cuda", 7)
    if cause is None:
        assert backend.resolve_backend("auto", gpu, torch.float16) == "triton"
        return
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        assert [backend.resolve_backend("auto", gpu, torch.float16) for _ in range(2)] == ["torch", "torch"]
    assert len(warned) == 1
    with pytest.raises(ValueError, match=cause):
        backend.resolve_backend("triton", gpu, torch.float16)
