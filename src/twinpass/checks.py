"""Checks of the values that users give. NaN, True and False are no numbers to them."""

import math
from numbers import Integral, Real
from typing import Any, get_args

GREEDY_BELOW = 1e-6  # a temperature below this counts as 0


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Return `value` as an int, or raise `ValueError` with its name unless it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if int(value) > high:
        raise ValueError(f"{name} must be at most {high}, not {value}")
    return int(value)


def real(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """Return `value` as a float, or raise `ValueError` with its name unless it is a number from `low` to `high`.

    With `above`, `low` itself is refused too.
    """
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    is_in_range = is_number and low <= float(value) <= high
    if not is_in_range or (above and value == low):
        allowed = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a number {allowed}, not {value!r}")
    return float(value)


def choice(name: str, value: Any, choices: Any) -> None:
    """Raise `ValueError` with the setting's name unless its value is one of those of the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
