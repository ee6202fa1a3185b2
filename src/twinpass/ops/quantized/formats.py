"""What the codes of a quantised weight mean, and how they lie in memory.

Codes of 8 bits are bytes in the order of their columns. Codes of 4 bits are packed into int32 words, in the order in
which a tensor core's threads want them: a chunk of 32 columns takes four words, and word c holds the columns
`8 * j + 2 * c + h` in its nibbles `j + 4 * h`. So `(word >> 4 * j) & 0x000F000F` is a pair of neighbouring columns.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_COLUMNS = 32
CHUNK_WORDS = 4
FP8_MAX = 448.0

# The levels of QLoRA's NormalFloat, which are quantiles of a normal distribution.
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
FP4_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class CodeFormat(NamedTuple):
    """One way to read a code as a number."""

    bits: int
    default_zero: int | None = None  # of an integer format: the code that means 0 if the weight has no zero points
    levels: tuple[float, ...] | None = None  # of a format that is a table: the value of each code


FORMATS = {
    "fp8": CodeFormat(bits=8),  # e4m3
    "int8": CodeFormat(bits=8, default_zero=128),
    "int4": CodeFormat(bits=4, default_zero=8),
    "nf4": CodeFormat(bits=4, levels=NF4_LEVELS),
    "fp4": CodeFormat(bits=4, levels=FP4_LEVELS),  # e2m1
}


def packed_width(columns: int, bits: int) -> int:
    """Return how many elements a row of this many codes takes in memory."""
    return columns if bits == 8 else -(-columns // CHUNK_COLUMNS) * CHUNK_WORDS


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Return uint8 `codes[..., K]`, one for each column, as they lie in memory."""
    if bits == 8:
        return codes.contiguous()
    padded = F.pad(codes, (0, -codes.shape[-1] % CHUNK_COLUMNS))
    pairs = padded.to(torch.int16).contiguous().view(torch.int32).unflatten(-1, (-1, 4, CHUNK_WORDS))
    words = pairs[..., 0, :] | pairs[..., 1, :] << 4 | pairs[..., 2, :] << 8 | pairs[..., 3, :] << 12
    return words.flatten(-2)


def unpack_codes(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Undo `pack_codes`, and return uint8 `[..., columns]`."""
    if bits == 8:
        return packed
    words = packed.unflatten(-1, (-1, CHUNK_WORDS))
    pairs = torch.stack([words >> shift & 0x000F000F for shift in (0, 4, 8, 12)], -2)
    return pairs.flatten(-3).contiguous().view(torch.int16)[..., :columns].to(torch.uint8)


def scale_values(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a weight's scales as floats. A scale that is a byte s means `2 ** (s - 127)`."""
    if scales.dtype == torch.uint8:
        return scales.view(torch.float8_e8m0fnu).float().to(dtype)
    return scales.to(dtype)
