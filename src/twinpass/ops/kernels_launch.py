"""What the author of a kernel outside this package needs in order to launch it as ours are launched."""

from .runtime.launch import join, launch

__all__ = ["join", "launch"]
