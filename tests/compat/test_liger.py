"""The Liger adapter against Liger-Kernel itself."""

import inspect

import pytest
import torch
from torch import nn

from tests.support.mhc import apart, gates, streams
from tests.support.rule import each_device, error
from twinpass.compat import liger

liger_functional = pytest.importorskip("liger_kernel.transformers.functional")
ReferenceMHC = pytest.importorskip("liger_kernel.transformers.mhc").LigerMHC
OPTIONS = {"tmax": 5, "rms_eps": 0.1, "pre_eps": 0.05, "sinkhorn_eps": 0.01, "post_mult": 1.5}


def assert_close(tensors, expected_tensors):
    for tensor, expected in zip(tensors, expected_tensors, strict=True):
        assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
        assert error(tensor, expected) < 3e-3


@each_device
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_a_state_dict_of_ligers_gives_its_outputs_and_gradients(device, options):
    reference = ReferenceMHC(nn.Linear(32, 32), hc=4, c=32, **options).to(device)
    module = liger.LigerMHC(nn.Linear(32, 32), hc=4, c=32, **options).to(device)
    for name, expected in reference.state_dict().items():
        initial = module.state_dict()[name]
        assert (initial.shape, initial.dtype) == (expected.shape, expected.dtype)
        assert torch.equal(initial, expected) or float(initial.std()) == pytest.approx(float(expected.std()), rel=0.3)
    reference.b.data.normal_()
    module.load_state_dict(reference.state_dict())
    x = streams(6, 4, 32, device, torch.float16).view(2, 3, 4, 32).requires_grad_()

    def output_and_gradients(mhc):
        out = mhc(x)
        gradients = torch.autograd.grad(out, [x, *mhc.parameters()], x.detach().sin())
        grad_x, grad_phi, grad_b, *grad_alphas, grad_weight, grad_bias = gradients
        return [out, grad_x, grad_phi, grad_b, torch.stack(grad_alphas), grad_weight, grad_bias]

    assert_close(output_and_gradients(module), output_and_gradients(reference))


@each_device
def test_the_functions(device):
    x = streams(5, 4, 32, device, torch.float16)
    weights = [tensor.clone() for tensor in apart(*gates(4, 32, device, torch.float16))]
    layer = nn.Linear(32, 32).to(device)

    def call_every_function(functions):
        h_pre, h_post, h_res = functions.liger_mhc_coeffs(x, *weights, **OPTIONS)
        x_in = functions.liger_mhc_pre(x, h_pre)
        out, coefficients = functions.liger_mhc_forward(x, layer, *weights, return_coeffs=True)
        return [
            h_pre,
            h_post,
            h_res,
            x_in,
            functions.liger_mhc_post_res(x, x_in, h_post, h_res),
            out,
            *coefficients,
            *functions.liger_mhc_apply(x, x_in, h_pre, h_post, h_res, return_x_in=True),
            functions.liger_mhc_apply(x, x_in, h_pre, h_post, h_res),
            functions.liger_mhc_forward(x, torch.sin, *weights),
        ]

    results = call_every_function(liger)
    expected = call_every_function(liger_functional)
    assert_close(results, expected)
    # The three coefficients are float32, so they agree more closely.
    assert all(error(*pair) < 1e-5 for pair in zip(results[:3], expected[:3], strict=True))


def test_the_arguments_are_ligers():
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    for name in liger.__all__:
        reference = ReferenceMHC if name == "LigerMHC" else getattr(liger_functional, name)
        assert arguments(getattr(liger, name)) == arguments(reference), name


def test_fp32_needs_allowing_and_bf16_runs_on_the_cpu():
    x = streams(3, 4, 32)
    for call in (liger.LigerMHC(nn.Identity(), hc=4, c=32), lambda x: liger.liger_mhc_coeffs(x, *apart(*gates(4, 32)))):
        with pytest.raises(AssertionError, match="allow_fp32"):
            call(x)
    module = liger.LigerMHC(nn.Linear(32, 32), hc=4, c=32, allow_fp32=True)
    assert 0 < error(module(x.bfloat16()), module(x)) < 0.01
