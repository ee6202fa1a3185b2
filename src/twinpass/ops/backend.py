"""What the author of an op outside this package needs in order to choose a back end and to write a twin."""

from .runtime.backend import use_triton, wide

__all__ = ["use_triton", "wide"]
