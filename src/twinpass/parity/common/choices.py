"""Seeing a run's discrete choices, such as a router's top k experts, and making another run repeat them.

Where two scores nearly tie, rounding decides which wins, and all that follows differs by far more than rounding. Two
runs can be compared only if they choose alike. Sorts, argmax and argmin count as top-k choices here.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ops.runtime.choice import announce_choice
from ...ops.runtime.private import torch_function_disabled

# The functions of torch that choose among scores, with the names of their leading positional arguments.
_ARGUMENT_NAMES = {
    "topk": ("input", "k", "dim", "largest"),
    "sort": ("input", "dim", "descending"),
    "argsort": ("input", "dim", "descending"),
    "max": ("input", "dim"),
    "min": ("input", "dim"),
    "argmax": ("input", "dim"),
    "argmin": ("input", "dim"),
}


class ChoiceKey(NamedTuple):
    """Identifies a choice across runs of different code: by its shape, and its place among those of that shape."""

    shape: tuple[int, ...]  # (rows, options, k)
    occurrence: int


class TopKChoice(NamedTuple):
    """One choice of k options in each row."""

    scores: Tensor  # [rows, options], negated where the smallest win
    indices: Tensor  # [rows, k]


# Sees a choice, and returns the indices [rows, k] that the run should go on with, or None to leave them.
ChoiceHook = Callable[[ChoiceKey, TopKChoice], Tensor | None]


class TopKMode(TorchFunctionMode):
    """While active, passes every choice among floating scores to a hook, which may impose other indices.

    It sees torch's own functions, and the kernels that report their choice through `announce_choice`.
    """

    def __init__(self, hook: ChoiceHook) -> None:
        super().__init__()
        self._hook = hook
        self._occurrences: Counter[tuple[int, ...]] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "topk" and "sorted" in kwargs:  # Any order would do, and two runs must have the same.
            kwargs = kwargs | {"sorted": True}
        result = func(*args, **kwargs)
        if func is announce_choice:
            return self._on_kernel_choice(scores=args[0], indices=result)
        # `max` and `min` return indices only when they are given a dimension.
        if name in _ARGUMENT_NAMES and (isinstance(result, tuple) or name.startswith("arg")):
            arguments = dict(zip(_ARGUMENT_NAMES[name], args, strict=False)) | kwargs
            return self._on_torch_choice(name, arguments, result)
        return result

    def _on_kernel_choice(self, scores: Tensor | Callable[[], Tensor], indices: Tensor) -> Tensor:
        """Return the indices to go on with. A kernel that never stores its scores gives a function that makes them."""
        with torch_function_disabled():
            scores = scores() if callable(scores) else scores
        if indices.numel() == 0:
            return indices
        imposed = self._call_hook(scores, indices, largest=True)
        return indices if imposed is None else imposed

    def _on_torch_choice(self, name: str, arguments: dict[str, Any], result: Any) -> Any:
        """Return what torch's function `name` should return: `result`, or its like with the hook's indices.

        `result` is either the indices or a tuple of values and indices.
        """
        scores = arguments["input"]
        indices = result[1] if isinstance(result, tuple) else result
        default_dim = None if name in ("argmax", "argmin") else -1
        dim = arguments.get("dim", arguments.get("axis", default_dim))
        if dim is None or not scores.is_floating_point() or scores.ndim == 0 or indices.numel() == 0:
            return result
        default_largest = name in ("topk", "max", "argmax")
        largest = arguments.get("largest", arguments.get("descending", default_largest))

        indices_with_dim = indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)
        imposed = self._call_hook(scores.movedim(dim, -1), indices_with_dim.movedim(dim, -1), largest=largest)
        if imposed is None:
            return result
        imposed = imposed.movedim(-1, dim)
        new_indices = imposed.reshape(indices.shape).clone()
        if not isinstance(result, tuple):
            return new_indices
        new_values = scores.gather(dim, imposed).reshape(indices.shape)
        return type(result)((new_values, new_indices))

    def _call_hook(self, scores: Tensor, indices: Tensor, *, largest: bool) -> Tensor | None:
        """Show the hook `scores[..., options]` and `indices[..., k]`, and return its indices `[..., k]`, if any."""
        with torch_function_disabled():
            sign = 1 if largest else -1
            score_rows = scores.detach().reshape(-1, scores.shape[-1]) * sign
            index_rows = indices.reshape(len(score_rows), -1).clone()
            shape = (*score_rows.shape, indices.shape[-1])
            self._occurrences[shape] += 1
            imposed = self._hook(ChoiceKey(shape, self._occurrences[shape]), TopKChoice(score_rows, index_rows))
            return None if imposed is None else imposed.to(indices.device).reshape(indices.shape)
