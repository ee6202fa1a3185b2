"""The adapters of dense projections, as the kernels take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.backend import expect, wide_dtype

NO_ADAPTER = -1  # the slot of a row that takes the base model alone
RANK_MULTIPLE = 16  # The kernels go through a rank in steps of this size.
MAX_PARTS = 4


class DenseLora(NamedTuple):
    """Adapters in numbered slots, for one projection or for up to four parts, such as q, k and v, that share an input.

    A row x in slot s adds `(x @ a_p.T * scales[s, p]) @ b_p.T` to the output of part p. Here `a_p` is that part's r
    rows of `a[s]`, and `b_p` its `widths[p]` rows of `b[s]`. The rank r is a multiple of 16, so a smaller one is padded
    with zeros, which change no bit. The tensors may have gaps between slots, but none within a slot.

    With `slots`, no running kernel may write any of the tensors, because they are read while earlier kernels still run.
    """

    a: Tensor  # [slots, parts * r, K], in the input's dtype
    b: Tensor  # [slots, N, r], likewise
    scales: Tensor  # [slots, parts], in at least fp32
    widths: tuple[int, ...]  # of the parts' outputs, which sum to N
    slots: Tensor | None = None  # int32 [T]: each row's slot, or NO_ADAPTER. Without it, every row is in slot 0.

    @property
    def rank(self) -> int:
        """The rank r of each part."""
        return self.b.shape[2]

    @property
    def gated_width(self) -> int:
        """The width of the gate and of the up projection, which are a part each or the halves of the only part."""
        return sum(self.widths) // 2

    def part(self, index: int) -> "DenseLora":
        """Return the adapters of one part, as views."""
        first_row = index * self.rank
        first_output = sum(self.widths[:index])
        width = self.widths[index]
        return self._replace(
            a=self.a[:, first_row : first_row + self.rank],
            b=self.b[:, first_output : first_output + width],
            scales=self.scales[:, index : index + 1],
            widths=(width,),
        )


def check_lora(lora: DenseLora, x: Tensor, gated: bool) -> None:
    """Raise unless the adapters fit the input `x[T, K]`, and each other."""
    if not isinstance(lora, DenseLora) or x.ndim != 2 or lora.b.ndim != 3:
        raise ValueError("x must be [tokens, features], and lora an ops.DenseLora whose b is [slots, outputs, rank]")
    num_slots, _, rank = lora.b.shape
    parts = len(lora.widths)
    if not (num_slots and rank and rank % RANK_MULTIPLE == 0 and 1 <= parts <= MAX_PARTS):
        raise ValueError(
            f"lora needs a slot, 1 to {MAX_PARTS} parts and a rank that is a multiple of {RANK_MULTIPLE}, and has "
            f"{num_slots}, {parts} and {rank}"
        )
    if gated and lora.widths not in ((2 * lora.gated_width,), (lora.gated_width, lora.gated_width)):
        raise ValueError(
            f"a gated projection's lora needs two parts of one width, or one of even width, not {lora.widths}"
        )
    tokens, in_features = x.shape
    expect("lora.a", lora.a, (num_slots, parts * rank, in_features), x, x.dtype)
    expect("lora.b", lora.b, (num_slots, sum(lora.widths), rank), x, x.dtype)
    expect("lora.scales", lora.scales, (num_slots, parts), x, wide_dtype(x.dtype))
    expect("lora.slots", lora.slots, (tokens,), x, torch.int32)
    has_no_gaps = (
        lora.a.stride()[1:] == (in_features, 1)
        and lora.b.stride()[1:] == (rank, 1)
        and (parts == 1 or lora.scales.stride(1) == 1)
        and (lora.slots is None or lora.slots.is_contiguous())
    )
    if not has_no_gaps:
        raise ValueError("each slot of lora's tensors must be contiguous")
