"""WKV-7's kernels for Hopper in a simulator on the CPU. On a GPU, the other tests' bf16 heads of 64 run them."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.support import gluon_simulator as simulator
from tests.support.rule import check_op, error
from tests.support.rwkv import STRONGEST_LOG_DECAY, wkv_inputs
from twinpass import ops
from twinpass.ops.wkv7 import (
    functions,
    kernels_hopper_backward,
    kernels_hopper_exact,
    kernels_hopper_scan,
    kernels_tiles,
    sizes,
)

ROUNDING_TO_BF16 = 2e-3  # the relative error of a tensor that has no other


def split(values):
    high = values.bfloat16()
    return high, (values - high.float()).bfloat16()


def store(pointers, values, mask=True):
    simulator.store(pointers, torch.as_tensor(values).expand(pointers.offsets.shape), mask)


def finish_copies(outstanding):
    simulator.arrive_after_copies(SimpleNamespace(arrive=simulator.ignore), increment_count=False)


def launch(kernel, *args, **constants):
    simulator._warpgroup.copies = []  # A program is one warpgroup, which runs on this thread.
    simulator._warpgroup.products = []
    launch.kernels.add(kernel.__name__)
    simulator.launch(kernel, *args, **constants)


@pytest.fixture
def simulated(monkeypatch):
    """Run the kernels for Hopper in the simulator, with the little that it lacks for them."""
    language = vars(simulator.LANGUAGE) | {
        "abs": torch.abs,
        "bfloat16": torch.bfloat16,
        "program_id": lambda axis: torch.tensor(simulator._program.index[axis]),
        "num_warps": lambda: 4,
        "store": store,
        "zeros_like": torch.zeros_like,
    }
    names = {
        "gl": SimpleNamespace(**language),
        "async_copy": SimpleNamespace(
            async_copy_global_to_shared=simulator.start_copy, commit_group=simulator.ignore, wait_group=finish_copies
        ),
        "_barrier": simulator.ignore,
        "_split": split,
        "new_zero": lambda: 0,
        "touch": lambda pointers, pdl: simulator.load(pointers),  # which checks that they are in bounds
    }
    monkeypatch.setattr(simulator, "SIMULATED_NAMES", simulator.SIMULATED_NAMES | names)
    monkeypatch.setattr(simulator, "_simulated_modules", {})
    monkeypatch.setattr(kernels_tiles, "can_launch_gluon", lambda *tensors: True)
    for module in (kernels_hopper_scan, kernels_hopper_backward, kernels_hopper_exact):
        monkeypatch.setattr(module, "launch", launch)
    launch.kernels = set()
    yield
    assert launch.kernels >= {"_wkv7_hopper_scan", "_wkv7_hopper_gradients"}


def errors(inputs, counts, exact=False):
    """Return the errors of y, the final states and every gradient against the twin in float64."""
    _, heads, dim = inputs[0].shape
    batch = ops.StateBatch.whole(counts, heads, itemsize=2, device=torch.device("cpu"))
    initial, dfinal = torch.randn(2, len(counts), heads, dim, dim)
    dy = torch.randn_like(inputs[0])

    leaves = [tensor.clone().requires_grad_() for tensor in (*inputs, initial)]
    outputs = functions.Wkv7Function.apply(*leaves, batch.sequences, batch.blocks, batch.pieces, batch.split, exact)
    grads = torch.autograd.grad(outputs, leaves, (dy, dfinal))

    leaves = [tensor.detach().double().requires_grad_() for tensor in leaves]
    cu_seqlens = [0, *batch.counts.cumsum().tolist()]
    y, final = ops.wkv7(*(tensor[None] for tensor in leaves[:6]), initial_state=leaves[6], cu_seqlens=cu_seqlens)
    expected_grads = torch.autograd.grad((y[0], final), leaves, (dy.double(), dfinal.double()))
    return list(map(error, [*outputs, *grads], [y[0], final, *expected_grads]))


@pytest.mark.interpreter
@pytest.mark.parametrize("kind", ["as in a model", "strongest", "one key"])
def test_packed_sequences_have_only_the_error_of_rounding(simulated, kind):
    counts = [150, 0, 3] if kind == "as in a model" else [256]
    r, log_w, k, v, a, b = wkv_inputs(sum(counts), 2 if kind == "as in a model" else 1, 64)
    if kind == "strongest":
        log_w = torch.full_like(log_w, STRONGEST_LOG_DECAY)
    elif kind == "one key":
        a = a[:1].expand_as(a)
        log_w, b = torch.full_like(log_w, -0.002), -0.95 * a
    assert max(errors([tensor.bfloat16() for tensor in (r, log_w, k, v, a, b)], counts)) < ROUNDING_TO_BF16


@pytest.mark.interpreter
def test_pieces_of_which_one_decays_too_far(simulated, monkeypatch):
    monkeypatch.setattr(sizes, "piece_length", lambda *_: 64)
    monkeypatch.setattr(sizes, "SPLIT_ABOVE", 1)
    r, log_w, k, v, a, b = wkv_inputs(133, 1, 64, dtype=torch.bfloat16)
    log_w /= 50
    log_w[130, :, ::2] = -200
    # The interpreter cuts off the bits that bf16 lacks, where a GPU rounds.
    assert max(errors([r, log_w, k, v, a, b], [133])) < 2 * ROUNDING_TO_BF16


@pytest.mark.interpreter
def test_after_an_exact_forward_pass_the_reverse_scan_inverts_for_itself(simulated):
    assert max(errors(wkv_inputs(77, 2, 64, dtype=torch.bfloat16), [66, 0, 11], exact=True)) < ROUNDING_TO_BF16
    assert "_wkv7_hopper_recurrent" in launch.kernels


@pytest.mark.gpu
def test_a_full_gpu_repeats_its_bits():
    inputs = [tensor.requires_grad_() for tensor in wkv_inputs(1, 40_000, 2, 64, device="cuda", dtype=torch.bfloat16)]
    wkv7 = partial(ops.wkv7, cu_seqlens=[*range(0, 40_000, 125), 40_000])

    def results():
        y, final = wkv7(*inputs)
        return y, final, *torch.autograd.grad(y, inputs, inputs[0])

    first = results()
    assert all(all(map(torch.equal, first, results())) for _ in range(5))
    check_op(wkv7, inputs)
