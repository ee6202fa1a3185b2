"""Checking a user's list of token ids."""

from typing import Any

import numpy as np


def check_token_ids(ids: Any, vocab_size: int, name: str) -> list[int]:
    """Return a list, array or tensor of ids as a new list, if it is not empty and lies inside the vocabulary.

    `name` is what the error messages call it.
    """
    try:
        array = np.asarray(ids.tolist() if hasattr(ids, "tolist") else ids)
    except ValueError:  # ragged lists, which are refused below
        array = np.asarray(None)
    if array.shape == (0,):
        raise ValueError(f"{name} is empty; give at least one token")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be a flat list of integer token ids")
    outside = array[(array < 0) | (array >= vocab_size)]
    if len(outside):
        raise ValueError(f"{name} holds id {outside[0]}, outside the vocabulary of {vocab_size}")
    return array.tolist()
