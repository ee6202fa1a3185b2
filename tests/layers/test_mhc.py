import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from tests.support.mhc import apart, gates, streams
from tests.support.rule import each_device, error
from twinpass import layers, ops, parity

backends = pytest.mark.parametrize("backend", ["triton", "torch"])


def wrapped(device, backend, layer=None, **options):
    torch.manual_seed(1)
    module = layers.MHC(layer or nn.Linear(64, 64), hc=4, c=64, backend=backend, **options)
    module.load_state_dict(apart(*gates(4, 64))._asdict(), strict=False)
    return module.to(device)


def results(module, x, run=None):
    out = (run or module)(x.requires_grad_())
    return out, *torch.autograd.grad(out, [x, *module.parameters()], x.detach().sin().to(out.dtype))


def assert_same(ours, theirs, tolerance=1e-5):
    for own, other in zip(ours, theirs, strict=True):
        assert (own.dtype, error(own, other) <= tolerance * (30 if own.ndim == 0 else 1)) == (other.dtype, True)


@each_device
@backends
def test_against_deepseek_v4(device, backend):
    theirs = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=64, hc_mult=4)).to(device)
    ours = wrapped(device, backend, nn.Tanh(), transpose=True, pre_eps=1e-6, tmax=theirs.hc_sinkhorn_iters)
    theirs.load_state_dict({"fn": ours.phi.T, "base": ours.b, "scale": torch.stack(ours.gates[2:])})
    x = streams(10, 4, 64, device).view(2, 5, 4, 64)

    def sublayer(x):
        post, comb, collapsed = theirs(x)
        return post[..., None] * collapsed.tanh()[..., None, :] + comb.mT @ x

    out, dx, dphi, db, *dalphas = results(ours, x)
    assert_same((out, dx, dphi.T, db, torch.stack(dalphas)), results(theirs, x, sublayer))
    h_pre, h_post, h_res = ops.mhc_coeffs(x, *ours.gates, pre_eps=1e-6, backend=backend)
    x_in = ops.mhc_pre(x, h_pre, backend=backend)
    assert_same((h_post, h_res, x_in), theirs(x))
    assert_same([ops.mhc_post_res(x, x_in.tanh(), h_post, h_res, transpose=True, backend=backend)], [out])


@each_device
def test_the_kernels_pass_align_and_gradcheck(device):
    module, x = wrapped(device, "triton"), streams(7, 4, 64, device)
    parity.align(module, wrapped(device, "torch"), x, backward=True).raise_if_failed()
    parity.gradcheck(module, lambda m: m(x).sin().sum(), samples=8).raise_if_failed()


@each_device
@backends
def test_further_arguments_and_results_pass_through(device, backend):
    class Scaled(nn.Module):
        def forward(self, x, scale, *, shift):
            return x.mul_(scale) + shift, "weights"

    x, module = streams(3, 4, 64, device), wrapped(device, backend, Scaled())
    out, more = module(x, 2, shift=1)
    assert more == "weights"
    assert_same([out], [wrapped(device, backend, lambda x: 2 * x + 1)(x)])


@each_device
def test_streams_that_feed_two_branches_and_a_layer_that_ignores_its_input(device):
    x, found = streams(3, 4, 64, device), []
    for backend in ("triton", "torch"):
        module, deaf = wrapped(device, backend), wrapped(device, backend, torch.ones_like)
        found.append(results(module, x, lambda x, module=module, deaf=deaf: module(module(x)) * x + deaf(x)))
    assert_same(*found)


@each_device
@backends
def test_checkpointing(device, backend):
    module, x = wrapped(device, backend), streams(5, 4, 64, device)
    expected = results(module, x)
    assert_same(results(module, x, lambda x: checkpoint(module, x, use_reentrant=False)), expected, 0)
    checkpoint(module, x, use_reentrant=True).backward(x.detach().sin())
    assert_same([x.grad, *(parameter.grad for parameter in module.parameters())], expected[1:], 0)


@each_device
@backends
def test_autocast_reaches_the_layer_and_not_the_coefficients(device, backend):
    x, module = streams(5, 4, 64, device), wrapped(device, backend)
    exact, coefficients = results(module, x), module.coefficients(x)
    mixed = results(module, x, torch.autocast(device, torch.float16)(module))
    assert_same(mixed, exact, 3e-3)
    assert error(mixed[0], exact[0]) > 1e-5
    with torch.autocast(device, torch.float16):
        assert_same(module.coefficients(x), coefficients, 0)


@each_device
@backends
def test_torch_compile_in_one_graph_at_several_lengths(device, backend):
    torch.compiler.reset()
    compiler = "inductor" if (device, backend) == ("cuda", "triton") else "aot_eager"
    module = nn.Sequential(wrapped(device, backend, tmax=3), wrapped(device, backend, nn.Identity(), tmax=3))
    compiled = torch.compile(module, fullgraph=True, backend=compiler)
    for shape in ((2, 3), (2, 5), (2, 4)):
        x = torch.randn(*shape, 4, 64, device=device)
        assert_same(results(module, x, compiled), results(module, x))


@each_device
def test_the_three_ops_compile_in_one_graph(device):
    module, x = wrapped(device, "triton", nn.Identity()), streams(5, 4, 64, device)

    def run(x):
        h_pre, h_post, h_res = ops.mhc_coeffs(x, *module.gates, backend="triton")
        return ops.mhc_post_res(x, ops.mhc_pre(x, h_pre, backend="triton"), h_post, h_res, backend="triton")

    assert_same(results(module, x, torch.compile(run, fullgraph=True, backend="aot_eager")), results(module, x))


def test_a_new_layer_is_nearly_a_plain_residual():
    layer, x = nn.Linear(64, 64).bfloat16(), torch.randn(5, 64).bfloat16()
    module = layers.MHC(layer, hc=4, c=64)
    assert (module.phi.dtype, module.b.dtype) == (torch.bfloat16, torch.float32)
    assert error(module(torch.stack([x] * 4, 1)), torch.stack([x + layer(x)] * 4, 1)) < 0.01


def test_the_gain_is_that_of_the_product_in_order():
    model = nn.Sequential(wrapped("cpu", "torch", tmax=1), wrapped("cpu", "torch", tmax=1, transpose=True))
    x = streams(6, 4, 64)
    first, second = (
        ops.mhc_coeffs(y, *m.gates, tmax=1)[2].detach() for m, y in zip(model, (x, model[0](x)), strict=True)
    )
    gain, product = layers.mhc_gain(model, x), second.mT @ first
    assert gain.names == ["0", "1"]
    assert gain.rows == pytest.approx([float(h.sum(2).max()) for h in (first, product)])
    assert gain.columns == pytest.approx([float(h.sum(1).max()) for h in (first, product)])
    deep = nn.Sequential(*[copy.deepcopy(model[0]) for _ in range(12)])
    assert layers.mhc_gain(deep, x).max_row_sum > 1.2
    for module in deep:
        module.tmax = 200
    gain = layers.mhc_gain(deep, x)
    assert (gain.max_row_sum, gain.max_column_sum) == pytest.approx((1, 1), abs=1e-3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: layers.MHC(nn.Identity(), hc=17, c=8), "from 1 to 16"),
        (lambda: layers.MHC(nn.Identity(), hc=2, c=0), "at least 1"),
        (lambda: layers.MHC(nn.Identity(), hc=2, c=8, tmax=0), "tmax"),
        (lambda: wrapped("cpu", "auto")(torch.zeros(3, 64)), r"\[\.\.\., 4, 64\]"),
        (lambda: wrapped("cpu", "auto", nn.Linear(64, 8))(torch.zeros(3, 4, 64)), r"output must have shape \[3, 64\]"),
        (lambda: wrapped("meta", "auto")(torch.zeros(3, 4, 64)), "phi must be on cpu"),
        (lambda: layers.mhc_gain(nn.Identity(), 1), "no hyper-connection"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
