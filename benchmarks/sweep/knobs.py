"""What the sweep tries. A knob gives candidate changes to the best rules so far."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from twinpass.ops.attention import sizes as attention
from twinpass.ops.matmul import sizes as matmul
from twinpass.ops.runtime.backend import ceil_div, next_pow2

from ..models import QWEN3, many_requests
from .trial import LAYERS, Case, Rules, key

Knob = Callable[[Case, Rules], Iterator[Rules]]
SHARED_MEMORY = 220 * 1024


class Weight(NamedTuple):
    outputs: int
    width: int
    gated: bool = False
    divisible: bool = False


def _weight(case: Case, role: str) -> Weight:
    config = QWEN3[case.size]
    hidden, inner, q = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"] * 128
    return {
        "qkv": Weight(q + 2048, hidden),
        "o": Weight(hidden, q, divisible=True),
        "gate_up": Weight(2 * inner, hidden, gated=True),
        "down": Weight(hidden, inner, divisible=True),
        "head": Weight(config["vocab_size"], hidden),
    }[role]


def one_row(role: str, case: Case, _: Rules) -> Iterator[Rules]:
    weight = _weight(case, role)
    for outputs, warps in product((1, 2, 4, 8, 16), (2, 4, 8, 16)):
        if 16 <= outputs * next_pow2(weight.width) // (32 * warps) <= 128 and outputs > weight.gated:
            yield {key("one_row", *weight[:2]): matmul.RowSizes(outputs, warps)}


def tile_shape(role: str, case: Case, _: Rules) -> Iterator[Rules]:
    weight, rows = _weight(case, role), max(len(case.counts), 16)
    name = key("tiles", *weight[:2])
    yield {name: None}
    for m, n, parts in product((16, 32, 64, 128), (64, 128), (1, 2, 4, 8) if weight.divisible else (1,)):
        programs = ceil_div(rows, m) * ceil_div(weight.outputs, n) * parts
        if rows // 4 <= m <= rows and programs >= 48 and (parts == 1 or programs <= 264):
            depth, warps = 128 if m + n <= 128 else 64, 8 if m * n > 8192 and n > 64 else 4
            yield {name: matmul.Tiles(m, n, depth, warps, 6, 256, parts)}


def tile_pipeline(role: str, case: Case, rules: Rules) -> Iterator[Rules]:
    weight = _weight(case, role)
    name = key("tiles", *weight[:2])
    if tiles := rules.get(name, matmul.tiles(len(case.counts), *weight)):
        for depth, stages in product((64, 128, 256), (3, 4, 6, 8)):
            if 36_000 <= (tiles.rows + tiles.outputs) * depth * 2 * stages <= SHARED_MEMORY:
                yield {name: tiles._replace(depth=depth, stages=stages)}


def tile_prefetch(role: str, case: Case, rules: Rules) -> Iterator[Rules]:
    weight = _weight(case, role)
    name = key("tiles", *weight[:2])
    if tiles := rules.get(name, matmul.tiles(len(case.counts), *weight)):
        yield from ({name: tiles._replace(ahead=ahead)} for ahead in (0, 256, 512, 1024, 2048))


def decode(*_: object) -> Iterator[Rules]:
    for stages, programs in product((3, 5, 7), (132, 264, 396)):
        yield {"decode": attention.Tiles(16, 4, stages), "decode_programs": programs}


def prefill(*_: object) -> Iterator[Rules]:
    for (rows, warps), stages in product(((64, 4), (128, 4), (128, 8)), (2, 3, 4, 5)):
        yield {"prefill": attention.Tiles(rows, warps, stages)}


_PROMPTS = tuple(map(len, many_requests().prompts))
_ROLES, _BATCHES = ("qkv", "o", "gate_up", "down"), (8, 32, 64, 128, 256)
_TILE_KNOBS = tile_shape, tile_pipeline, tile_prefetch


def _decoding(*batches: int, head: bool = False) -> list[Case]:
    """Lengths as in the many-request workload, where sequences grow as the batch shrinks."""
    lengths = {rows: tuple(n + 100 + 3 * (256 - rows) for n in _PROMPTS[:rows]) for rows in batches} | {1: (384,)}
    return [Case(size, (1,) * rows, lengths[rows], head) for size in LAYERS for rows in batches]


SECTIONS: dict[str, tuple[list[Case], list[Knob]]] = {
    "one_row": (_decoding(1), [partial(one_row, role) for role in _ROLES]),
    "few_rows": (_decoding(*_BATCHES), [partial(knob, role) for knob in _TILE_KNOBS for role in _ROLES]),
    "decode": (_decoding(1, *_BATCHES), [decode]),
    "head": (_decoding(*_BATCHES, head=True), [partial(knob, "head") for knob in _TILE_KNOBS[:2]]),
    "prefill": ([Case(size, counts, counts) for size in LAYERS for counts in (_PROMPTS[:12], (4096,))], [prefill]),
}
