"""Checks of users' numbers. NaN passes none."""

from numbers import Integral, Real
from typing import Any

GREEDY_BELOW = 1e-6  # a temperature


def integer(name: str, value: Any, low: float = -float("inf"), high: float = float("inf")) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if int(value) > high:
        raise ValueError(f"{name} must be at most {high}, not {value}")
    return int(value)


def real(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not low <= float(value) <= high
        or (above and value == low)
    ):
        span = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be a number {span}, not {value!r}")
    return float(value)
