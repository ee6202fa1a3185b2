"""The slice of a weight that one rank of a tensor-parallel engine holds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import Factors

Index = tuple[int | slice, ...]


class WeightSlice(NamedTuple):
    dim: int  # counted from the end: -2 for a matrix's outputs, and -1 for its inputs
    spans: tuple[range, ...]

    def of(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(self.dim, span.start, len(span)) for span in self.spans], self.dim)

    def shape(self, whole: Sequence[int]) -> list[int]:
        shape = list(whole)
        shape[self.dim] = sum(map(len, self.spans))
        return shape

    def of_adapter(self, whole: Factors) -> Factors:
        return whole._replace(b=self.of(whole.b)) if self.dim == -2 else whole._replace(a=self.of(whole.a))

    def routes(self, whole: Sequence[int], part: Index) -> Iterator[tuple[Index, Index]]:
        """For a stored tensor that is `part` of the whole weight: what to read of it, and where that goes."""
        target, at = [*part, *[slice(None)] * (len(whole) - len(part))], 0
        source = [slice(None) for index in target if isinstance(index, slice)]
        stored = range(whole[self.dim])[target[self.dim]]
        assert isinstance(stored, range)
        for span in self.spans:
            low, high = max(span.start, stored.start), min(span.stop, stored.stop)
            if low < high:
                source[self.dim] = slice(low - stored.start, high - stored.start)
                target[self.dim] = slice(at + low - span.start, at + high - span.start)
                yield tuple(source), tuple(target)
            at += len(span)
