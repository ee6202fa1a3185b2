"""Replays, with a stand-in for the GPU. On a real one, every test that repeats a call runs them."""

import random
from itertools import pairwise

import pytest
import torch

from twinpass.ops.runtime import private, replay

STREAM = 7


@pytest.fixture(autouse=True)
def _cpu_as_trusted_gpu(monkeypatch):
    cpu_index = torch.empty(0).get_device()
    monkeypatch.setattr(private, "trusted_gpus", {cpu_index})
    monkeypatch.setattr(private, "current_gpu", lambda: cpu_index)
    monkeypatch.setattr(private, "current_raw_stream", lambda _: STREAM)
    monkeypatch.setattr(private, "empty_on_current_gpu", torch._C._dynamo.guards._empty_strided_cpu)


def make_launcher(launches, calls):
    """Return a launcher of two kernels. It adds their arguments to `launches`, and each real call to `calls`."""

    def run_kernel(stream, handle, *values):
        launches.append((*values, stream))

    direct = private.DirectLaunch(run_kernel, handles=("handle",), constants=["constant"], kernel=None)

    def launch(*args):
        raw_args = [arg.data_ptr() if torch.is_tensor(arg) else arg for arg in args]
        direct.run(STREAM, *direct.handles, *raw_args, *direct.constants)
        replay.record(direct, args)

    def launcher(x, y, scale):
        calls.append(scale)
        floats = x.new_empty(x.shape[0], 3)
        integers = x.new_empty(2, dtype=torch.int32)
        launch(y, integers, x, scale)
        launch(None, floats, x.shape[0])
        return [integers, floats]

    return launcher


def test_a_replay_makes_the_same_launches_on_other_tensors():
    launches, calls = [], []
    launcher = make_launcher(launches, calls)
    a, b = torch.ones(5), torch.ones(5)
    buffer = torch.ones(64)
    arguments = [
        (a, a, 2),  # A repeated tensor leaves no plan.
        (a, b, 2),
        (b, a, 2),  # This one is replayed.
        (buffer[4:9], b, 2),  # So is this one, which is aligned to 16 bytes.
        (buffer[1:6], b, 2),
        (a, b, 2.0),
        (a[:4], b, 2),
        (a.double(), b, 2),
    ]
    for x, y, scale in arguments:
        launches.clear()
        result = replay.run(launcher, (x, y, scale))
        integers, floats = result
        assert (type(result), floats.shape, floats.dtype, integers.dtype) == (list, (len(x), 3), x.dtype, torch.int32)
        assert launches == [
            (y.data_ptr(), integers.data_ptr(), x.data_ptr(), scale, "constant", STREAM),
            (None, floats.data_ptr(), len(x), "constant", STREAM),
        ]
    assert len(calls) == 6
    replay.forget()
    replay.run(launcher, (a, b, 2))
    assert len(calls) == 7


@pytest.mark.parametrize("seed", range(20))
def test_scratch_is_shared_only_between_tensors_that_are_never_live_together(seed):
    generator = random.Random(seed)
    sizes = [generator.randint(1, 3000) for _ in range(8)]
    lifetimes = [sorted(generator.choices(range(6), k=2)) for _ in sizes]  # the first and last launch that use each
    replayed = []
    direct = private.DirectLaunch(lambda _, *addresses: replayed.append(addresses), (), [], kernel=None)

    def launcher(x):
        scratch = [x.new_empty(size, dtype=torch.uint8) for size in sizes]
        for step in range(6):
            used = [tensor if step in lifetime else None for tensor, lifetime in zip(scratch, lifetimes, strict=True)]
            replay.record(direct, used)
        return x.new_empty(1)

    for _ in range(2):
        replay.run(launcher, [torch.ones(1)])
    starts = [replayed[first][index] for index, (first, _) in enumerate(lifetimes)]
    for step in range(6):
        live = sorted(
            (start, size)
            for start, size, (first, last) in zip(starts, sizes, lifetimes, strict=True)
            if first <= step <= last
        )
        assert all(start + size <= next_start for (start, size), (next_start, _) in pairwise(live))
    assert all(start % 16 == 0 for start in starts)
    assert max(starts) - min(starts) < sum(-(-size // 512) * 512 for size in sizes) - 512


def test_a_launcher_that_computes_is_refused():
    with pytest.raises(RuntimeError, match="calls sum"):
        replay.run(lambda x: x.sum(0), [torch.ones(3)])
