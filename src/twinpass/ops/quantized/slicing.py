"""Copying some rows or columns of a quantised weight without loss, as a rank of a tensor-parallel engine needs.

Each function takes a matrix `[N, K]` or experts `[E, N, K]`, and joins the spans in the order in which they are given.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import CHUNK_COLUMNS, FORMATS, pack_codes, packed_width
from .weight import QuantizedWeight

FP8_PRODUCT_DEPTH = 32  # the columns that a tensor core's FP8 instruction sums, all under one scale


def take_rows(weight: QuantizedWeight, spans: Sequence[range]) -> QuantizedWeight:
    """Return a copy of the rows in these spans."""
    _check_spans(spans, weight.shape[-2], "rows")
    return weight.map_rows(lambda tensor: torch.cat([tensor[..., span.start : span.stop, :] for span in spans], -2))


def take_columns(weight: QuantizedWeight, spans: Sequence[range]) -> QuantizedWeight:
    """Return a copy of the weights of the input features in these spans.

    Where a span cuts a group, the copy has smaller groups, which repeat the scales. If they are too small for FP8
    tensor cores, it no longer rounds its input.
    """
    _check_spans(spans, weight.in_features, "columns")
    features = torch.cat([torch.arange(span.start, span.stop) for span in spans])
    if weight.input_order is not None:
        return _take_reordered_columns(weight, features.to(weight.device))
    source_groups = features // weight.group_size
    group_starts = source_groups.diff().nonzero().flatten() + 1
    group_size = math.gcd(*group_starts.tolist()) or len(features)
    source_groups = source_groups[::group_size].to(weight.device)
    suits_tensor_cores = group_size in (weight.group_size, len(features)) or group_size % FP8_PRODUCT_DEPTH == 0
    return weight.replace(
        codes=_take_codes(weight, spans),
        scales=weight.scales[..., source_groups].contiguous(),
        zeros=None if weight.zeros is None else weight.zeros[..., source_groups].contiguous(),
        in_features=len(features),
        group_size=group_size,
        rounds_input=weight.rounds_input and suits_tensor_cores,
    )


def _check_spans(spans: Sequence[range], length: int, what: str) -> None:
    are_within = all(span.step == 1 and 0 <= span.start < span.stop <= length for span in spans)
    if not spans or not are_within or len({index for span in spans for index in span}) < sum(map(len, spans)):
        raise ValueError(f"{list(spans)} are not separate spans of a weight's {length} {what}")


def _take_codes(weight: QuantizedWeight, spans: Sequence[range]) -> Tensor:
    """Return the packed codes of these spans. Whole chunks are copied as they lie."""
    bits = weight.bits
    if bits == 8 or all(span.start % CHUNK_COLUMNS == 0 and span.stop % CHUNK_COLUMNS == 0 for span in spans):
        parts = [weight.codes[..., packed_width(span.start, bits) : packed_width(span.stop, bits)] for span in spans]
        return torch.cat(parts, -1)
    if weight.ndim == 3:  # Unpacked codes are several times as large, so the experts go one at a time.
        return torch.stack([_take_codes(weight.expert(number), spans) for number in range(len(weight))])
    codes = weight.unpacked_codes()
    return pack_codes(torch.cat([codes[:, span.start : span.stop] for span in spans], -1), bits)


class _KeptColumns(NamedTuple):
    """The stored columns of one matrix that multiply the wanted features."""

    columns: Tensor  # [kept], ascending
    features: Tensor  # [kept], counted among the wanted ones
    group_counts: Tensor  # [groups], how many of them each of the matrix's groups has

    def count_groups(self, group_size: int) -> int:
        """Return how many groups of this size hold them, when no group mixes two of the matrix's."""
        return int(self.groups_for_each(group_size).sum())

    def groups_for_each(self, group_size: int) -> Tensor:
        """Return how many groups of this size each of the matrix's groups turns into."""
        return (self.group_counts + group_size - 1) // group_size


def _take_reordered_columns(weight: QuantizedWeight, features: Tensor) -> QuantizedWeight:
    """Compute `take_columns` for a weight with an input order, of whose groups each has some of the features.

    What is left of a group is filled up with columns of zeros, to whole groups of the size that wastes least memory.
    """
    matrices = [weight] if weight.ndim == 2 else [weight.expert(number) for number in range(len(weight))]
    kept_of_each = [_kept_columns(matrix, features) for matrix in matrices]

    def count_groups(group_size: int) -> int:
        return max(kept.count_groups(group_size) for kept in kept_of_each)

    group_bytes = weight.scales.itemsize + (weight.zeros is not None)
    group_sizes = [weight.group_size, *(size for size in (128, 64, 32) if size < weight.group_size)]
    group_size = min(group_sizes, key=lambda size: count_groups(size) * (size * weight.bits / 8 + group_bytes))
    num_groups = count_groups(group_size)
    parts = [_regroup(*pair, group_size, num_groups) for pair in zip(matrices, kept_of_each, strict=True)]
    tensors = {name: torch.stack([part[name] for part in parts]) for name in parts[0]} if weight.ndim == 3 else parts[0]
    return weight.replace(**tensors, in_features=len(features), group_size=group_size)


def _kept_columns(matrix: QuantizedWeight, features: Tensor) -> _KeptColumns:
    assert matrix.input_order is not None
    place_of_feature = features.new_full((matrix.in_features,), -1)
    place_of_feature[features] = torch.arange(len(features), device=features.device)
    places = place_of_feature[matrix.input_order]
    columns = (places >= 0).nonzero().flatten()
    group_counts = (columns // matrix.group_size).bincount(minlength=matrix.scales.shape[-1])
    return _KeptColumns(columns, places[columns], group_counts)


def _regroup(matrix: QuantizedWeight, kept: _KeptColumns, group_size: int, num_groups: int) -> dict[str, Tensor]:
    """Return the tensors, by name, of a weight that has the kept columns in `num_groups` groups of this size."""
    groups_for_each = kept.groups_for_each(group_size)
    source_groups = torch.repeat_interleave(groups_for_each)
    source_groups = F.pad(source_groups, (0, num_groups - len(source_groups)))
    # A kept column moves right by the fillers of all groups before its own.
    fillers = groups_for_each * group_size - kept.group_counts
    fillers_before = (fillers.cumsum(0) - fillers)[kept.columns // matrix.group_size]
    targets = torch.arange(len(kept.columns), device=matrix.device) + fillers_before

    tensors = {"scales": matrix.scales[:, source_groups].contiguous()}
    if matrix.zeros is None:
        zero = FORMATS[matrix.format].default_zero
        assert zero is not None
        codes = torch.full((len(matrix), num_groups * group_size), zero, dtype=torch.uint8, device=matrix.device)
    else:
        tensors["zeros"] = matrix.zeros[:, source_groups].contiguous()
        codes = tensors["zeros"].repeat_interleave(group_size, 1)
    codes[:, targets] = matrix.unpacked_codes()[:, kept.columns]
    input_order = torch.zeros(num_groups * group_size, dtype=torch.int32, device=matrix.device)
    input_order[targets] = kept.features.int()
    return tensors | {"codes": pack_codes(codes, matrix.bits), "input_order": input_order}
