"""Finding the functions that users write, which are rewards and tools, and naming them and their errors."""

import asyncio
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

# A function that runs a model's code may meet its `exit()`, and an async one may await a task that was cancelled.
USER_EXCEPTIONS = (Exception, SystemExit, asyncio.CancelledError)
_MAX_ERROR_CHARACTERS = 500
# A name, perhaps with arguments, then a comma and another name, as in "rewards:length(8), exact_match".
_JOINED_NAMES = re.compile(r"\s*(?:\w+|[^(=]*?:\s*[\w.]+)(?:\([^()]*\))?\s*,\s*[\w./~-]+\s*(?:[:(=,]|\Z)")


class UserFunctionError(ValueError):
    """A user's code has failed. If it raised an exception, that is the `__cause__`, with its traceback."""


def function_name(function: Any) -> str:
    """Return the name of a function, of the function in a `partial`, or of a callable object's class."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def describe_exception(error: BaseException) -> str:
    """Return an exception's type and message on one line."""
    message = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def refuse_joined_names(text: str, flag: str) -> None:
    """Raise `ValueError` if a text has several functions' names with commas between. A file's name may have one."""
    source = text.partition(":")[0]
    has_comma_in_file_name = "," in source and os.path.isfile(source)
    if _JOINED_NAMES.match(text) and not has_comma_in_file_name:
        raise ValueError(f"{text!r} names several functions; repeat {flag} for each, or in Python and YAML give a list")


def load_object(reference: str) -> Any:
    """Return what `module:name` or `path/file.py:name` stands for. The working directory is searched first."""
    source, _, attribute_path = (part.strip() for part in reference.rpartition(":"))
    if not source or not all(name.isidentifier() for name in attribute_path.split(".")):
        raise ValueError(f"{reference!r} names no function; write module:function or path/file.py:function")
    if os.getcwd() not in sys.path:  # `python -m` puts it there, and an installed command does not
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()  # a notebook may just have written the file

    found = _import_source(source, reference)
    owner = getattr(found, "__file__", None) or source
    for name in attribute_path.split("."):
        if not hasattr(found, name):
            hints = [f"; did you mean {match}?" for match in get_close_matches(name, dir(found), n=1)]
            raise ValueError(f"{reference}: {owner} has no {name!r}{''.join(hints)}")
        found = getattr(found, name)
        owner = name
    return found


def _import_source(source: str, reference: str) -> ModuleType:
    """Import a module or a file. A file in the working directory comes before a library's module of the same name."""
    file = Path(source if source.endswith(".py") else f"{source}.py").expanduser()
    is_module_name = not source.endswith(".py") and all(name.isidentifier() for name in source.split("."))
    if not is_module_name and not file.is_file():
        raise FileNotFoundError(f"{reference}: the file {file.absolute()} does not exist")
    try:
        return _import_file(file.resolve()) if file.is_file() else importlib.import_module(source)
    except USER_EXCEPTIONS as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}.") and not file.is_file():
            raise ValueError(
                f"{reference}: there is no module {error.name!r} in {os.getcwd()} or among the installed packages"
            ) from None
        raise UserFunctionError(f"importing {source} raised {describe_exception(error)}") from _without_loader(error)


def _import_file(file: Path) -> ModuleType:
    """Import a file once. It gets its own name if that is free, so that a pool of processes can import it too."""
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the files beside it, which must not hide a library's modules
    if file.stem.isidentifier() and _file_of_module(file.stem) == file:
        return importlib.import_module(file.stem)

    name = "twinpass_user_" + hashlib.sha256(os.fsencode(file)).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _file_of_module(name: str) -> Path | None:
    """Return the file that `import name` gives."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    return Path(origin).resolve() if origin else None


def _without_loader(error: BaseException) -> BaseException:
    """Return an exception of an import, with a traceback that begins in the module that was imported."""
    entry = error.__traceback__
    for frame, _ in traceback.walk_tb(entry):
        if frame.f_code.co_name == "<module>" or entry is None:
            break
        entry = entry.tb_next
    return error.with_traceback(entry)
