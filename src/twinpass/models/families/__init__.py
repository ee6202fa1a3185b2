"""The families of models. Nothing outside this folder asks which family it has: it asks the `Family`.

Each module here, `common` aside, is one family, and has a dict `MODEL_TYPES` from the `model_type` of each config that
it runs to its `Family`. The modules are discovered, so a new family is a new file and no entry in a list.
"""

import importlib
import pkgutil

from .common import Config, Family, Wrapper
from .llama import llama  # This rebinds the name from the submodule to the function, which is what users import.
from .rwkv.pth import infer_pth_config

__all__ = ["FAMILIES", "Config", "Family", "all_wrappers", "family_of", "infer_pth_config", "llama"]


def _discover_families() -> dict[str, Family]:
    """Import every family's module, and return the families by `model_type`."""
    families: dict[str, Family] = {}
    for module in pkgutil.iter_modules(__path__):
        if module.name == "common":
            continue
        model_types = importlib.import_module(f".{module.name}", __name__).MODEL_TYPES
        assert not families.keys() & model_types.keys(), f"{module.name} repeats the model_type of another family"
        families |= model_types
    return families


FAMILIES = _discover_families()


def family_of(config: Config) -> Family:
    """Return the family that runs this config."""
    return FAMILIES[config.model_type]


def all_wrappers() -> dict[str, Wrapper]:
    """Return the multimodal wrappers that the families declare, by `model_type`."""
    return {wrapper.model_type: wrapper for family in FAMILIES.values() for wrapper in family.wrappers}
