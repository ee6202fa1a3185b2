"""The inputs on which the token shift's kernels are checked, and the shapes at which they are compiled."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..runtime.cases import Case, TensorMaker, meta_tensor
from ..wkv7.batch import StateBatch
from . import MAX_MIXES, token_shift

# Those of RWKV-7 0.1B.
_HEADS = 12
_HEAD_SIZE = 64


def check_cases(new: TensorMaker) -> Iterator[Case]:
    """Yield two packed sequences with six mixes."""
    tokens = new.size(1000, 5)
    heads = new.size(_HEADS, 2)
    channels = heads * new.size(_HEAD_SIZE, 16)
    batch = StateBatch.whole([2, tokens - 2], heads, new.dtype.itemsize, new.device)

    def shift(h: Tensor, *mixes: Tensor, backend: str) -> Sequence[Tensor]:
        return token_shift(h, mixes, batch, backend=backend)

    yield Case("token_shift", shift, [new(tokens, channels), *(new(channels) for _ in range(MAX_MIXES))])


def launch_at_real_shapes() -> None:
    """Launch a training step and an engine's step."""
    _launch(tokens=32768, train=True)
    _launch(tokens=1000, train=False)


def launch_at_other_lengths() -> None:
    """Launch both steps with other token counts."""
    _launch(tokens=1001, train=True)
    _launch(tokens=37, train=False)


def _launch(tokens: int, train: bool) -> None:
    """Shift two sequences: forward and backward, or else on state slots."""
    channels = _HEADS * _HEAD_SIZE
    h = meta_tensor(tokens, channels).requires_grad_(train)
    mixes = [meta_tensor(channels) for _ in range(MAX_MIXES)]
    states = None if train else meta_tensor(3, channels)
    by_head = h.view(tokens, _HEADS, _HEAD_SIZE)
    batch = StateBatch.build(by_head, counts=[1, tokens - 1], slots=[2, 0], fresh=[False, True])
    outputs = token_shift(h, mixes, batch, states, backend="triton")
    if train:
        outputs[0].sum().backward()
