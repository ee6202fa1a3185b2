"""Computing logits for a piece of the rows at a time, so that their memory does not grow with the batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..runtime.backend import ceil_div

LOGITS_AT_ONCE = 1 << 26  # elements, which is 441 rows of Qwen's vocabulary
_MATMUL_TILE_ROWS = 256
_MIN_FROZEN_PIECE_ROWS = 512  # with fewer, reading the head would take about as long as multiplying by it


def rows_at_once(vocab_size: int, kernels: bool = False) -> int:
    """Return how many rows of logits make a piece. It is whole tiles of the matmul, if there is room for one.

    The `kernels` make no fp32 copies of the logits, so they take four times as many rows as the twin.
    """
    rows = max(1, LOGITS_AT_ONCE // vocab_size)
    if kernels:
        rows *= 4
    if rows < _MATMUL_TILE_ROWS:
        return rows
    return rows // _MATMUL_TILE_ROWS * _MATMUL_TILE_ROWS


def rows_for_frozen_head(tokens: int, vocab_size: int) -> int:
    """Return the kernels' rows in a piece if the head gets no gradient, which would be summed once for each piece.

    A piece is about a quarter of the tokens, so that in a short batch the logits do not outweigh all other activations.
    """
    quarter = ceil_div(tokens, 4 * _MATMUL_TILE_ROWS) * _MATMUL_TILE_ROWS
    return min(max(quarter, _MIN_FROZEN_PIECE_ROWS), rows_at_once(vocab_size, kernels=True))


def in_pieces(score: Callable[..., Tensor], rows: int, *tensors: Tensor) -> Tensor:
    """Return `score(*tensors)`, calling it on `rows` rows of each tensor `[T, ...]` at a time.

    If there are several pieces, none keeps its activations: the backward pass scores each of them again.
    """
    if len(tensors[0]) <= rows:
        return score(*tensors)
    pieces = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    return torch.cat([checkpoint(score, *piece, use_reentrant=False) for piece in pieces])
