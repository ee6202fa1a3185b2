"""Where kernels are tested, and `twinpass.parity`'s rule for them as assertions."""

import pytest
import torch

from twinpass import parity
from twinpass.ops.runtime.backend import KERNEL_DTYPES
from twinpass.parity.op_rule import hold_to_rule

CPU = [pytest.param("cpu", d, marks=pytest.mark.interpreter, id=f"interpreter-{d}") for d in KERNEL_DTYPES[:2]]
GPU = [pytest.param("cuda", d, marks=pytest.mark.gpu, id=f"gpu-{d}") for d in KERNEL_DTYPES]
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
    measure = hold_to_rule(*(torch.as_tensor(x).cpu().double() for x in (fast, plain, truth)), dtype)
    assert not measure.reason, (name, measure)


def check_op(op, tensors, grad=True):
    parity.check_op(op, tensors, grad).raise_if_failed()
