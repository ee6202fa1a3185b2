"""The wrappers of torch's private parts, their checks on import, and the rule that no other module uses such a part."""

import ast
import importlib.util
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import twinpass
from twinpass.ops.runtime import private


def import_afresh():
    """Return a new copy of the module, whose checks have just run, and the text of the warnings that they gave."""
    spec = importlib.util.spec_from_file_location("private_copy", private.__file__)
    module = importlib.util.module_from_spec(spec)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        spec.loader.exec_module(module)
    return module, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_every_wrapper_passes_its_check_in_any_mode_and_draws_no_random_number(context):
    random_state = torch.get_rng_state()
    with context():
        module, messages = import_afresh()
    assert messages == []
    assert module.needs_check(0)
    assert [name for name, value in vars(module).items() if getattr(value, "__name__", None) == "refuse"] == []
    assert torch.equal(torch.get_rng_state(), random_state)


def test_parts_with_substitutes_give_one_warning_and_turn_direct_launches_off(monkeypatch):
    monkeypatch.setattr(torch, "_foreach_copy_", lambda targets, sources: None)
    monkeypatch.delattr(torch, "_foreach_norm")
    module, messages = import_afresh()
    assert len(messages) == 1
    assert all(text in messages[0] for text in ("_foreach_copy_", torch.__version__, "Triton"))
    assert not module.needs_check(0)
    targets = [torch.zeros(2), torch.zeros(1)]
    module.copy_each(targets, [torch.tensor([6.0, 8.0]), torch.ones(1)])
    assert [norm.item() for norm in module.norm_of_each(targets)] == [10, 1]


def test_the_substitute_for_the_table_of_children_repeats_a_shared_child():
    child = nn.Sequential(nn.ReLU())
    parent = nn.ModuleDict({"first": child, "other": nn.ReLU(), "second": child})
    assert private._public_child_modules(parent) == list(private.child_modules(parent))


def test_fake_tensors_are_recognised_without_their_class(monkeypatch):
    fake = FakeTensorMode().from_tensor(torch.ones(2))
    monkeypatch.delattr(torch._subclasses, "FakeTensor")
    module, messages = import_afresh()
    assert ["FakeTensor" in message for message in messages] == [True]
    tensors = [fake, torch.ones(2), torch.ones(2, device="meta")]
    assert [isinstance(tensor, module.FakeTensor) for tensor in tensors] == [True, False, False]


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "wrapper", "part"),
    [
        (torch.Tensor, "_version", 0, "write_count", "Tensor._version"),
        (torch._C, "DisableTorchFunction", torch.no_grad, "torch_function_disabled", "DisableTorchFunction"),
        (nn.Module, "_compiled_call_impl", False, "is_compiled_in_place", "_compiled_call_impl"),
    ],
)
def test_a_part_without_a_substitute_raises_when_it_is_used(monkeypatch, owner, name, replacement, wrapper, part):
    monkeypatch.setattr(owner, name, replacement)
    monkeypatch.setitem(sys.modules, "triton", None)
    module, messages = import_afresh()
    assert messages == []
    with pytest.raises(RuntimeError, match=part) as error:
        getattr(module, wrapper)()
    assert f"torch {torch.__version__}, no Triton" in str(error.value)


def test_changed_options_of_a_process_group_raise_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.distributed, "ProcessGroupGloo", SimpleNamespace())
    with pytest.raises(RuntimeError, match=r"relies on ProcessGroupGloo\._Options.*torch \d"):
        private.loopback_gloo_options(timedelta(seconds=1))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


TORCH_MEMBERS = {name for name in (*dir(nn.Module()), *dir(torch.Tensor)) if is_private(name)}
# These have no underscore, but Triton does not document them.
TRITON_INTERNALS = {"AsyncCompileMode", "FutureKernel", "arg_names", "launcher_cls", "packed_metadata"}


def private_uses(source):
    """Return the line and name of each use of a private part of torch or Triton in a module's source."""
    nodes = list(ast.walk(ast.parse(source)))
    uses = []
    imported = set()  # the names that stand for something from torch or Triton
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                package, *inner_names = path.split(".")
                if package in ("torch", "triton"):
                    imported.add(alias.asname or alias.name.split(".")[0])
                    uses += [(node.lineno, name) for name in inner_names if is_private(name)]

    # A file's class may have a member that happens to share its name with one of torch's.
    defined_here = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined_here |= {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    for node in nodes:
        match node:
            case ast.Attribute(value=owner, attr=name):
                pass
            case ast.Call(func=ast.Name("getattr" | "setattr" | "hasattr"), args=[owner, ast.Constant(str(name)), *_]):
                pass
            case _:
                continue
        from_torch = ast.unparse(owner).split(".")[0] in imported
        if (from_torch and is_private(name)) or name in TRITON_INTERNALS or name in TORCH_MEMBERS - defined_here:
            uses.append((node.lineno, name))
    return sorted(uses)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch\ntorch._C.DisableTorchFunction()", ["_C"]),
        ("from torch._subclasses import FakeTensor", ["_subclasses"]),
        ("import torch.distributed as dist\ndist.ProcessGroupGloo._Options()", ["_Options"]),
        ("weight._version\ngetattr(module, '_forward_hooks')", ["_version", "_forward_hooks"]),
        ("compiled.packed_metadata", ["packed_metadata"]),
        ("import torch\ntorch.__version__\nrecord._replace(step=1)\nself._version = 1", []),
    ],
)
def test_the_scan_finds_private_uses(source, names):
    assert [name for _, name in private_uses(source)] == names


def test_no_other_module_uses_a_private_part_of_torch_or_triton():
    package = Path(twinpass.__file__).parent
    uses = [
        f"{file.relative_to(package)}:{line} {name}"
        for file in sorted(package.rglob("*.py"))
        if file != Path(private.__file__)
        for line, name in private_uses(file.read_text())
    ]
    assert not uses, "use these through ops/runtime/private.py:\n" + "\n".join(uses)


def test_a_kernel_that_fails_to_compile_does_not_spoil_the_next():
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError), private.compiling_on(pool) as mode:
            mode.submit("a kernel", lambda: 1 / 0, lambda kernel: None)
        with private.compiling_on(pool) as mode:
            kernel = mode.submit("a kernel", lambda: "compiled", lambda kernel: None)
    assert private.wait_for_kernel(kernel) == "compiled"
