"""What the integer formats share: words of codes, zero points, and the activation order."""

import torch
from torch import Tensor

from ...ops.quantized import QuantizedWeight
from ...ops.runtime.backend import ceil_div


def words_for(count: int, bits: int) -> int:
    """Return how many int32 words hold this many codes."""
    return ceil_div(count * bits, 32)


def unpack_lowest_first(words: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` codes in each row of `words`, as uint8. A word's lowest bits hold its first code."""
    codes = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    return codes[..., :count]


def zero_points(weight: QuantizedWeight) -> Tensor:
    """Return the uint8 zero points of an integer weight, one for each scale, also if it leaves them implied."""
    if weight.zeros is not None:
        return weight.zeros
    return torch.full_like(weight.scales, 2 ** (weight.bits - 1), dtype=torch.uint8)


def expect_symmetric(zeros: Tensor, bits: int, role: str) -> None:
    """Raise unless every zero point is the middle code."""
    if (zeros != 2 ** (bits - 1)).any():
        raise ValueError(f"the config says that it is symmetric, and its {role} has other zero points")


def is_in_order(column_groups: Tensor, group_size: int) -> bool:
    """Return whether a `g_idx` only says that each group is the next `group_size` columns."""
    in_order = torch.arange(len(column_groups), device=column_groups.device) // group_size
    return torch.equal(column_groups.long(), in_order)


def integer_weight(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, *, bits: int, group_size: int, column_groups: Tensor | None
) -> QuantizedWeight:
    """Make a weight of uint8 `codes[N, K]`, and of scales and zero points `[N, groups]`.

    `column_groups[K]` is a file's `g_idx`, the group of each column. The columns are then stored group by group.
    """
    in_features = codes.shape[1]
    input_order = None
    if column_groups is not None:
        group_sizes = _count_columns(column_groups, scales.shape[1], group_size)
        input_order = column_groups.argsort(stable=True)
        codes = codes[:, input_order]
        if (group_sizes[:-1] != group_size).any():
            group_size *= ceil_div(int(group_sizes.max()), group_size)
            zero_codes = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8) if zeros is None else zeros
            codes, input_order = _fill_groups(codes, input_order, zero_codes, group_sizes, group_size)
    return QuantizedWeight.from_codes(
        f"int{bits}",
        codes,
        scales,
        in_features=in_features,
        group_size=group_size,
        dtype=torch.float32,
        zeros=None if zeros is None else zeros.contiguous(),
        input_order=None if input_order is None else input_order.int(),
    )


def _count_columns(column_groups: Tensor, num_groups: int, group_size: int) -> Tensor:
    """Return how many columns each group has. Raise if those cannot be the groups that the config describes."""
    lowest, highest = (int(extreme) for extreme in column_groups.aminmax())
    if lowest < 0 or highest >= num_groups:
        raise ValueError(f"its g_idx runs from {lowest} to {highest}, and it has the groups 0 to {num_groups - 1}")
    group_sizes = column_groups.bincount(minlength=num_groups)
    if not group_sizes.all() or group_sizes.max() > 2 * group_size:
        raise ValueError(
            f"its g_idx gives groups {int(group_sizes.min())} to {int(group_sizes.max())} columns, "
            f"and the config's group_size is {group_size}"
        )
    return group_sizes


def _fill_groups(
    codes: Tensor, input_order: Tensor, zero_codes: Tensor, group_sizes: Tensor, group_size: int
) -> tuple[Tensor, Tensor]:
    """Return sorted codes and their order with each group filled up to `group_size` by columns that mean 0."""
    is_real = (torch.arange(group_size, device=codes.device) < group_sizes[:, None]).flatten()
    filled_codes = zero_codes.repeat_interleave(group_size, 1)
    filled_codes[:, is_real] = codes
    filled_order = input_order.new_zeros(len(is_real))
    filled_order[is_real] = input_order
    return filled_codes, filled_order
