"""The check of the private calls behind direct launches, and the fall back to Triton's dispatch.

Most tests here run on a real GPU where there is one, and otherwise on a stand-in made from Triton's interpreter.
"""

import ctypes
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode

from tests.support.rule import each_device
from twinpass import ops
from twinpass.ops.runtime import launch, private, replay

KernelType = type(launch.join)
FAKE_STREAM = 7


class FakeCompiledKernel:
    """Has the calling convention of Triton's compiled kernels, and runs in the interpreter."""

    function = "function"
    packed_metadata = "packed metadata"

    def __init__(self, interpret, kernel, first_args):
        self._interpret = partial(interpret, kernel, warmup=False)
        self._first_args = first_args  # They tell what kind of tensor lies at each address.

    def run(self, grid_x, grid_y, grid_z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *args):
        assert (stream, function, metadata) == (FAKE_STREAM, self.function, self.packed_metadata)
        args = list(args)
        with private.torch_function_disabled():
            for index, example in enumerate(self._first_args):
                if torch.is_tensor(example):
                    memory = (ctypes.c_char * example.nbytes).from_address(args[index])
                    args[index] = torch.frombuffer(memory, dtype=example.dtype)
            self._interpret(*args, grid=(grid_x, grid_y, grid_z))


def pretend_the_cpu_is_a_gpu(monkeypatch):
    """Make CPU tensors say that they are on GPU 0, and stand in for all that a launch there calls."""
    interpret = KernelType.run

    def dispatch(kernel, *args, grid, warmup, **options):
        with private.torch_function_disabled():
            interpret(kernel, *args, grid=grid, warmup=warmup, **options)
        return FakeCompiledKernel(interpret, kernel, args)

    stream = SimpleNamespace(cuda_stream=FAKE_STREAM, record_event=lambda: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(KernelType, "run", dispatch)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "_chip_options", lambda _: {"PDL": False})
    monkeypatch.setattr("twinpass.ops.runtime.backend._check_triton", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(private, "current_gpu", lambda: 0)
    monkeypatch.setattr(private, "current_raw_stream", lambda _: FAKE_STREAM)
    monkeypatch.setattr(private, "empty_on_current_gpu", torch._C._dynamo.guards._empty_strided_cpu)


class Launches:
    """Runs two ops on fixed inputs, and notes which kernels go through Triton's dispatch."""

    def __init__(self, device, monkeypatch):
        self.monkeypatch = monkeypatch
        self.logits = torch.randn(3, 50, device=device)
        self.ids = torch.tensor([4, 0, 49], device=device)
        self.dispatched = []
        dispatch = KernelType.run

        def note_dispatch(kernel, *args, **options):
            self.dispatched.append(kernel)
            return dispatch(kernel, *args, **options)

        monkeypatch.setattr(KernelType, "run", note_dispatch)
        self.forget_the_check()

    def forget_the_check(self):
        """Put the runtime in the state of a new process, until the test ends."""
        self.monkeypatch.setattr(private, "trusted_gpus", set())
        self.monkeypatch.setattr(private, "_broken_parts", [])
        self.monkeypatch.setattr(launch, "_direct_launches", {})
        replay.forget()

    def run(self):
        """Return the results of a plain launch and of a replayable launcher, which are one kernel each."""
        self.dispatched.clear()
        activations = ops.swiglu(self.logits, self.logits, backend="triton")
        return activations, ops.logprobs(self.logits, self.ids, backend="triton")

    def assert_repeats(self, expected):
        """Assert that enough runs for a dispatch, a recording and a replay all give these bits."""
        for _ in range(3):
            assert all(map(torch.equal, self.run(), expected))


@pytest.fixture
def launches(device, monkeypatch):
    if device == "cpu":
        pretend_the_cpu_is_a_gpu(monkeypatch)
    yield Launches(device, monkeypatch)
    replay.forget()


@contextmanager
def twinpass_warnings():
    """Yield a list that, once the context ends, holds the text of every warning about a private part."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if "twinpass relies on" in str(warning.message)]


@each_device
def test_the_check_passes_once_and_then_launches_skip_the_dispatch(launches):
    with twinpass_warnings() as messages:
        expected = launches.run()
        assert launches.dispatched.count(launch._probe) == 1
        launches.run()
        assert launch._probe not in launches.dispatched
        launches.assert_repeats(expected)
    assert messages == []
    assert private.trusted_gpus == {launches.logits.get_device()}
    assert launches.dispatched == []
    assert len(replay._plans) == 1


def altered_binding(**changes):
    """Return a `bind_direct_launch` that passes each named field of its result through a function."""
    bind = private.bind_direct_launch

    def bind_and_alter(*args):
        direct = bind(*args)
        return direct._replace(**{field: change(getattr(direct, field)) for field, change in changes.items()})

    return bind_and_alter


def allocate_ignoring_strides(shape, strides, dtype):
    return torch.empty(shape, dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")


def swap_grid_axes(run):
    grid_x, grid_y, grid_z = run.args
    return partial(run.func, grid_z, grid_y, grid_x)


# Each has the part that the warning must name, a name in `private`, and what takes its place.
BREAKAGES = {
    "device missing": ("_cuda_getDevice", "current_gpu", None),
    "device wrong": ("_cuda_getDevice", "current_gpu", lambda: 99),
    "stream missing": ("_cuda_getCurrentRawStream", "current_raw_stream", None),
    "stream always the default": ("_cuda_getCurrentRawStream", "current_raw_stream", lambda _: 0),
    "allocator missing": ("_empty_strided_cuda", "empty_on_current_gpu", None),
    "allocator ignores strides": ("_empty_strided_cuda", "empty_on_current_gpu", allocate_ignoring_strides),
    "handles missing": ("CompiledKernel.run", "bind_direct_launch", lambda kernel, compiled, *_: compiled.missing),
    "arguments shifted": ("CompiledKernel.run", "bind_direct_launch", altered_binding(handles=lambda _: ())),
    "nothing runs": ("CompiledKernel.run", "bind_direct_launch", altered_binding(run=lambda _: lambda *args: None)),
    "grid reversed": ("CompiledKernel.run", "bind_direct_launch", altered_binding(run=swap_grid_axes)),
}


def assert_fell_back(launches, messages, part):
    assert len(messages) == 1
    assert all(text in messages[0] for text in (part, torch.__version__, triton.__version__))
    assert len(launches.dispatched) == 2
    assert not private.trusted_gpus
    assert not launch._direct_launches
    assert not replay._plans


@each_device
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_part_gives_one_warning_and_the_same_bits(launches, monkeypatch, breakage):
    for _ in range(3):
        expected = launches.run()
    assert launches.dispatched == []
    launches.forget_the_check()
    part, name, replacement = BREAKAGES[breakage]
    monkeypatch.setattr(private, name, replacement)
    with twinpass_warnings() as messages:
        launches.assert_repeats(expected)
    assert_fell_back(launches, messages, part)


@each_device
@pytest.mark.parametrize("part", ["AsyncCompileMode", "loading"])
def test_a_broken_part_of_compiling_ahead_gives_one_warning_and_the_same_bits(launches, monkeypatch, part):
    expected = launches.run()
    launches.forget_the_check()
    if part == "AsyncCompileMode":
        monkeypatch.delattr(triton, "AsyncCompileMode")
    with twinpass_warnings() as messages:
        with launch.compile_only():
            launches.run()
        with monkeypatch.context() as patch:  # In the first case this is a second failure, which adds no warning.
            patch.setattr("triton.runtime.driver", SimpleNamespace(active=SimpleNamespace()))
            launch.load_kernels([])
        launches.assert_repeats(expected)
    assert_fell_back(launches, messages, part)


@each_device
def test_the_probe_compiles_with_the_other_kernels(launches):
    with launch.compile_only() as kernels:
        launches.run()
    assert launches.dispatched.count(launch._probe) == 1
    assert len(kernels) == 3
    assert not private.trusted_gpus


class CallLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@each_device
def test_the_check_is_apart_from_the_callers_modes(launches):
    with torch.inference_mode(), CallLog() as log:
        launches.run()
    assert private.trusted_gpus
    assert "new_empty" in log.names
    assert not {"zeros", "zero_", "tolist"} & set(log.names)


@each_device
def test_the_first_launch_may_come_from_autograd(launches):
    logits = launches.logits.clone().requires_grad_()
    loss = ops.logprobs(logits, launches.ids, backend="triton").sum()
    (expected,) = torch.autograd.grad(loss, logits, retain_graph=True)
    launches.forget_the_check()
    assert torch.equal(torch.autograd.grad(loss, logits)[0], expected)
    assert private.trusted_gpus


@each_device
def test_threads_that_start_together_check_once(launches, monkeypatch):
    checks = []

    def pass_slowly(device, gpu, probe):
        checks.append(gpu)
        time.sleep(0.1)

    monkeypatch.setattr(private, "_find_broken_part", pass_slowly)
    threads = [threading.Thread(target=private.check_gpu, args=(launches.logits.device, None)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(checks) == 1


@each_device
def test_running_out_of_memory_in_the_check_is_no_verdict(launches, monkeypatch):
    def out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            launches.run()
    launches.run()
    assert private.trusted_gpus


@each_device
def test_the_check_waits_until_a_capture_has_ended(launches, monkeypatch, device):
    expected = launches.run()
    launches.forget_the_check()
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = launches.run()
        graph.replay()
    else:
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            captured = launches.run()
    assert all(map(torch.equal, captured, expected))
    assert not private.trusted_gpus
    launches.assert_repeats(expected)
    assert private.trusted_gpus


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_the_check_passes_where_waiting_for_the_gpu_is_an_error(launches):
    torch.cuda.set_sync_debug_mode("error")
    try:
        ops.swiglu(launches.logits, launches.logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert private.trusted_gpus


@pytest.mark.gpu
def test_a_new_process_passes_the_check_without_compiling_after_its_start():
    program = """
import torch, triton
from twinpass import ops
from twinpass.ops.runtime import launch, private

x = torch.ones(2, 4, device="cuda")
with launch.compile_only() as kernels:
    ops.swiglu(x, x)
launch.load_kernels(kernels)
compiled = []
triton.knobs.runtime.jit_cache_hook = lambda repr, **_: compiled.append(repr)
ops.swiglu(x, x)
print(len(kernels), compiled, private.trusted_gpus)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "2 [] {0}", result.stderr
    assert "twinpass relies on" not in result.stderr
