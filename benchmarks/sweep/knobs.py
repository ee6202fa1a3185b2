"""What the sweep tries for the kernels that it times in place.

A knob is a function that takes a step and the best overrides of the rules so far, and yields candidate changes to them.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from twinpass.ops.attention.sizes import AttentionTiles
from twinpass.ops.matmul import sizes as matmul_sizes
from twinpass.ops.matmul.sizes import FewRowsTiles, OneRowTiles
from twinpass.ops.runtime.backend import ceil_div, next_pow2
from twinpass.ops.runtime.launch import multiprocessors

from ..models import QWEN3, many_requests
from .trial import LAYERS, RuleOverrides, TimedStep, rule_key

Knob = Callable[[TimedStep, RuleOverrides], Iterator[RuleOverrides]]

_MIN_PIPELINE_BYTES = 36_000
_MAX_PIPELINE_BYTES = 220 * 1024  # It has to fit in shared memory.


class SweepSection(NamedTuple):
    """The steps that one section of the sweep times, and the knobs that it turns, in order."""

    steps: list[TimedStep]
    knobs: list[Knob]


class ProjectionShape(NamedTuple):
    """A projection of the model, as the rules of launch sizes see it."""

    weight_rows: int
    in_features: int
    gated: bool = False
    allow_split_k: bool = False

    def key(self, rule: str) -> str:
        """Return the key that overrides a rule for this projection."""
        return rule_key(rule, self.weight_rows, self.in_features)


def _projection(step: TimedStep, role: str) -> ProjectionShape:
    """Return the shape of one projection of the step's model."""
    config = QWEN3[step.model_size]
    hidden = config["hidden_size"]
    intermediate = config["intermediate_size"]
    q_features = config["num_attention_heads"] * config["head_dim"]
    kv_features = config["num_key_value_heads"] * config["head_dim"]
    return {
        "qkv": ProjectionShape(q_features + 2 * kv_features, hidden),
        "o": ProjectionShape(hidden, q_features, allow_split_k=True),
        "gate_up": ProjectionShape(2 * intermediate, hidden, gated=True),
        "down": ProjectionShape(hidden, intermediate, allow_split_k=True),
        "head": ProjectionShape(config["vocab_size"], hidden),
    }[role]


def _best_tiles(projection: ProjectionShape, step: TimedStep, best: RuleOverrides) -> FewRowsTiles | None:
    """Return the best tiles so far for a projection, or None if cuBLAS is the best."""
    rows = len(step.counts)
    shape = (rows, projection.weight_rows, projection.in_features)
    by_rule = matmul_sizes.few_rows(*shape, projection.allow_split_k, multiprocessors(torch.device("meta")))
    return best.get(projection.key("few_rows"), by_rule)


def one_row(role: str, step: TimedStep, best: RuleOverrides) -> Iterator[RuleOverrides]:
    """Yield sizes of the one-row kernel at which each thread holds from 16 to 128 elements of the weight."""
    projection = _projection(step, role)
    min_block_n = 2 if projection.gated else 1  # A gate row needs its up row.
    for block_n, warps in product((1, 2, 4, 8, 16), (2, 4, 8, 16)):
        elements_per_thread = block_n * next_pow2(projection.in_features) // (32 * warps)
        if 16 <= elements_per_thread <= 128 and block_n >= min_block_n:
            yield {projection.key("one_row"): OneRowTiles(block_n, warps)}


def tile_shape(role: str, step: TimedStep, best: RuleOverrides) -> Iterator[RuleOverrides]:
    """Yield cuBLAS, and then the tile shapes and splits of the few-rows kernel that give the GPU enough programs."""
    projection = _projection(step, role)
    key = projection.key("few_rows")
    rows = max(len(step.counts), 16)
    splits = (1, 2, 4, 8) if projection.allow_split_k else (1,)
    yield {key: None}
    for block_m, block_n, split_k in product((16, 32, 64, 128), (64, 128), splits):
        programs = ceil_div(rows, block_m) * ceil_div(projection.weight_rows, block_n) * split_k
        if rows // 4 <= block_m <= rows and programs >= 48 and (split_k == 1 or programs <= 264):
            block_k = 128 if block_m + block_n <= 128 else 64
            warps = 8 if block_m * block_n > 8192 and block_n > 64 else 4
            yield {key: FewRowsTiles(block_m, block_n, block_k, warps, stages=6, prefetch_k=256, split_k=split_k)}


def tile_pipeline(role: str, step: TimedStep, best: RuleOverrides) -> Iterator[RuleOverrides]:
    """Yield the best tiles so far with other `block_k` and stages."""
    projection = _projection(step, role)
    tiles = _best_tiles(projection, step, best)
    if tiles is None:
        return
    for block_k, stages in product((64, 128, 256), (3, 4, 6, 8)):
        pipeline_bytes = (tiles.block_m + tiles.block_n) * block_k * 2 * stages
        if _MIN_PIPELINE_BYTES <= pipeline_bytes <= _MAX_PIPELINE_BYTES:
            yield {projection.key("few_rows"): tiles._replace(block_k=block_k, stages=stages)}


def tile_prefetch(role: str, step: TimedStep, best: RuleOverrides) -> Iterator[RuleOverrides]:
    """Yield the best tiles so far with other amounts of prefetching."""
    projection = _projection(step, role)
    tiles = _best_tiles(projection, step, best)
    if tiles is None:
        return
    for prefetch_k in (0, 256, 512, 1024, 2048):
        yield {projection.key("few_rows"): tiles._replace(prefetch_k=prefetch_k)}


def decode(step: TimedStep, best: RuleOverrides) -> Iterator[RuleOverrides]:
    """Yield stages of decode attention together with counts of its programs, since the two depend on each other."""
    for stages, programs in product((3, 5, 7), (132, 264, 396)):
        yield {"decode": AttentionTiles(pairs=16, warps=4, stages=stages), "decode_programs": programs}


_PROMPT_LENGTHS = tuple(map(len, many_requests().prompts))
_LAYER_ROLES = ("qkv", "o", "gate_up", "down")
_BATCH_SIZES = (8, 32, 64, 128, 256)


def _decode_lengths(batch_size: int) -> tuple[int, ...]:
    """Return the lengths that a batch has in the benchmarks, where sequences grow as the batch shrinks."""
    if batch_size == 1:
        return (384,)
    generated = 100 + 3 * (256 - batch_size)
    return tuple(prompt_length + generated for prompt_length in _PROMPT_LENGTHS[:batch_size])


def _decode_steps(*batch_sizes: int, head_only: bool = False) -> list[TimedStep]:
    """Return a decode step of each model at each batch size."""
    return [
        TimedStep(model_size, counts=(1,) * batch_size, lengths=_decode_lengths(batch_size), head_only=head_only)
        for model_size in LAYERS
        for batch_size in batch_sizes
    ]


SECTIONS = {
    "one_row": SweepSection(_decode_steps(1), [partial(one_row, role) for role in _LAYER_ROLES]),
    "few_rows": SweepSection(
        _decode_steps(*_BATCH_SIZES),
        [partial(knob, role) for knob in (tile_shape, tile_pipeline, tile_prefetch) for role in _LAYER_ROLES],
    ),
    "decode": SweepSection(_decode_steps(1, *_BATCH_SIZES), [decode]),
    "head": SweepSection(
        _decode_steps(*_BATCH_SIZES, head_only=True), [partial(tile_shape, "head"), partial(tile_pipeline, "head")]
    ),
}
