"""LLM training and inference on fused Triton kernels, each checked against a plain PyTorch twin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import hf, layers, lora, ops, parity, rl, train
    from .engine.llm import LLM
    from .engine.outputs import CompletionOutput, RequestOutput
    from .engine.sampling.params import SamplingParams
    from .models import load_model

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "hf",
    "layers",
    "load_model",
    "lora",
    "ops",
    "parity",
    "rl",
    "train",
]

# The module that defines each public name. The other names in `__all__` are subpackages.
_DEFINING_MODULES = {
    "LLM": ".engine.llm",
    "CompletionOutput": ".engine.outputs",
    "RequestOutput": ".engine.outputs",
    "SamplingParams": ".engine.sampling.params",
    "load_model": ".models",
}


def __getattr__(name: str) -> Any:
    """Import a public name at its first use, so that `twinpass --help` does not wait for torch."""
    if name in _DEFINING_MODULES:
        return getattr(import_module(_DEFINING_MODULES[name], __name__), name)
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
