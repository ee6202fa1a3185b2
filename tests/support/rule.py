"""The devices on which kernels are tested, and `twinpass.parity`'s error rule as assertions.

The rule is that a kernel's relative error against float64 is within twice that of its twin in the same dtype.
"""

import pytest
import torch

from twinpass import parity
from twinpass.ops.runtime.backend import KERNEL_DTYPES
from twinpass.parity.kernels.error_rule import apply_error_rule

# Triton's interpreter computes bfloat16 wrongly.
CPU = [
    pytest.param("cpu", dtype, marks=pytest.mark.interpreter, id=f"interpreter-{dtype}")
    for dtype in (torch.float32, torch.float16)
]
GPU = [pytest.param("cuda", dtype, marks=pytest.mark.gpu, id=f"gpu-{dtype}") for dtype in KERNEL_DTYPES]

# These give a test a `device` and a `dtype`: all in which kernels run, or only the GPU's.
everywhere = pytest.mark.parametrize(("device", "dtype"), CPU + GPU)
on_gpu = pytest.mark.parametrize(("device", "dtype"), GPU)
# This gives a test a `device`, for code that runs the twins on the CPU and the kernels on the GPU.
default_backends = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
# This gives a test a `device`, for code that runs the kernels on both: on the CPU, in the interpreter.
each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def error(value, truth):
    """Return the norm of the difference from the truth, relative to the norm of the truth."""
    value, truth = (torch.as_tensor(x).detach().cpu().double() for x in (value, truth))
    assert value.shape == truth.shape
    assert truth.norm() > 0, "a zero truth checks nothing"
    return float((value - truth).norm() / truth.norm())


def assert_rule(fast, plain, truth, dtype, name=""):
    """Assert the rule, given the results of the kernel (`fast`) and its twin (`plain`) in `dtype`, and the truth."""
    measure = apply_error_rule(*(torch.as_tensor(x).cpu().double() for x in (fast, plain, truth)), dtype)
    assert not measure.reason, (name, measure)


def check_op(op, tensors, grad=True):
    """Assert the rule for `op(*tensors, backend=...)`, and with `grad`, for its gradients too."""
    parity.check_op(op, tensors, grad).raise_if_failed()
