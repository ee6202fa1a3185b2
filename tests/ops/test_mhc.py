from functools import partial

import pytest
import torch

from tests.support.mhc import apart, coeffs, gates, streams, two_sublayers
from tests.support.rule import check_op, each_device, error, everywhere, on_gpu
from twinpass import ops
from twinpass.ops.mhc import fused, sizes
from twinpass.ops.mhc.types import MHCSettings

SHAPES = [(37, 4, 64), (3, 3, 50), (127, 1, 24), (5, 8, 33), (3, 16, 8)]  # tokens, n, C
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


def mixing(tokens, n, c, device, dtype, update_dtype=None):
    update = torch.randn(tokens, c, device=device, dtype=update_dtype or dtype)
    return [
        streams(tokens, n, c, device, dtype),
        update,
        *(torch.rand(tokens, *[n] * k, device=device) for k in (1, 2)),
    ]


def check_all(tokens, n, c, device, dtype, phi_dtype=None):
    x, update, h, h_res = mixing(tokens, n, c, device, dtype)
    check_op(coeffs, [x, *gates(n, c, device, phi_dtype or dtype)])
    check_op(ops.mhc_pre, [x, h])
    check_op(ops.mhc_post_res, [x, update, h, h_res])


@everywhere
@pytest.mark.parametrize("shape", SHAPES)
def test_the_three_ops(device, dtype, shape):
    check_all(*shape, device, dtype)


@everywhere
@pytest.mark.parametrize(("shape", "transpose"), [((37, 4, 64), False), ((19, 3, 50), True), ((5, 8, 33), False)])
def test_the_fused_halves(device, dtype, shape, transpose):
    tensors = [streams(*shape, device, dtype), *gates(*shape[1:], device, dtype)]
    check_op(partial(two_sublayers, transpose=transpose), tensors)


@everywhere
def test_the_sizes_for_many_tokens_and_a_frozen_phi(device, dtype, monkeypatch):
    monkeypatch.setattr(sizes, "FEW_TOKENS", 0)
    x, (phi, *others) = streams(5, 2, 600, device, dtype), gates(2, 600, device, dtype)
    check_op(lambda x, *t, backend: two_sublayers(x, phi.to(x.dtype), *t, backend), [x, *others])


@pytest.mark.interpreter
def test_the_gradient_of_phi_inside_that_of_the_streams(monkeypatch):
    """Only bf16 takes this route by itself, and the interpreter lacks bf16."""
    monkeypatch.setattr(sizes, "fuses_phi_backward", lambda *_: True)
    monkeypatch.setattr(sizes, "streams_backward", lambda *_: sizes.Tile(16, 32, 4, 1, 4))
    check_op(two_sublayers, [streams(35, 3, 50), *gates(3, 50)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((8192, 4, 4096), torch.bfloat16),
        ((3001, 4, 1024), torch.float16),
        ((1000, 4, 4096), torch.float32),
        ((600, 16, 1024), torch.bfloat16),
    ],
)
def test_real_shapes_twice_with_the_same_bits(shape, dtype):
    check_all(*shape, "cuda", dtype)
    tensors = [t.requires_grad_() for t in (streams(*shape, "cuda", dtype), *gates(*shape[1:], "cuda", dtype))]
    check_op(two_sublayers, tensors)
    cotangent = torch.randn_like(tensors[0])
    runs = [torch.autograd.grad(two_sublayers(*tensors, "triton"), tensors, cotangent) for _ in range(2)]
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    own = gates(4, 4096, "cuda", torch.bfloat16)
    x = torch.randn(132_000, 4, 4096, device="cuda", dtype=torch.bfloat16)
    results = []
    for part in (x, x[-1000:].clone()):
        out = two_sublayers(part.requires_grad_(), *own, "triton")
        results.append(torch.stack([out[-9:], torch.autograd.grad(out, part, part)[0][-9:]]))
    assert error(*results) < 1e-3


@pytest.mark.parametrize(
    ("device", "dtype", "other"),
    [
        pytest.param("cpu", torch.float16, torch.float32, marks=pytest.mark.interpreter),
        pytest.param("cpu", torch.float32, torch.float16, marks=pytest.mark.interpreter),
        pytest.param("cuda", torch.bfloat16, torch.float16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, torch.float32, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_phi_and_f_out_in_another_dtype(device, dtype, other):
    tensors = [streams(19, 4, 64, device, dtype), *gates(4, 64, device, other)]
    check_op(coeffs, tensors)
    check_op(two_sublayers, tensors)
    check_op(partial(ops.mhc_post_res, transpose=True), mixing(37, 4, 64, device, dtype, other))
    for ours, truth in zip(coeffs(*tensors, "triton"), coeffs(*(t.double() for t in tensors), "torch"), strict=True):
        assert (ours.dtype, error(ours, truth) < 2e-6) == (torch.float32, True)


@each_device
@pytest.mark.parametrize("tmax", [1, 2, 10, 11, 33])
def test_settings(device, tmax):
    settings = {"tmax": tmax, "rms_eps": 0.3, "pre_eps": 0.1, "sinkhorn_eps": 0.02 * (tmax != 2), "post_mult": 1.5}
    check_op(partial(coeffs, **settings), [streams(3, 3, 50, device), *gates(3, 50, device)])


@each_device
@pytest.mark.parametrize("lead", [(), (2, 3), (2, 1, 2)])
def test_any_leading_shape_and_strides(device, lead):
    def whole(x, phi, vector, backend):
        x, phi = x.transpose(-1, -2), phi.T
        h_pre, h_post, h_res = coeffs(x, phi, vector, backend)
        x_in = ops.mhc_pre(x, h_pre, backend=backend)
        return ops.mhc_post_res(x, x_in, h_post, h_res, transpose=True, backend=backend).transpose(-1, -2)

    phi, *others = gates(4, 64, device)
    check_op(whole, [torch.randn(*lead, 64, 4, device=device), phi.T.contiguous(), *others])


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_tokens(device, backend):
    tensors = [t.requires_grad_() for t in (torch.empty(0, 4, 64, device=device), *gates(4, 64, device))]
    h_pre, h_post, h_res = coeffs(*tensors, backend)
    x_in = ops.mhc_pre(tensors[0], h_pre, backend=backend)
    out = ops.mhc_post_res(tensors[0], x_in, h_post, h_res, backend=backend) + two_sublayers(*tensors, backend)
    out.sum().backward()
    assert (out.shape, h_res.shape) == ((0, 4, 64), (0, 4, 4))
    assert not any(tensor.grad.any() for tensor in tensors)


@everywhere
def test_logits_of_plus_and_minus_100_and_a_token_of_zeros(device, dtype):
    x, (phi, vector) = streams(9, 4, 64, device, dtype), gates(4, 64, device, dtype)
    x[4] = 0
    check_op(coeffs, [x, phi, vector])
    results = []
    for backend in ("triton", "torch"):
        tensors = [t.clone().requires_grad_() for t in (x, phi, torch.cat([100 * vector[:-3].sign(), vector[-3:]]))]
        outputs = coeffs(*tensors, backend)
        results.append([*outputs, *torch.autograd.grad(outputs, tensors, [y.detach().cos() for y in outputs])])
    for ours, theirs in zip(*results, strict=True):
        assert ours.isfinite().all()
        torch.testing.assert_close(
            ours, theirs, atol=1e-4 + 1e-2 * theirs.abs().max().item() * (ours.itemsize == 2), rtol=1e-3
        )


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("used", range(3))
def test_one_coefficient_alone_gives_every_input_a_gradient(device, backend, used):
    inputs = [t.clone().requires_grad_() for t in (streams(5, 4, 64, device), *apart(*gates(4, 64, device)))]
    ops.mhc_coeffs(*inputs, backend=backend)[used].square().sum().backward()
    assert [bool(t.grad.any()) for t in inputs] == [True, True, True, *(k == used for k in range(3))]


@everywhere
def test_no_grad_gives_the_same_bits(device, dtype):
    tensors = [t.requires_grad_() for t in (streams(37, 4, 64, device, dtype), *gates(4, 64, device, dtype))]
    results = []
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            results.append([*coeffs(*tensors, "triton"), two_sublayers(*tensors, "triton")])
    assert all(map(torch.equal, *results))


@on_gpu
def test_a_token_alone_gives_the_same_bits(device, dtype):
    x, own = streams(37, 4, 64, device, dtype), gates(4, 64, device, dtype)
    assert torch.equal(two_sublayers(x, *own, "triton")[20:21], two_sublayers(x[20:21], *own, "triton"))


@everywhere
@pytest.mark.parametrize("project", [False, True])
def test_an_update_in_parts(device, dtype, project):
    own, parts = apart(*gates(4, 64, device, dtype)), torch.randn(2, 5, 64, device=device)
    waiting = fused.enter(streams(5, 4, 64, device, dtype), own, MHCSettings(), "triton")[1]
    outs = [fused.leave(waiting, update, own if project else None)[0] for update in (parts, parts.sum(0).to(dtype))]
    assert torch.equal(*outs)


def test_twins_against_finite_differences():
    tensors = [t.double().requires_grad_() for t in (streams(2, 3, 2), *gates(3, 2))]
    assert torch.autograd.gradcheck(partial(two_sublayers, backend="torch", tmax=4), tensors)
    assert all(h.dtype == torch.float64 for h in coeffs(*tensors))


X, (PHI, B, *ALPHAS), H = torch.zeros(5, 4, 8), apart(*gates(4, 8)), torch.zeros(5, 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.mhc_coeffs(X[0, 0], PHI, B, *ALPHAS), r"\[\.\.\., n, C\]"),
        (lambda: ops.mhc_coeffs(torch.zeros(2, 17, 8), PHI, B, *ALPHAS), "n from 1 to 16"),
        (lambda: ops.mhc_coeffs(X.long(), PHI, B, *ALPHAS), "x must be a floating"),
        (lambda: ops.mhc_coeffs(X, PHI.T, B, *ALPHAS), r"phi must have shape \[32, 24\]"),
        (lambda: ops.mhc_coeffs(X, PHI, B[1:], *ALPHAS), r"b must have shape \[24\]"),
        (lambda: ops.mhc_coeffs(X, PHI, B, B, B, B), r"alpha_pre must have shape \[\]"),
        (lambda: ops.mhc_coeffs(X, PHI, B, 1.0, 1.0, 1.0), "alpha_pre must be a floating tensor"),
        (lambda: ops.mhc_coeffs(X, PHI.to("meta"), B, *ALPHAS), "phi must be on cpu"),
        (lambda: ops.mhc_coeffs(X, PHI, B, *ALPHAS, tmax=0), "tmax must be an integer of at least 1"),
        (lambda: ops.mhc_coeffs(X, PHI, B, *ALPHAS, tmax=2.5), "tmax must be an integer"),
        (lambda: ops.mhc_coeffs(X, PHI, B, *ALPHAS, sinkhorn_eps=float("nan")), "sinkhorn_eps"),
        (lambda: ops.mhc_pre(X, H.T), r"h_pre must have shape \[5, 4\]"),
        (lambda: ops.mhc_post_res(X, X, H, X[..., :4]), r"f_out must have shape \[5, 8\]"),
        (lambda: ops.mhc_post_res(X, X[:, 0], H, H), r"h_res must have shape \[5, 4, 4\]"),
        (lambda: ops.mhc_post_res(X, X[:, 0], H.to("meta"), X[..., :4]), "h_post must be on cpu"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
