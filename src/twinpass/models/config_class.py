"""transformers' config classes: finding the one for a model type, reading its defaults, and making an instance.

Importing this module imports transformers, so other modules import it inside the functions that need it.
"""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers import PreTrainedConfig

_IMPORT_LOCK = threading.RLock()
# The base class reads these two while it brings the spellings of RoPE to one, whether or not a class declares them.
_ROPE_ENTRIES = ("rope_parameters", "max_position_embeddings")


class GenericConfig(PreTrainedConfig):
    """The config of a model type that transformers lacks. Every entry becomes an attribute, `model_type` too."""

    rope_parameters: dict[str, Any] | None = None
    max_position_embeddings: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the entries, with this config's `model_type` in place of the class's."""
        return super().to_dict() | {"model_type": self.model_type}


@functools.cache
def find_config_class(model_type: str) -> type[PreTrainedConfig]:
    """Return transformers' own class for a model type, or `GenericConfig` if it has none.

    Classes that other packages have registered with `AutoConfig` do not count, so that what a model loads as does not
    depend on what else has been imported.
    """
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    if model_type not in CONFIG_MAPPING_NAMES:
        return GenericConfig
    with _docstrings_deferred():
        config_class = getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
    return config_class if config_class.model_type == model_type else GenericConfig


def class_defaults(config_class: type[PreTrainedConfig]) -> dict[str, Any]:
    """Return the default of each entry that the class declares, less those that every config has, such as `dtype`."""
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return {field.name: _default(field) for field in dataclasses.fields(config_class) if field.name not in inherited}


def instantiate(config_class: type[PreTrainedConfig], entries: dict[str, Any]) -> PreTrainedConfig:
    """Make a config from entries that a family has checked.

    The class's `__post_init__` runs, so it derives what it always does, but its strict validation does not. That
    refuses configs that twinpass runs: an int for a float, or heads that do not divide the hidden size. An entry that
    is not given is read from the class, and so stays out of `to_dict()` and of saved files.
    """
    if config_class is GenericConfig:
        return GenericConfig(**entries)
    config = object.__new__(config_class)
    undeclared = dict(entries)
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    # `@strict` looks up its validators through the instance. Those of the entries that every config has still apply.
    config.__validators__ = getattr(PreTrainedConfig, "__validators__", {})
    for field in dataclasses.fields(config_class):
        if field.name in undeclared:
            setattr(config, field.name, undeclared.pop(field.name))
        elif field.name in inherited or not hasattr(config, field.name):
            setattr(config, field.name, _default(field))
    for name in _ROPE_ENTRIES:
        if name in undeclared:
            setattr(config, name, undeclared.pop(name))
    config.__post_init__(**undeclared)
    del config.__validators__
    return config


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


class _DeferredDocstring:
    """Stands as a class's `__doc__` until that is first read, and then has transformers write the real one."""

    def __init__(self, config_class: type, write_docstring: Callable[[], Any]) -> None:
        self._config_class = config_class
        self._handwritten = config_class.__doc__
        self._write_docstring = write_docstring

    def __get__(self, instance: Any, owner: type | None = None) -> str | None:
        self._config_class.__doc__ = self._handwritten  # transformers builds on it
        self._write_docstring()
        return self._config_class.__doc__


@contextmanager
def _docstrings_deferred() -> Iterator[None]:
    """Make the config classes that this thread imports write their docstrings only when those are read.

    To name a model class in a docstring, transformers' `@auto_docstring` imports its tables of models, and in some
    versions torch's compiler with them, which adds a third to the start-up time. The decorator looks its helper up on
    each use, so nothing keeps our stand-in afterwards. If the helper is not there, the import is only slower.
    """
    docstrings: Any = sys.modules.get("transformers.utils.auto_docstring")
    if not hasattr(docstrings, "auto_class_docstring"):
        yield
        return
    with _IMPORT_LOCK:
        write_docstring = docstrings.auto_class_docstring
        importing_thread = threading.get_ident()

        def defer(cls: type, *args: Any, **kwargs: Any) -> type:
            if threading.get_ident() != importing_thread or not issubclass(cls, PreTrainedConfig):
                return write_docstring(cls, *args, **kwargs)
            deferred: Any = _DeferredDocstring(cls, functools.partial(write_docstring, cls, *args, **kwargs))
            cls.__doc__ = deferred
            return cls

        docstrings.auto_class_docstring = defer
        try:
            yield
        finally:
            docstrings.auto_class_docstring = write_docstring
