"""Replays, with a stand-in for the GPU. There, every test that repeats a call runs them for real."""

import random
from itertools import pairwise

import pytest
import torch

from twinpass.ops.runtime import replay


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setattr(replay, "_stream", lambda _: 7)
    monkeypatch.setattr(replay, "_empty", torch._C._dynamo.guards._empty_strided_cpu)
    return []


def make_launcher(launched, calls):
    def runner(stream, handle, *values):
        launched.append((*values, stream))

    def launch(*args):
        runner(7, "handle", *(arg.data_ptr() if torch.is_tensor(arg) else arg for arg in args), "constant")
        replay.record(runner, ["handle"], args, ["constant"])

    def launcher(x, y, scale):
        calls.append(scale)
        first, second = x.new_empty(x.shape[0], 3), x.new_empty(2, dtype=torch.int32)
        launch(y, second, x, scale)
        launch(None, first, x.shape[0])
        return [second, first]

    return launcher


def test_a_replay_makes_the_same_launches_on_other_tensors(launched):
    calls = []
    launcher, buffer = make_launcher(launched, calls), torch.ones(64)
    x, y = torch.ones(5), torch.ones(5)
    cases = [(x, x, 2), (x, y, 2), (y, x, 2), (buffer[4:9], y, 2), (buffer[1:6], y, 2), (x, y, 2.0), (x[:4], y, 2)]
    for own, other, scale in [*cases, (x.double(), y, 2)]:
        launched.clear()
        second, first = result = replay.run(launcher, (own, other, scale))
        assert (type(result), first.shape, first.dtype, second.dtype) == (list, (len(own), 3), own.dtype, torch.int32)
        assert launched == [
            (other.data_ptr(), second.data_ptr(), own.data_ptr(), scale, "constant", 7),
            (None, first.data_ptr(), len(own), "constant", 7),
        ]
    assert len(calls) == 6
    replay.forget()
    replay.run(launcher, (x, y, 2))
    assert len(calls) == 7


@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize("seed", range(20))
def test_scratch_is_shared_only_between_tensors_that_are_never_live_together(seed):
    draw, seen = random.Random(seed), []
    sizes = [draw.randint(1, 3000) for _ in range(8)]
    lives = [sorted(draw.choices(range(6), k=2)) for _ in sizes]

    def launcher(x):
        scratch = [x.new_empty(size, dtype=torch.uint8) for size in sizes]
        for step in range(6):
            used = [own if step in life else None for own, life in zip(scratch, lives, strict=True)]
            replay.record(lambda _, *values: seen.append(values), [], used, [])
        return x.new_empty(1)

    for _ in range(2):
        replay.run(launcher, [torch.ones(1)])
    starts = [seen[life[0]][own] for own, life in enumerate(lives)]
    for step in range(6):
        live = sorted((starts[own], sizes[own]) for own, (first, last) in enumerate(lives) if first <= step <= last)
        assert all(start + size <= following for (start, size), (following, _) in pairwise(live))
    assert all(start % 16 == 0 for start in starts)
    assert max(starts) - min(starts) < sum(-(-size // 512) * 512 for size in sizes) - 512


@pytest.mark.usefixtures("launched")
def test_a_launcher_that_computes_is_refused():
    with pytest.raises(RuntimeError, match="calls sum"):
        replay.run(lambda x: x.sum(0), [torch.ones(3)])
