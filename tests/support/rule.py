"""When a kernel passes: its relative error against fp64 is within twice that of its twin at the same dtype."""

import pytest
import torch

FLOOR = {torch.float32: 1e-6, torch.float16: 2**-12, torch.bfloat16: 2**-9}
CPU = [pytest.param("cpu", d, marks=pytest.mark.interpreter, id=f"interpreter-{d}") for d in list(FLOOR)[:2]]
GPU = [pytest.param("cuda", d, marks=pytest.mark.gpu, id=f"gpu-{d}") for d in FLOOR]
everywhere = pytest.mark.parametrize(("device", "dtype"), CPU + GPU)
on_gpu = pytest.mark.parametrize(("device", "dtype"), GPU)
# The twins on the CPU and the kernels on the GPU.
default_backends = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def error(value, truth):
    value, truth = (torch.as_tensor(x).detach().cpu().double() for x in (value, truth))
    assert value.shape == truth.shape
    assert truth.norm() > 0, "a zero truth checks nothing"
    return float((value - truth).norm() / truth.norm())


def assert_rule(fast, plain, truth, dtype, name=""):
    budget = max(2 * error(plain, truth), FLOOR[dtype])
    assert error(fast, truth) <= budget, name  # false for NaN


def check_op(op, tensors, grad=True):
    """Hold the outputs of `op(*tensors, backend=...)` to the rule, and its gradients under random cotangents."""
    cotangents = []

    def run(backend, cast):
        inputs = [None if t is None else cast(t).detach().requires_grad_(grad) for t in tensors]
        outputs = op(*inputs, backend=backend)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        if grad:
            if not cotangents:
                cotangents.extend(torch.randn_like(y) for y in outputs)
            leaves = [t for t in inputs if t is not None]
            outputs += torch.autograd.grad(outputs, leaves, [cast(c) for c in cotangents])
        return outputs

    results = run("triton", lambda t: t), run("torch", lambda t: t), run("torch", torch.Tensor.double)
    for index, (fast, plain, truth) in enumerate(zip(*results, strict=True)):
        assert fast.dtype == plain.dtype
        assert truth.dtype == torch.float64
        assert_rule(fast, plain, truth, tensors[0].dtype, f"result {index}")
