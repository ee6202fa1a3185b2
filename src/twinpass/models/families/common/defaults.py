"""A family's defaults, read from transformers' config class."""

from collections import UserDict
from functools import cached_property
from typing import Any

Config = Any  # a transformers PreTrainedConfig; transformers is imported on first use
Entries = dict[str, Any]  # a config's entries by name, as in `config.json`

# The first two change nothing that twinpass computes. The class derives the other two where a file leaves them out.
_NOT_DEFAULTS = ("use_cache", "pretraining_tp", "layer_types", "rope_parameters")


class TransformersDefaults(UserDict[str, Any]):
    """The defaults of transformers' config class for a model type, with `extra` entries added or replaced.

    They are read on first use, so that a program imports only the class of the model that it loads. `|` is a use, and
    gives a plain dict, so a family's own file passes `extra` instead.
    """

    def __init__(self, model_type: str, **extra: Any) -> None:
        self._model_type = model_type
        self._extra = extra

    @cached_property
    def data(self) -> Entries:  # type: ignore[override]
        """The dict on which `UserDict`'s methods work."""
        from ...config_class import GenericConfig, class_defaults, find_config_class

        config_class = find_config_class(self._model_type)
        if config_class is GenericConfig:
            raise ValueError(f"transformers has no model_type {self._model_type!r}; give the defaults as a dict")
        defaults = {name: value for name, value in class_defaults(config_class).items() if name not in _NOT_DEFAULTS}
        return defaults | self._extra

    def __or__(self, other: Any) -> Any:
        return self.data | dict(other)

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.data

    def copy(self) -> Any:
        """Return the defaults as a plain dict."""
        return dict(self.data)
