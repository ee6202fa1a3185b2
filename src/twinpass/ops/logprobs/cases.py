"""The inputs on which the log-probability kernels are checked and compiled."""

from collections.abc import Iterator
from functools import partial

import torch

from ... import ops
from ..runtime.cases import Case, TensorMaker, meta_tensor

_QWEN_VOCAB_SIZE = 151_936


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield the calls in which `twinpass check` compares the kernels with their twins."""
    tokens = new.size(real=100, small=3)
    vocab_size = new.size(real=_QWEN_VOCAB_SIZE, small=2500)
    logits = new(tokens, vocab_size, std=3)
    yield Case("logprobs", ops.logprobs, [logits, new.integers(vocab_size, tokens)])
    hidden = new(tokens, 64)
    weight = new(vocab_size, 64, std=0.3)
    yield Case("head_loss", ops.head_loss, [hidden, weight, new.integers(vocab_size, tokens)])
    capped_loss = partial(ops.head_loss, softcap=3.0)
    yield Case("head_loss with a soft cap", capped_loss, [hidden, weight, new.integers(vocab_size, tokens)])
    yield Case("logprobs_and_entropy", ops.logprobs_and_entropy, [logits, new.integers(vocab_size, tokens)])


def launch_at_real_shapes() -> None:
    """Launch every kernel at the shapes of real models, so that a machine without a GPU can compile it."""
    _launch_logprobs(tokens=1024)


def launch_at_other_lengths() -> None:
    """Launch every kernel with another number of tokens, which must compile nothing new."""
    _launch_logprobs(tokens=37)


def _launch_logprobs(tokens: int) -> None:
    logits = meta_tensor(tokens, _QWEN_VOCAB_SIZE).requires_grad_()
    ids = meta_tensor(tokens, dtype=torch.int64)
    ops.logprobs(logits, ids, backend="triton").sum().backward()
    ops.logprobs_and_entropy(logits, ids, meta_tensor(tokens, dtype=torch.float32), backend="triton")
    gemma_2_head = meta_tensor(256_000, 2304)
    ops.head_loss(meta_tensor(tokens, 2304).requires_grad_(), gemma_2_head, ids, softcap=30.0, backend="triton")
