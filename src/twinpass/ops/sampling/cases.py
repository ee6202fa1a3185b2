"""The inputs on which the sampling kernels are checked and compiled."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ..runtime.cases import Case, TensorMaker, meta_tensor

_QWEN_VOCAB_SIZE = 151_936
# The temperature, top-k, top-p and min-p of each row that is checked.
_ROW_SETTINGS = [
    (1, 0, 1, 0),
    (0.6, 20, 0.95, 0),
    (1, 0, 0.5, 0),
    (0.7, 0, 1, 0.1),
    (1.5, 50, 0.8, 0.02),
    (0, 0, 1, 0),
]


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield the calls in which `twinpass check` compares the kernels with their twins."""
    temperature, top_k, top_p, min_p = torch.tensor(_ROW_SETTINGS, device=new.device).T
    rows = len(_ROW_SETTINGS)
    vocab_size = new.size(real=_QWEN_VOCAB_SIZE, small=2500)
    histories = 4
    logits = new(rows, vocab_size, std=3)
    keys = new.integers(2**31, rows, 2)
    seen = new.integers(6, histories, vocab_size)
    penalties = new(rows, 3, dtype=torch.float32).abs() + 0.5
    slots = new.integers(histories + 1, rows) - 1  # A slot of -1 means that the row has no history.

    def kept_tokens(logits: Tensor, backend: str) -> Tensor:
        """Return which logits pass the threshold, since different thresholds can keep the same ones."""
        threshold = ops.cutoff(logits, temperature, top_k.int(), top_p, min_p, backend=backend)
        return logits.double() >= threshold[:, None]

    yield Case("penalize", partial(ops.penalize, seen=seen, slots=slots, penalties=penalties), [logits], grad=False)
    yield Case("cutoff", kept_tokens, [logits], grad=False)
    yield Case("sample", partial(ops.sample, temperature=temperature, keys=keys), [logits], grad=False)


def launch_at_real_shapes() -> None:
    """Launch every kernel at the shapes of real models, so that a machine without a GPU can compile it."""
    _launch_sampling(rows=256)


def launch_at_other_lengths() -> None:
    """Launch every kernel with another number of rows, which must compile nothing new."""
    _launch_sampling(rows=3)


def _launch_sampling(rows: int) -> None:
    """Sample from logits in the model's dtype, and from penalised ones, which are fp32."""
    temperature = top_p = min_p = meta_tensor(rows, dtype=torch.float32)
    top_k = slots = meta_tensor(rows, dtype=torch.int32)
    keys = meta_tensor(rows, 2, dtype=torch.int32)
    seen = meta_tensor(rows, _QWEN_VOCAB_SIZE, dtype=torch.int32)
    penalties = meta_tensor(rows, 3, dtype=torch.float32)
    model_logits = meta_tensor(rows, _QWEN_VOCAB_SIZE)
    penalised_logits = ops.penalize(model_logits, seen, slots, penalties, backend="triton")
    for logits in (model_logits, penalised_logits):
        threshold = ops.cutoff(logits, temperature, top_k, top_p, min_p, backend="triton")
        ops.sample(logits, temperature, keys, threshold, backend="triton")
