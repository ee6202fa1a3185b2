"""`layers.MHC` against DeepSeek-V4's hyper-connection and under torch's transforms, and `layers.mhc_gain`."""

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
    """Return an MHC of 4 streams of width 64, with random gates that are the same at every call."""
    torch.manual_seed(1)
    module = layers.MHC(layer or nn.Linear(64, 64), hc=4, c=64, backend=backend, **options)
    module.load_state_dict(apart(*gates(4, 64))._asdict(), strict=False)
    return module.to(device)


def results(module, x, run=None):
    """Return the output of `run`, or of the module, and then the gradients of x and of the module's parameters."""
    output = (run or module)(x.requires_grad_())
    grad_output = x.detach().sin().to(output.dtype)
    return output, *torch.autograd.grad(output, [x, *module.parameters()], grad_output)


def assert_same(ours, theirs, tolerance=1e-5):
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype == expected.dtype
        # The relative error of a single number is noisier than that of a whole tensor.
        assert error(actual, expected) <= (30 * tolerance if actual.ndim == 0 else tolerance)


@each_device
@backends
def test_against_deepseek_v4(device, backend):
    theirs = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=64, hc_mult=4)).to(device)
    ours = wrapped(device, backend, nn.Tanh(), transpose=True, pre_eps=1e-6, tmax=theirs.hc_sinkhorn_iters)
    alphas = torch.stack([ours.alpha_pre, ours.alpha_post, ours.alpha_res])
    theirs.load_state_dict({"fn": ours.phi.T, "base": ours.b, "scale": alphas})
    x = streams(10, 4, 64, device).view(2, 5, 4, 64)

    def sublayer(x):
        post, comb, collapsed = theirs(x)
        return post[..., None] * collapsed.tanh()[..., None, :] + comb.mT @ x

    output, grad_x, grad_phi, grad_b, *grad_alphas = results(ours, x)
    assert_same((output, grad_x, grad_phi.T, grad_b, torch.stack(grad_alphas)), results(theirs, x, sublayer))
    h_pre, h_post, h_res = ops.mhc_coeffs(x, *ours.gates, pre_eps=1e-6, backend=backend)
    x_in = ops.mhc_pre(x, h_pre, backend=backend)
    assert_same((h_post, h_res, x_in), theirs(x))
    assert_same([ops.mhc_post_res(x, x_in.tanh(), h_post, h_res, transpose=True, backend=backend)], [output])


@each_device
def test_the_kernels_pass_align_and_gradcheck(device):
    module = wrapped(device, "triton")
    x = streams(7, 4, 64, device)
    parity.align(module, wrapped(device, "torch"), x, backward=True).raise_if_failed()
    parity.gradcheck(module, lambda model: model(x).sin().sum(), samples=8).raise_if_failed()


@each_device
@backends
def test_further_arguments_and_results_pass_through(device, backend):
    class Scaled(nn.Module):
        def forward(self, x, scale, *, shift):
            return x.mul_(scale) + shift, "weights"

    x = streams(3, 4, 64, device)
    module = wrapped(device, backend, Scaled())
    output, second_result = module(x, 2, shift=1)
    assert second_result == "weights"
    assert_same([output], [wrapped(device, backend, lambda x: 2 * x + 1)(x)])


@each_device
def test_streams_that_feed_two_branches_and_a_layer_that_ignores_its_input(device):
    x = streams(3, 4, 64, device)

    def results_on(backend):
        module = wrapped(device, backend)
        constant = wrapped(device, backend, torch.ones_like)
        return results(module, x, lambda x: module(module(x)) * x + constant(x))

    assert_same(results_on("triton"), results_on("torch"))


@each_device
@backends
def test_checkpointing(device, backend):
    module = wrapped(device, backend)
    x = streams(5, 4, 64, device)
    expected = results(module, x)
    assert_same(results(module, x, lambda x: checkpoint(module, x, use_reentrant=False)), expected, tolerance=0)
    checkpoint(module, x, use_reentrant=True).backward(x.detach().sin())
    assert_same([x.grad, *(parameter.grad for parameter in module.parameters())], expected[1:], tolerance=0)


@each_device
@backends
def test_autocast_reaches_the_layer_and_not_the_coefficients(device, backend):
    x = streams(5, 4, 64, device)
    module = wrapped(device, backend)
    in_fp32 = results(module, x)
    coefficients = module.coefficients(x)
    with_autocast = results(module, x, torch.autocast(device, torch.float16)(module))
    assert_same(with_autocast, in_fp32, tolerance=3e-3)
    assert error(with_autocast[0], in_fp32[0]) > 1e-5
    with torch.autocast(device, torch.float16):
        assert_same(module.coefficients(x), coefficients, tolerance=0)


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
    module = wrapped(device, "triton", nn.Identity())
    x = streams(5, 4, 64, device)

    def run(x):
        h_pre, h_post, h_res = ops.mhc_coeffs(x, *module.gates, backend="triton")
        return ops.mhc_post_res(x, ops.mhc_pre(x, h_pre, backend="triton"), h_post, h_res, backend="triton")

    assert_same(results(module, x, torch.compile(run, fullgraph=True, backend="aot_eager")), results(module, x))


def test_a_new_layer_is_nearly_a_plain_residual():
    layer = nn.Linear(64, 64).bfloat16()
    x = torch.randn(5, 64).bfloat16()
    module = layers.MHC(layer, hc=4, c=64)
    assert (module.phi.dtype, module.b.dtype) == (torch.bfloat16, torch.float32)
    assert error(module(torch.stack([x] * 4, 1)), torch.stack([x + layer(x)] * 4, 1)) < 0.01


def test_the_gain_is_that_of_the_product_in_order():
    model = nn.Sequential(wrapped("cpu", "torch", tmax=1), wrapped("cpu", "torch", tmax=1, transpose=True))
    x = streams(6, 4, 64)
    _, _, first_h_res = ops.mhc_coeffs(x, *model[0].gates, tmax=1)
    _, _, second_h_res = ops.mhc_coeffs(model[0](x), *model[1].gates, tmax=1)
    products = [first_h_res.detach(), (second_h_res.mT @ first_h_res).detach()]
    gain = layers.mhc_gain(model, x)
    assert gain.names == ["0", "1"]
    assert gain.rows == pytest.approx([float(product.sum(2).max()) for product in products])
    assert gain.columns == pytest.approx([float(product.sum(1).max()) for product in products])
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
