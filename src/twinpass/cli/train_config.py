"""`--config FILE` of `train` and `rl`: a YAML file whose entries become the defaults of the command's flags."""

import json
import re
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from typer import Context

from ..option_names import advise_on_unknown

_ALIASES = {"config_overrides": "overrides"}  # from a keyword of `train` to the command's parameter
_JSON_MAPPINGS = ("overrides", "chat_template_kwargs")  # whose flags take KEY=JSON
_MAPPINGS = (*_JSON_MAPPINGS, "column")  # whose flags take KEY=VALUE
_EXCLUSIVE_PAIRS = (("steps", "epochs"), ("resume", "overwrite"), ("lora_rank", "adapter"))


class _Entry(NamedTuple):
    """One key at the top level of the file."""

    key: str
    value: Any
    spelling: str | None  # of a value that is no list or mapping, as it was typed
    line: int


def apply_config_file(context: Context, file: Path | None) -> Path | None:
    """Check the file, and make its entries the command's defaults. This runs before the other flags are read."""
    if file is None:
        return None
    flags = {str(option.name): option.opts for option in context.command.params if option.name != "config"}
    names = {flag.lstrip("-").replace("-", "_"): name for name in flags for flag in flags[name]}
    names |= {name: name for name in flags} | _ALIASES

    annotations = get_type_hints(context.command.callback)
    defaults = {}
    seen = set()
    for entry in _read_entries(file):
        key = entry.key
        location = f"{file}, line {entry.line}"
        name = names.get(key.replace("-", "_"))
        if name is None:
            advice = advise_on_unknown(key, names) or "see --help"
            raise ValueError(f"{location}: there is no option {key!r}; {advice}")
        if name in seen:
            raise ValueError(f"{location}: {key} is set twice")
        seen.add(name)
        if entry.value is None:
            continue
        try:
            defaults[name] = _to_option_value(entry, name, annotations[name])
        except (ValueError, TypeError) as error:
            raise ValueError(f"{location}: {key}: {error}") from None
    context.default_map = defaults
    return file


def settle_flags_and_file(context: Context, arguments: dict[str, Any]) -> None:
    """Add the file's keys to those of flags such as `--set`, and let a flag displace an entry that excludes it."""
    defaults = context.default_map or {}
    sources = {name: getattr(context.get_parameter_source(name), "name", None) for name in arguments}
    for name in _MAPPINGS:
        if sources.get(name) == "COMMANDLINE":
            arguments[name] = [*defaults.get(name, ()), *arguments[name]]
    for pair in _EXCLUSIVE_PAIRS:
        for flag, entry in (pair, pair[::-1]):
            if sources[flag] == "COMMANDLINE" and sources[entry] == "DEFAULT_MAP":
                arguments[entry] = next(option.default for option in context.command.params if option.name == entry)


def _read_entries(file: Path) -> list[_Entry]:
    """Return the file's entries, with a key that comes twice listed twice."""
    import yaml

    try:
        text = file.expanduser().read_bytes()
        values = yaml.safe_load(text)
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        for number, line in enumerate(text.splitlines(), 1):
            if ":\N{NO-BREAK SPACE}".encode() in line:  # as in text that was copied from a web page
                reason += f"; line {number} has a no-break space after a colon"
        raise ValueError(f"{file} is not YAML in UTF-8: {reason}") from None
    if values is None:
        return []
    if not isinstance(values, dict):
        raise ValueError(f"{file} must have an option on each line, as in 'lr: 2e-4'")
    entries = []
    for key, node in root.value:
        _refuse_repeated_keys(node, file)
        spelling = node.value if node.id == "scalar" else None
        entries.append(_Entry(str(key.value), values.get(key.value), spelling, line=key.start_mark.line + 1))
    return entries


def _refuse_repeated_keys(node: Any, file: Path) -> None:
    """Raise if a mapping within a YAML node has a key twice, since YAML keeps only the last value."""
    pending = [node]
    visited = set()  # an alias can make a node its own child
    while pending:
        mapping = pending.pop()
        if mapping.id != "mapping" or mapping in visited:
            continue
        visited.add(mapping)
        seen = set()
        for key, child in mapping.value:
            if key.value in seen:
                raise ValueError(f"{file}, line {key.start_mark.line + 1}: {key.value} is set twice")
            seen.add(key.value)
            pending.append(child)


def _to_option_value(entry: _Entry, name: str, annotation: Any) -> Any:
    """Check a value against the type of the command's parameter, and return it as its flag would give it."""
    value = entry.value
    kind = get_args(annotation)[0] if isinstance(annotation, UnionType) else annotation  # without "| None"
    if isinstance(value, dict) and name in _JSON_MAPPINGS:
        return [f"{key}={json.dumps(_with_numbers(item))}" for key, item in value.items()]
    if isinstance(value, dict) and name == "column":
        return [f"{key}={_check_string(item)}" for key, item in value.items()]
    if get_origin(kind) is list:
        check_item = _check_number if get_args(kind) == (float,) else _check_string
        return [check_item(item) for item in (value if isinstance(value, list) else [value])]
    if name == "scale_rewards" and isinstance(value, bool):  # as TRL's configs have it
        return str(value)
    if kind is str:
        return _check_string(value)
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"{value!r} is neither true nor false")
        return value
    spelling = entry.spelling or str(value)  # YAML takes 2e-4 for a string, 010 for 8, and 1:30 for 90
    try:
        return kind(spelling)
    except ValueError:
        raise ValueError(f"{spelling} is not a valid {kind.__name__}") from None


def _check_number(value: Any) -> float:
    """Return an entry of a list of numbers, in which YAML takes 1e-2 for a string."""
    try:
        return float(str(value))
    except ValueError:
        raise ValueError(f"{value} is not a valid float") from None


def _check_string(value: Any) -> str:
    """Refuse what YAML has taken for a number, a date or a truth value, since its spelling is lost."""
    if value is None:
        raise ValueError("a name is missing")
    if isinstance(value, list | dict):
        raise ValueError(f"a name is needed, not a {type(value).__name__}")
    if not isinstance(value, str):
        raise ValueError(f"YAML reads this name as the {type(value).__name__} {value}; put it in quotes")
    return value


def _with_numbers(value: Any) -> Any:
    """Return a config's value with strings such as "1e-6" as the numbers that they are in JSON."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    is_number = isinstance(value, str) and re.fullmatch(r"-?\d+(\.\d*)?[eE][-+]?\d+", value)
    return float(value) if is_number else value
