"""A model's perplexity on data that `train` can read, which shows what quantising has cost."""

import logging
import math
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import nn

from ..checks import integer
from ..models.batches import IGNORED_LABEL
from ..train.data.packing import DataCursor, PackedRow, pack
from ..train.model_setup import ModelSetup
from ..train.settings import Settings

logger = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 4096  # The CPU dequantises each weight anew in every pass, so passes should be few.


def read_rows(model: str, data: Any, max_tokens: int, **options: Any) -> list[PackedRow]:
    """Return the data's first rows, in which at most `max_tokens` tokens are scored. Log what was read.

    The rows are packed as `train` packs those that it evaluates on, and `options` are its own, such as `seq_len`.
    """
    max_tokens = integer("max_tokens", max_tokens, 1)
    if find_spec("datasets") is None:
        raise ValueError("reading data needs datasets; run pip install datasets")
    settings = Settings(model=model, data=data, out="", steps=1, held_out=0, **options)
    setup = ModelSetup.from_settings(settings, torch.device("cpu"))
    training_data = setup.open_data(settings, run_format=2)
    logger.info("%s", training_data.summary().rpartition("\nHeld out")[0].replace(" learnt", " scored"))
    rows: list[PackedRow] = []
    num_scored = 0
    for row, _ in pack(((DataCursor(), example) for example in training_data.examples()), setup.seq_len):
        if num_scored + row.num_targets > max_tokens:
            logger.info("Only the first %s tokens are scored; --max-tokens sets how many.", f"{max_tokens:,}")
            return rows if num_scored == max_tokens else [*rows, _up_to_target(row, max_tokens - num_scored)]
        rows.append(row)
        num_scored += row.num_targets
    return rows


def _up_to_target(row: PackedRow, count: int) -> PackedRow:
    """Return the shortest start of a row that has `count` targets."""
    targets = np.flatnonzero((row.labels != IGNORED_LABEL) & (row.positions > 0))
    return PackedRow(*(array[: targets[count - 1] + 1] for array in row))


@torch.no_grad()
def perplexity(model: nn.Module, rows: Sequence[PackedRow]) -> float:
    """Return e to the power of the mean loss over the rows' targets, for a model from `load_model`."""
    summed_loss = 0.0
    rows_at_once = max(_TOKENS_AT_ONCE // max(len(row.token_ids) for row in rows), 1)
    for start in range(0, len(rows), rows_at_once):
        batch = PackedRow.concatenate(rows[start : start + rows_at_once])
        token_ids, labels, positions = (torch.from_numpy(array)[None] for array in batch)
        if batch.num_targets:
            summed_loss += batch.num_targets * float(model(token_ids, labels=labels, position_ids=positions).loss)
    mean_loss = summed_loss / sum(row.num_targets for row in rows)
    return math.inf if mean_loss > math.log(torch.finfo(torch.float64).max) else math.exp(mean_loss)
