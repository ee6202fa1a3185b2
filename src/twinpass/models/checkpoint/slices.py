"""The slice of a weight that one rank of a tensor-parallel engine holds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import Factors
from ...ops.quantized import QuantizedWeight
from ...ops.quantized.slicing import take_columns, take_rows

Index = tuple[int | slice, ...]


class WeightSlice(NamedTuple):
    """Some spans along one dimension of a weight, which the rank holds joined in their order."""

    dim: int  # counted from the end: -2 for a matrix's outputs, and -1 for its inputs
    spans: tuple[range, ...]
    transposed: bool = False  # whether the matrix is stored as `[in, out]`, so that its outputs are dimension -1

    def of(self, whole: Tensor) -> Tensor:
        """Return a copy of this slice of a whole weight."""
        return torch.cat([whole.narrow(self.dim, span.start, len(span)) for span in self.spans], self.dim)

    def of_quantized(self, whole: QuantizedWeight) -> QuantizedWeight:
        """Return a copy of this slice of a whole quantised weight, which is never transposed."""
        outputs_dim = -1 if self.transposed else -2
        return take_rows(whole, self.spans) if self.dim == outputs_dim else take_columns(whole, self.spans)

    def shape(self, whole: Sequence[int]) -> list[int]:
        """Return the shape of this slice of a weight whose shape is `whole`."""
        shape = list(whole)
        shape[self.dim] = sum(len(span) for span in self.spans)
        return shape

    def of_adapter(self, whole: Factors) -> Factors:
        """Return the LoRA factors for this slice: B is sliced with the outputs, and A with the inputs."""
        outputs_dim = -1 if self.transposed else -2
        if self.dim == outputs_dim:
            return whole._replace(b=WeightSlice(-2, self.spans).of(whole.b))
        return whole._replace(a=WeightSlice(-1, self.spans).of(whole.a))

    def copies(self, whole_shape: Sequence[int], part: Index) -> Iterator[tuple[Index, Index]]:
        """Yield the copies that bring this slice's share of a stored tensor into the rank's weight.

        The stored tensor is `whole[part]`, such as one expert's gate projection. Each copy is an index into the stored
        tensor and an index into the rank's weight.
        """
        target = [*part, *[slice(None)] * (len(whole_shape) - len(part))]
        source = [slice(None) for index in target if isinstance(index, slice)]
        stored_span = range(whole_shape[self.dim])[target[self.dim]]
        assert isinstance(stored_span, range), "a stored tensor keeps the dimension that is divided"
        span_offset = 0  # where the span begins in the rank's weight
        for span in self.spans:
            start = max(span.start, stored_span.start)
            stop = min(span.stop, stored_span.stop)
            if start < stop:
                source[self.dim] = slice(start - stored_span.start, stop - stored_span.start)
                target[self.dim] = slice(span_offset + start - span.start, span_offset + stop - span.start)
                yield tuple(source), tuple(target)
            span_offset += len(span)
