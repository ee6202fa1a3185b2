"""The names, arguments, flags and routes that twinpass offers, in a form that can be stored and compared."""

import dataclasses
import inspect
from importlib import import_module

import typer

from twinpass.cli import app

PACKAGES = ("ops", "layers", "lora", "hf", "parity", "train", "models")
COMPAT_PACKAGES = ("compat.liger", "compat.nanovllm", "compat.sglang")
# The manual imports these from modules that have no `__all__` of their own.
DOCUMENTED = {
    "twinpass.ops.backend": ["use_triton", "wide"],
    "twinpass.ops.kernels_launch": ["join", "launch"],
    "twinpass.models.families": ["FAMILIES", "Family", "llama"],
    "twinpass.layers.sequences": ["KVState", "ChunkState", "WkvState"],
}
# The manual describes every public member of these classes. Of the others it describes the constructor and `forward`.
DESCRIBED_CLASSES = {
    *("LLM", "Engine", "SamplingParams", "RequestOutput", "CompletionOutput", "CausalLM"),
    *("Report", "Row", "Optimiser", "Record", "Settings"),
}
UNDESCRIBED_MEMBERS = {"engine", "op_backend", "rows_at_once", "tensors", "restored", "accumulate"}
REQUIRED = "<required>"


def describe_parameters(function):
    """Each parameter as its name, whether it may be given by position, and its default."""
    if not (inspect.isfunction(function) or inspect.isclass(function)):
        return []
    described = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default = REQUIRED if parameter.default is parameter.empty else parameter.default
        if not isinstance(default, int | float | str | None):
            default = "<object>"
        described.append([parameter.name, parameter.kind != parameter.KEYWORD_ONLY, default])
    return described


def public_members(cls):
    members = {name for base in cls.__mro__ if base.__module__.startswith("twinpass") for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        members |= {field.name for field in dataclasses.fields(cls)}
    if cls.__name__ not in DESCRIBED_CLASSES:
        return members & {"forward"}
    return {name for name in members if not name.startswith("_")} - UNDESCRIBED_MEMBERS


def python_names():
    """The parameters of every public function, class and method, by its dotted name."""
    packages = ["twinpass", *(f"twinpass.{package}" for package in (*PACKAGES, *COMPAT_PACKAGES))]
    exported = {package: import_module(package).__all__ for package in packages} | DOCUMENTED
    described = {}
    for module, names in exported.items():
        for name in names:
            value = getattr(import_module(module), name)
            described[f"{module}.{name}"] = describe_parameters(value)
            for member in sorted(public_members(value)) if inspect.isclass(value) else ():
                described[f"{module}.{name}.{member}"] = describe_parameters(getattr(value, member, None))
    return described


def command_flags():
    """The flags of every command, each as it is typed after `twinpass`."""
    return sorted(
        f"{name} {flag}"
        for name, command in typer.main.get_command(app).commands.items()
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("-")
    )


def find_breaks(released, current):
    """Yield each way in which a call that suited the `released` parameters would fail on the `current` ones."""
    places = {name: place for place, (name, _, _) in enumerate(current)}
    for place, (name, positional, default) in enumerate(released):
        if name not in places:
            yield f"{name} is gone"
            continue
        _, still_positional, new_default = current[places[name]]
        if positional and not (still_positional and places[name] == place):
            yield f"{name} has moved"
        if default != REQUIRED and new_default not in (default, None):
            yield f"{name} has another default"
    released_names = {name for name, _, _ in released}
    for name, _, default in current:
        if default == REQUIRED and name not in released_names:
            yield f"{name} is new and required"
