"""The mHC kernels against their twins: the three separate ops, and the fused halves."""

from functools import partial

import pytest
import torch

from tests.support.mhc import apart, coeffs, gates, streams, two_sublayers
from tests.support.rule import check_op, each_device, error, everywhere, on_gpu
from twinpass import ops
from twinpass.ops.mhc import fused, sizes
from twinpass.ops.mhc.arguments import MHCSettings

SHAPES = [(37, 4, 64), (3, 3, 50), (127, 1, 24), (5, 8, 33), (3, 16, 8)]  # tokens, n, C
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


def post_res_arguments(tokens, n, c, device, dtype, update_dtype=None):
    """Return a list of x, the sublayer's output, `h_post` and `h_res`."""
    update = torch.randn(tokens, c, device=device, dtype=update_dtype or dtype)
    x = streams(tokens, n, c, device, dtype)
    h_post = torch.rand(tokens, n, device=device)
    h_res = torch.rand(tokens, n, n, device=device)
    return [x, update, h_post, h_res]


def coeffs_arguments(tokens, n, c, device="cpu", dtype=torch.float32, phi_dtype=None):
    """Return a list of x, phi, and b joined with the alphas, as `coeffs` and `two_sublayers` take them."""
    return [streams(tokens, n, c, device, dtype), *gates(n, c, device, phi_dtype or dtype)]


def trainable(tensors):
    return [tensor.requires_grad_() for tensor in tensors]


def check_three_ops(tokens, n, c, device, dtype):
    x, update, h_post, h_res = post_res_arguments(tokens, n, c, device, dtype)
    check_op(coeffs, [x, *gates(n, c, device, dtype)])
    check_op(ops.mhc_pre, [x, h_post])  # `h_pre` has the same shape
    check_op(ops.mhc_post_res, [x, update, h_post, h_res])


@everywhere
@pytest.mark.parametrize("shape", SHAPES)
def test_the_three_ops(device, dtype, shape):
    check_three_ops(*shape, device, dtype)


@everywhere
@pytest.mark.parametrize(("shape", "transpose"), [((37, 4, 64), False), ((19, 3, 50), True), ((5, 8, 33), False)])
def test_the_fused_halves(device, dtype, shape, transpose):
    check_op(partial(two_sublayers, transpose=transpose), coeffs_arguments(*shape, device, dtype))


@everywhere
def test_the_sizes_for_many_tokens_and_a_frozen_phi(device, dtype, monkeypatch):
    monkeypatch.setattr(sizes, "FEW_TOKENS", 0)
    x, phi, vector = coeffs_arguments(5, 2, 600, device, dtype)

    def with_frozen_phi(x, vector, backend):
        return two_sublayers(x, phi.to(x.dtype), vector, backend)

    check_op(with_frozen_phi, [x, vector])


@pytest.mark.interpreter
def test_the_gradient_of_phi_inside_that_of_the_streams(monkeypatch):
    """Only bf16 takes this route by itself, and the interpreter lacks bf16."""
    monkeypatch.setattr(sizes, "fuses_phi_backward", lambda *_: True)
    monkeypatch.setattr(sizes, "streams_backward", lambda *_: sizes.MHCTile(tokens=16, columns=32, warps=4, programs=4))
    check_op(two_sublayers, coeffs_arguments(35, 3, 50))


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
    check_three_ops(*shape, "cuda", dtype)
    tensors = trainable(coeffs_arguments(*shape, "cuda", dtype))
    check_op(two_sublayers, tensors)
    grad_output = torch.randn_like(tensors[0])
    runs = [torch.autograd.grad(two_sublayers(*tensors, "triton"), tensors, grad_output) for _ in range(2)]
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    phi, vector = gates(4, 4096, "cuda", torch.bfloat16)
    all_tokens = torch.randn(132_000, 4, 4096, device="cuda", dtype=torch.bfloat16)
    results = []
    for x in (all_tokens, all_tokens[-1000:].clone()):
        out = two_sublayers(x.requires_grad_(), phi, vector, "triton")
        results.append(torch.stack([out[-9:], torch.autograd.grad(out, x, grad_outputs=x)[0][-9:]]))
    assert error(*results) < 1e-3


@pytest.mark.parametrize(
    ("device", "dtype", "other_dtype"),
    [
        pytest.param("cpu", torch.float16, torch.float32, marks=pytest.mark.interpreter),
        pytest.param("cpu", torch.float32, torch.float16, marks=pytest.mark.interpreter),
        pytest.param("cuda", torch.bfloat16, torch.float16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, torch.float32, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float16, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_phi_and_f_out_in_another_dtype(device, dtype, other_dtype):
    tensors = coeffs_arguments(19, 4, 64, device, dtype, phi_dtype=other_dtype)
    check_op(coeffs, tensors)
    check_op(two_sublayers, tensors)
    post_res_tensors = post_res_arguments(37, 4, 64, device, dtype, update_dtype=other_dtype)
    check_op(partial(ops.mhc_post_res, transpose=True), post_res_tensors)
    truths = coeffs(*(tensor.double() for tensor in tensors), "torch")
    for coefficient, truth in zip(coeffs(*tensors, "triton"), truths, strict=True):
        assert coefficient.dtype == torch.float32
        assert error(coefficient, truth) < 2e-6


@each_device
@pytest.mark.parametrize("tmax", [1, 2, 10, 11, 33])
def test_settings(device, tmax):
    sinkhorn_eps = 0.0 if tmax == 2 else 0.02
    settings = {"tmax": tmax, "rms_eps": 0.3, "pre_eps": 0.1, "sinkhorn_eps": sinkhorn_eps, "post_mult": 1.5}
    check_op(partial(coeffs, **settings), coeffs_arguments(3, 3, 50, device))


@each_device
@pytest.mark.parametrize("leading_shape", [(), (2, 3), (2, 1, 2)])
def test_any_leading_shape_and_strides(device, leading_shape):
    def connection(x_transposed, phi_transposed, vector, backend):
        x = x_transposed.mT
        h_pre, h_post, h_res = coeffs(x, phi_transposed.T, vector, backend)
        x_in = ops.mhc_pre(x, h_pre, backend=backend)
        return ops.mhc_post_res(x, x_in, h_post, h_res, transpose=True, backend=backend).mT

    phi, vector = gates(4, 64, device)
    check_op(connection, [torch.randn(*leading_shape, 64, 4, device=device), phi.T.contiguous(), vector])


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_no_tokens(device, backend):
    x = torch.empty(0, 4, 64, device=device)
    tensors = trainable([x, *gates(4, 64, device)])
    h_pre, h_post, h_res = coeffs(*tensors, backend)
    x_in = ops.mhc_pre(x, h_pre, backend=backend)
    out = ops.mhc_post_res(x, x_in, h_post, h_res, backend=backend) + two_sublayers(*tensors, backend)
    out.sum().backward()
    assert out.shape == (0, 4, 64)
    assert h_res.shape == (0, 4, 4)
    assert not any(tensor.grad.any() for tensor in tensors)


@everywhere
def test_logits_of_plus_and_minus_100_and_a_token_of_zeros(device, dtype):
    x, phi, vector = coeffs_arguments(9, 4, 64, device, dtype)
    x[4] = 0
    check_op(coeffs, [x, phi, vector])
    b, alphas = vector[:-3], vector[-3:]
    extreme_vector = torch.cat([100 * b.sign(), alphas])
    results = []
    for backend in ("triton", "torch"):
        tensors = trainable([x.clone(), phi.clone(), extreme_vector.clone()])
        outputs = coeffs(*tensors, backend)
        grad_outputs = [output.detach().cos() for output in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, tensors, grad_outputs)])
    for from_kernels, from_twins in zip(*results, strict=True):
        assert from_kernels.isfinite().all()
        atol = 1e-4
        if from_kernels.itemsize == 2:
            atol += 1e-2 * from_twins.abs().max().item()
        torch.testing.assert_close(from_kernels, from_twins, atol=atol, rtol=1e-3)


@each_device
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("used", range(3))
def test_one_coefficient_alone_gives_every_input_a_gradient(device, backend, used):
    x, phi, vector = coeffs_arguments(5, 4, 64, device)
    inputs = trainable([tensor.clone() for tensor in (x, *apart(phi, vector))])
    ops.mhc_coeffs(*inputs, backend=backend)[used].square().sum().backward()
    # x, phi and b serve all three coefficients, and each alpha serves one.
    alpha_is_used = [coefficient == used for coefficient in range(3)]
    assert [bool(tensor.grad.any()) for tensor in inputs] == [True, True, True, *alpha_is_used]


@everywhere
def test_no_grad_gives_the_same_bits(device, dtype):
    tensors = trainable(coeffs_arguments(37, 4, 64, device, dtype))
    results = []
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            results.append([*coeffs(*tensors, "triton"), two_sublayers(*tensors, "triton")])
    assert all(map(torch.equal, *results))


@on_gpu
def test_a_token_alone_gives_the_same_bits(device, dtype):
    x, phi, vector = coeffs_arguments(37, 4, 64, device, dtype)
    in_batch = two_sublayers(x, phi, vector, "triton")[20:21]
    alone = two_sublayers(x[20:21], phi, vector, "triton")
    assert torch.equal(in_batch, alone)


@everywhere
@pytest.mark.parametrize("project", [False, True])
def test_an_update_in_parts(device, dtype, project):
    weights = apart(*gates(4, 64, device, dtype))
    parts = torch.randn(2, 5, 64, device=device)
    _, pending = fused.enter(streams(5, 4, 64, device, dtype), weights, MHCSettings(), "triton")
    next_weights = weights if project else None
    from_parts, _ = fused.leave(pending, parts, next_weights)
    from_sum, _ = fused.leave(pending, parts.sum(0).to(dtype), next_weights)
    assert torch.equal(from_parts, from_sum)


def test_twins_against_finite_differences():
    tensors = trainable([tensor.double() for tensor in coeffs_arguments(2, 3, 2)])
    assert torch.autograd.gradcheck(partial(two_sublayers, backend="torch", tmax=4), tensors)
    assert all(coefficient.dtype == torch.float64 for coefficient in coeffs(*tensors))


# Valid arguments, of which each bad call changes one.
X = torch.zeros(5, 4, 8)
PHI, B, *ALPHAS = apart(*gates(4, 8))
H = torch.zeros(5, 4)  # `h_pre` or `h_post`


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
