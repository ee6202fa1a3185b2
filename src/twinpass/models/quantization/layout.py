"""`Layout`: how a weight is to be held, before it has any values."""

from typing import NamedTuple


class Layout(NamedTuple):
    """The arguments of a `QuantizedWeight` that do not depend on its values."""

    format: str  # a key of `FORMATS`
    group_size: int
    has_zeros: bool = False
    rounds_input: bool = False  # on a device with FP8 tensor cores
