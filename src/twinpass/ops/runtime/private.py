"""Every use of a private part of torch or Triton, with the checks that each still does what twinpass expects.

No other module of twinpass has such a use. The wrappers of modules and tensors are checked on import. The calls behind
direct launches need a GPU, so `check_gpu` tries them before the first such launch on each.

If a check fails, there is one warning for the whole process, and from then on every kernel goes through Triton's
dispatch, which gives the same results more slowly. A wrapper that fails gives way to a public substitute, or if there
is none, raises when it is called. Importing this module never fails, and does not need Triton.
"""

import copy
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from itertools import product
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.overrides import TorchFunctionMode

_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])

# ---- What happens when a check fails

trusted_gpus: set[int] = set()  # The GPUs on which `check_gpu` has passed. Any failure empties it for good.
_broken_parts: list[str] = []
_check_lock = threading.RLock()


def _describe_failure(part: str) -> str:
    """Return a sentence that names a broken part and the versions of torch and Triton."""
    try:
        import triton

        triton_version = f"Triton {triton.__version__}"
    except ImportError:
        triton_version = "no Triton"
    return f"twinpass relies on {part}, which does not work as expected (torch {torch.__version__}, {triton_version})"


def _fall_back(part: str) -> None:
    """Turn direct launches and replays off for this process, and warn if this is the first part to fail."""
    with _check_lock:
        trusted_gpus.clear()
        _broken_parts.append(part)
        if len(_broken_parts) > 1:
            return
    consequence = "It uses public calls instead, and kernels go through Triton's own dispatch, which is slower."
    warnings.warn(f"{_describe_failure(part)}. {consequence}", RuntimeWarning, stacklevel=2)


def _unsupported(part: str) -> RuntimeError:
    """Return the error for a broken part that has no public substitute."""
    return RuntimeError(f"{_describe_failure(part)}; update twinpass, or install an older torch")


def _passes(check: Callable[[], Any]) -> bool:
    """Return whether a check gives a true value. A changed private call can raise anything, and that is a failure."""
    try:
        return bool(check())
    except Exception:
        return False


def _checked(
    part: str, check: Callable[[Any], Any], substitute: Callable[..., Any] | None = None
) -> Callable[[_Wrapper], _Wrapper]:
    """Return a decorator that tries `check(wrapper)` once. A wrapper that passes is left as it is."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise _unsupported(part)

    def decorate(wrapper: _Wrapper) -> _Wrapper:
        with torch.inference_mode(False):  # The importer may be in that mode, whose tensors count no writes.
            if _passes(lambda: check(wrapper)):
                return wrapper
        if substitute is None:
            return cast(_Wrapper, refuse)
        _fall_back(part)
        return cast(_Wrapper, substitute)

    return decorate


# ---- Modules


def _sample_tensor(*values: float) -> Tensor:
    """Return a small tensor for a check, on the CPU and in float32 whatever torch's defaults are."""
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _sample_module() -> nn.Module:
    """Return a module with a parameter, a saved and an unsaved buffer, and one child under two names."""
    module = nn.Module()
    module.weight = nn.Parameter(_sample_tensor(1))
    module.register_buffer("saved", _sample_tensor(2))
    module.register_buffer("unsaved", _sample_tensor(3), persistent=False)
    module.first = module.second = nn.Module()
    return module


def _sees_a_new_hook(has_hooks: Callable[[nn.Module], bool]) -> bool:
    module = nn.Module()
    has_hooks(module)  # This reads every table. The answer may be true, since global hooks may exist already.
    module.register_forward_hook(lambda *_: None)
    return has_hooks(module)


def _writes_through(name: str, table_of: Callable[[nn.Module], dict[str, Any]]) -> bool:
    module = _sample_module()
    replacement = nn.Parameter(_sample_tensor(4))
    table_of(module)[name] = replacement
    return getattr(module, name) is replacement


def _public_child_modules(module: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    descendants = module.named_modules(remove_duplicate=False)
    return [(name, child) for name, child in descendants if name and "." not in name]


@_checked("torch's tables of module hooks", _sees_a_new_hook)
def has_registered_hooks(module: nn.Module) -> bool:
    """Return whether a forward or backward hook, the module's or a global one, runs when the module is called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


@_checked("Module._parameters", partial(_writes_through, "weight"))
def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the dict in which a module keeps its direct parameters. Writing to it changes the module."""
    return module._parameters


@_checked("Module._buffers", partial(_writes_through, "saved"))
def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its direct buffers. Writing to it changes the module."""
    return module._buffers


@_checked(
    "Module._modules",
    check=lambda children: list(dict(children(_sample_module()))) == ["first", "second"],
    substitute=_public_child_modules,
)
def child_modules(module: nn.Module) -> Iterable[tuple[str, nn.Module | None]]:
    """Return a module's children by name. Unlike `named_children`, it repeats a child that has several names."""
    return module._modules.items()


def _leaves_the_original(set_children: Callable[[nn.Module, dict[str, nn.Module]], None]) -> bool:
    original = _sample_module()
    shallow_copy = copy.copy(original)
    set_children(shallow_copy, {"third": nn.Module()})
    names = [[name for name, _ in module.named_children()] for module in (original, shallow_copy)]
    return names == [["first"], ["third"]]


@_checked("replacing Module._modules", _leaves_the_original)
def set_children(module: nn.Module, children: dict[str, nn.Module]) -> None:
    """Give a module these children in place of all that it has, in a table that no shallow copy of it shares."""
    module._modules = dict(children)


@_checked(
    "Module._non_persistent_buffers_set",
    check=lambda persists: persists(_sample_module(), "saved") and not persists(_sample_module(), "unsaved"),
    substitute=lambda module, name: name in module.state_dict(),
)
def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    """Return whether the module's buffer of this name is part of its state dict."""
    return name not in module._non_persistent_buffers_set


# The check does not compile a module, because importing the compiler takes seconds.
@_checked("Module._compiled_call_impl", lambda is_compiled: not is_compiled(nn.Module()))
def is_compiled_in_place(module: nn.Module) -> bool:
    """Return whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


# ---- Tensors


def _counts_a_write(count_writes: Callable[[Tensor], int]) -> bool:
    tensor = _sample_tensor(1)
    return count_writes(tensor) < count_writes(tensor.zero_())


def _hides_calls(disabled: Callable[[], AbstractContextManager[Any]]) -> bool:
    class RefusingMode(TorchFunctionMode):
        def __torch_function__(self, *args: Any, **kwargs: Any) -> NoReturn:
            raise RuntimeError("the mode saw a call")

    tensor = _sample_tensor(1)
    with RefusingMode(), disabled():
        return tensor.item() == 1


def _copies(copy_all: Callable[[Sequence[Tensor], Sequence[Tensor]], None]) -> bool:
    target = _sample_tensor(0, 0)
    copy_all([target], [_sample_tensor(3, 4)])
    return target.tolist() == [3, 4]


def _public_copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@_checked("Tensor._version", _counts_a_write)
def write_count(tensor: Tensor) -> int:
    """Return how many in-place writes to the tensor autograd has seen. It misses those made through `.data`."""
    return tensor._version


@_checked("torch._C.DisableTorchFunction", _hides_calls)
def torch_function_disabled() -> AbstractContextManager[Any]:
    """Return a context in which no torch function mode or tensor subclass sees the calls."""
    return torch._C.DisableTorchFunction()


@_checked("torch._foreach_copy_", _copies, substitute=_public_copy_each)
def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, with few launches."""
    torch._foreach_copy_(list(targets), list(sources))


@_checked(
    "torch._foreach_norm",
    check=lambda norms: [norm.item() for norm in norms([_sample_tensor(3, 4)])] == [5],
    substitute=lambda tensors: [torch.linalg.vector_norm(tensor) for tensor in tensors],
)
def norm_of_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the 2-norm of each tensor, with few launches."""
    return torch._foreach_norm(list(tensors))


FakeTensor: type  # The class of the tensors without data on which torch.compile traces. It serves `isinstance` alone.
try:
    from torch._subclasses import FakeTensor
except ImportError:

    class _HasMetaStorage(type):
        def __instancecheck__(cls, tensor: Any) -> bool:
            return not tensor.is_meta and tensor.untyped_storage().device.type == "meta"

    FakeTensor = _HasMetaStorage("FakeTensor", (), {})
    _fall_back("torch._subclasses.FakeTensor")


# ---- Process groups. Not every build has these back ends, so they are checked when they are used.


@contextmanager
def _required(part: str) -> Iterator[None]:
    """Turn the error of a missing name or a changed signature into one that names the part and the versions."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise _unsupported(part) from error


def nccl_options(timeout: timedelta) -> Any:
    """Return the options of a NCCL process group whose collectives give up after `timeout`."""
    distributed: Any = torch.distributed
    with _required("ProcessGroupNCCL.Options._timeout"):
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = timeout
    return options


def loopback_gloo_options(timeout: timedelta) -> Any:
    """Return the options of a gloo process group that listens on loopback alone and gives up after `timeout`."""
    distributed: Any = torch.distributed
    with _required("ProcessGroupGloo._Options"):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
    return options


# ---- Compiling and loading kernels


@contextmanager
def compiling_on(pool: Executor) -> Iterator[Any]:
    """Inside this context Triton compiles on the pool's threads, and a kernel may be a future."""
    import triton

    try:
        mode = triton.AsyncCompileMode(pool)
    except (AttributeError, TypeError):
        _fall_back("triton.AsyncCompileMode")
        yield None
        return
    with ExitStack() as cleanup:
        # If a kernel fails to compile, Triton stays in the mode. Leaving one that has no kernels ends it.
        cleanup.push(triton.AsyncCompileMode(pool))
        with mode:
            yield mode


def wait_for_kernel(compiled: Any) -> Any:
    """Return a compiled kernel, given that kernel or Triton's future of it."""
    return compiled.result() if hasattr(compiled, "result") else compiled


def load_compiled_kernels(kernels: Sequence[Any], pool: Executor) -> None:
    """Load compiled kernels, or futures of them, on the current GPU. Failing that, each loads at its first launch.

    In Triton 3.6 each new signature costs a run of the C compiler, so the pool's threads fill that cache first. What
    they build is dropped: all of it is imported under one module name, and a thread may get another's.
    """
    import triton

    def build_launcher(pending: Any) -> Any:
        kernel = wait_for_kernel(pending)
        launcher_class(kernel.src, kernel.metadata)
        return kernel

    distinct = {id(kernel): kernel for kernel in kernels}.values()
    try:
        launcher_class = triton.runtime.driver.active.launcher_cls
        for kernel in list(pool.map(build_launcher, distinct)):
            _ = kernel.run  # Reading this property loads the kernel.
    except (AttributeError, TypeError):
        _fall_back("the loading of Triton's CompiledKernel")


# ---- Direct launches. Use these only for a GPU in `trusted_gpus`.


def _torch_builtin(path: str) -> Any:
    """Return what a dotted path names in `torch._C`, or None, which fails its check, if this build lacks it."""
    value: Any = torch._C
    for name in path.split("."):
        value = getattr(value, name, None)
    return value


# These run for every launch, so they are torch's C functions themselves, with no Python around them.
current_gpu: Callable[[], int] = _torch_builtin("_cuda_getDevice")
current_raw_stream: Callable[[int], int] = _torch_builtin("_cuda_getCurrentRawStream")  # It takes a GPU's index.
# It takes a shape, strides and a dtype, and skips torch's dispatcher, as the code that torch.compile writes does.
empty_on_current_gpu: Callable[..., Tensor] = _torch_builtin("_dynamo.guards._empty_strided_cuda")


class DirectLaunch(NamedTuple):
    """A compiled kernel on a fixed grid, which `run(raw_stream, *handles, *arguments, *constants)` launches.

    The arguments are the kernel's positional ones, with addresses in place of tensors.
    """

    run: Callable[..., None]
    handles: tuple[Any, ...]
    constants: list[Any]
    kernel: Any  # It is held so that its `id` stays taken for as long as this launch is cached.


def bind_direct_launch(
    kernel: Any, compiled: Any, grid: tuple[int, ...], positional_count: int, options: dict[str, Any]
) -> DirectLaunch:
    """Return a way to repeat a launch without Triton's dispatch, given the `compiled` kernel that it returned."""
    compiled = wait_for_kernel(compiled)
    full_grid = (*grid, 1, 1)[:3]
    launch_metadata = enter_hook = exit_hook = None  # These serve Triton's profiler.
    return DirectLaunch(
        run=partial(compiled.run, *full_grid),
        handles=(compiled.function, compiled.packed_metadata, launch_metadata, enter_hook, exit_hook),
        constants=[options[name] for name in kernel.arg_names[positional_count:]],
        kernel=kernel,
    )


# The probe is a kernel of `launch.py`. After its output it takes one argument of each kind that Triton treats apart.
_PROBE_GRID = (2, 3, 4)
_PROBE_ARGUMENTS = (None, 1, 7, 0.5)
_PROBE_CONSTANTS = {"CONSTANT": 9, "enable_fp_fusion": True}  # Triton 3.9 warns if that option is left to its default.
_PROBE_OUTPUT = [value for program in product(*map(range, _PROBE_GRID)) for value in (*program, 1, 7, 0.5, 9)]


def needs_check(gpu: int) -> bool:
    """Return whether `check_gpu` has yet to decide about the GPU of this index."""
    return not _broken_parts and gpu not in trusted_gpus


def compile_probe(probe: Any) -> Any:
    """Compile the probe as `check_gpu` will launch it, and return the compiled kernel or its future."""
    return probe.warmup(torch.float32, *_PROBE_ARGUMENTS, grid=_PROBE_GRID, **_PROBE_CONSTANTS)


def check_gpu(device: torch.device, probe: Any) -> None:
    """Try the calls behind direct launches on `device`, the current GPU, and either trust it or fall back.

    The check waits for the GPU, which would spoil the capture of a CUDA graph, so during one it is put off. It runs on
    a new thread, because torch's modes, the current stream and Triton's compile mode all belong to a thread: the check
    neither meets the caller's nor shows up in them. An error of a public call, such as running out of memory, is no
    verdict on the private ones. It is raised, and the next launch checks again.
    """
    gpu = torch.cuda.current_device()
    verdict: Future[str | None] = Future()

    def judge() -> None:
        try:
            # The default stream's handle is 0, which would prove little, and it may have work queued.
            with torch.cuda.device(gpu), torch.cuda.stream(torch.cuda.Stream(gpu)):
                broken_part = _find_broken_part(device, gpu, probe)
            verdict.set_result(broken_part)
        except BaseException as error:
            verdict.set_exception(error)

    if torch.cuda.is_current_stream_capturing():
        return
    with _check_lock:
        if not needs_check(gpu):
            return
        thread = threading.Thread(target=judge, name="twinpass launch check")
        thread.start()
        thread.join()
        broken_part = verdict.result()
        if broken_part is None:
            trusted_gpus.add(gpu)
        else:
            _fall_back(broken_part)


def _find_broken_part(device: torch.device, gpu: int, probe: Any) -> str | None:
    """Return the name of the first private call that misbehaves on the current GPU and stream, or None."""
    stream = torch.cuda.current_stream(gpu)
    output = torch.zeros(len(_PROBE_OUTPUT), dtype=torch.float32, device=device)
    compiled = probe[_PROBE_GRID](output, *_PROBE_ARGUMENTS, **_PROBE_CONSTANTS)
    output.zero_()

    def allocates() -> bool:
        tensor = empty_on_current_gpu((2, 3), (1, 2), torch.float16)
        return (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) == ((2, 3), (1, 2), torch.float16, device)

    def launches() -> bool:
        arguments = (output.data_ptr(), *_PROBE_ARGUMENTS)
        direct = bind_direct_launch(probe, compiled, _PROBE_GRID, len(arguments), _PROBE_CONSTANTS)
        direct.run(current_raw_stream(gpu), *direct.handles, *arguments, *direct.constants)
        # A blocking copy would raise under `torch.cuda.set_sync_debug_mode`, and waiting for an event does not.
        on_host = output.to("cpu", non_blocking=True)
        stream.record_event().synchronize()
        return on_host.tolist() == _PROBE_OUTPUT

    checks: dict[str, Callable[[], bool]] = {
        "torch._C._cuda_getDevice": lambda: current_gpu() == gpu,
        "torch._C._cuda_getCurrentRawStream": lambda: current_raw_stream(gpu) == stream.cuda_stream,
        "torch._C._dynamo.guards._empty_strided_cuda": allocates,
        "the calling convention of Triton's CompiledKernel.run": launches,
    }
    return next((part for part, check in checks.items() if not _passes(check)), None)
