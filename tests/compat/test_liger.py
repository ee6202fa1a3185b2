import inspect

import pytest
import torch
from torch import nn

from tests.support.mhc import apart, gates, streams
from tests.support.rule import each_device, error
from twinpass.compat import liger

theirs = pytest.importorskip("liger_kernel.transformers.functional")
TheirMHC = pytest.importorskip("liger_kernel.transformers.mhc").LigerMHC
OPTIONS = {"tmax": 5, "rms_eps": 0.1, "pre_eps": 0.05, "sinkhorn_eps": 0.01, "post_mult": 1.5}


def assert_close(ours, expected):
    for own, other in zip(ours, expected, strict=True):
        assert (own.shape, own.dtype, error(own, other) < 3e-3) == (other.shape, other.dtype, True)


@each_device
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_a_state_dict_of_ligers_gives_its_outputs_and_gradients(device, options):
    old, new = (kind(nn.Linear(32, 32), hc=4, c=32, **options).to(device) for kind in (TheirMHC, liger.LigerMHC))
    for name, value in old.state_dict().items():
        own = new.state_dict()[name]
        assert (own.shape, own.dtype) == (value.shape, value.dtype)
        assert torch.equal(own, value) or float(own.std()) == pytest.approx(float(value.std()), rel=0.3)
    old.b.data.normal_()
    new.load_state_dict(old.state_dict())
    x, found = streams(6, 4, 32, device, torch.float16).view(2, 3, 4, 32).requires_grad_(), []
    for module in (new, old):
        out = module(x)
        dx, dphi, db, *others = torch.autograd.grad(out, [x, *module.parameters()], x.detach().sin())
        found.append([out, dx, dphi, db, torch.stack(others[:3]), *others[3:]])
    assert_close(*found)


@each_device
def test_the_functions(device):
    x, own = streams(5, 4, 32, device, torch.float16), apart(*gates(4, 32, device, torch.float16))
    own, layer, found = [tensor.clone() for tensor in own], nn.Linear(32, 32).to(device), []
    for home in (liger, theirs):
        h_pre, h_post, h_res = home.liger_mhc_coeffs(x, *own, **OPTIONS)
        x_in = home.liger_mhc_pre(x, h_pre)
        out, coefficients = home.liger_mhc_forward(x, layer, *own, return_coeffs=True)
        found.append([h_pre, h_post, h_res, x_in, home.liger_mhc_post_res(x, x_in, h_post, h_res), out, *coefficients])
        found[-1] += [*home.liger_mhc_apply(x, x_in, h_pre, h_post, h_res, return_x_in=True)]
        found[-1] += [home.liger_mhc_apply(x, x_in, h_pre, h_post, h_res), home.liger_mhc_forward(x, torch.sin, *own)]
    assert_close(*found)
    assert all(error(*pair) < 1e-5 for pair in zip(found[0][:3], found[1], strict=False))


def test_the_arguments_are_ligers():
    for name in liger.__all__:
        pair = getattr(liger, name), TheirMHC if name == "LigerMHC" else getattr(theirs, name)
        ours, expected = ({p.name: (p.kind, p.default) for p in inspect.signature(f).parameters.values()} for f in pair)
        assert list(ours.items()) == list(expected.items()), name


def test_fp32_needs_allowing_and_bf16_runs_on_the_cpu():
    x = streams(3, 4, 32)
    for call in (liger.LigerMHC(nn.Identity(), hc=4, c=32), lambda x: liger.liger_mhc_coeffs(x, *apart(*gates(4, 32)))):
        with pytest.raises(AssertionError, match="allow_fp32"):
            call(x)
    module = liger.LigerMHC(nn.Linear(32, 32), hc=4, c=32, allow_fp32=True)
    assert 0 < error(module(x.bfloat16()), module(x)) < 0.01
