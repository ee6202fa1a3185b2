"""Inputs for every kernel, at the shapes of real models or, for the interpreter, at small ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.mhc import fused
from ..ops.mhc.types import MHCSettings, MHCWeights
from ..ops.runtime.backend import EXACT, wide


class Case(NamedTuple):
    name: str
    op: Callable[..., Any]  # takes the tensors and `backend`
    tensors: Sequence[Tensor | None]
    grad: bool = True


@dataclass(frozen=True)
class Maker:
    device: torch.device
    dtype: torch.dtype

    def __call__(self, *shape: int, std: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        return (std * torch.randn(shape, device=self.device)).to(dtype or self.dtype)

    def size(self, real: int, small: int) -> int:
        return real if self.device.type == "cuda" else small

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, device=self.device, dtype=torch.int32)


def _norms(new: Maker) -> Iterator[Case]:
    rows, width = new.size(1000, 5), new.size(4096, 100)
    x, weight = new(rows, width), new(width)
    yield Case("rms_norm", partial(ops.rms_norm, eps=1e-6), [x, weight])
    yield Case("add_rms_norm", partial(ops.add_rms_norm, eps=1e-6), [x, new(rows, width), weight])
    yield Case("add_layer_norm", partial(ops.add_layer_norm, eps=1e-5), [x + 1, new(rows, width), weight, new(width)])


def _activations(new: Maker) -> Iterator[Case]:
    yield Case("swiglu", ops.swiglu, [new(new.size(1000, 5), new.size(3072, 80), std=3) for _ in range(2)])
    yield Case("squared_relu", ops.squared_relu, [new(new.size(1000, 5), new.size(3072, 80))])


def _rotations(new: Maker) -> Iterator[Case]:
    rows, heads, dim, block = new.size(500, 5), new.size(8, 1), new.size(128, 32), 64
    angles = new(rows, dim // 2, std=50, dtype=torch.float32).repeat(1, 2)
    cos, sin, slots = angles.cos(), angles.sin(), torch.randperm(8 * block, device=new.device)[:rows].int()
    yield Case("rope", partial(ops.rope, cos=cos, sin=sin), [new(rows, 2 * heads, dim)])

    def normed(x: Tensor, weight: Tensor, backend: str) -> Tensor:
        return ops.rope(x, cos, sin, weight, 1e-6, backend=backend)

    yield Case("rope with its norm", normed, [new(rows, 2 * heads, dim), new(dim)])

    def rope_cache(qkv: Tensor, q_weight: Tensor, k_weight: Tensor, backend: str) -> tuple[Tensor, ...]:
        cache = qkv.new_zeros(2, 8, heads, block, dim)
        return ops.rope_cache(qkv, cos, sin, cache, slots, q_weight, k_weight, 1e-6, backend=backend), *cache

    yield Case("rope_cache", rope_cache, [new(rows, 4 * heads, dim), new(dim), new(dim)], False)


def _attention(new: Maker) -> Iterator[Case]:
    heads, dim, block, long = new.size(8, 1), new.size(128, 32), 64, new.size(4000, 600)

    def attend(
        counts: list[int], lengths: list[int], pages: list[list[int]], q: Tensor, cache: Tensor, backend: str
    ) -> Any:
        batch = ops.PagedBatch.build(q, cache, counts, lengths, pages)
        return ops.paged_attention(q, cache, batch, backend=backend).split(counts)

    for name, counts in (("prefill", [long // 8, 17, 70]), ("decode", [1, 1, 1])):
        lengths = [long, 17, 131]
        needed = [-(-length // block) for length in lengths]
        pages = [own.tolist() for own in torch.randperm(sum(needed)).split(needed)]
        tensors = [new(sum(counts), 2 * heads, dim, std=2), new(2, sum(needed), heads, block, dim)]
        yield Case(f"paged_attention, {name}", partial(attend, counts, lengths, pages), tensors, False)

    def in_parts(q: Tensor, cache: Tensor, backend: str) -> Any:
        so_far = ops.Partial.blank(q)
        for windows in ([(0, 17, 100, 64, [2]), (17, 1, 30, 31, [0])], [(0, 17, 36, 53, [1])]):
            ops.partial_attention(q, cache, ops.WindowBatch.build(q, cache, windows), so_far, backend=backend)
        return so_far.out.to(q.dtype)

    yield Case("partial_attention", in_parts, [new(18, 2 * heads, dim, std=2), new(2, 3, heads, block, dim)], False)
    ends = [0, 17, new.size(900, 90)]
    qkv = [new(1, ends[-1], own, dim) for own in (2 * heads, heads, heads)]
    yield Case("causal_attention", partial(ops.causal_attention, cu_seqlens=ends), qkv)


def _projections(new: Maker) -> Iterator[Case]:
    width, inner = new.size(1024, 72), new.size(3072, 136)

    def mlp(x: Tensor, residual: Tensor, scale: Tensor, up: Tensor, down: Tensor, backend: str) -> tuple[Tensor, ...]:
        up, down = (nn.Parameter(weight, requires_grad=False) for weight in (up, down))
        h, total = ops.norm_linear(x, residual, scale, 1e-6, up, gated=True, backend=backend)
        return h, *ops.add_rms_norm(total, ops.linear_parts(h, down, backend=backend), scale, 1e-6, backend=backend)

    weights = new(2 * inner, width, std=width**-0.5), new(width, inner, std=inner**-0.5)
    for rows, size in ((1, "one row"), (33, "33 rows")):
        x = new(rows, width)
        yield Case(f"linear, {size}", ops.linear, [x, weights[0], new(2 * inner)], False)
        yield Case(f"norm_linear and linear_parts, {size}", mlp, [x, new(rows, width), new(width), *weights], False)

    def exact(x: Tensor, weight: Tensor, backend: str) -> Tensor:
        return ops.linear(x, weight, gated=True, backend=EXACT if backend == "triton" else backend)

    yield Case("linear, exact", exact, [new(300, width), weights[0]], False)


def _sampling(new: Maker) -> Iterator[Case]:
    settings = [(1, 0, 1, 0), (0.6, 20, 0.95, 0), (1, 0, 0.5, 0), (0.7, 0, 1, 0.1), (1.5, 50, 0.8, 0.02), (0, 0, 1, 0)]
    temperature, top_k, top_p, min_p = torch.tensor(settings, device=new.device).T
    rows, vocabulary = len(settings), new.size(151_936, 2500)
    logits, keys, seen = new(rows, vocabulary, std=3), new.integers(2**31, rows, 2), new.integers(6, 4, vocabulary)
    penalties, slots = new(rows, 3, dtype=torch.float32).abs() + 0.5, new.integers(5, rows) - 1
    yield Case("penalize", partial(ops.penalize, seen=seen, slots=slots, penalties=penalties), [logits], False)

    def kept(logits: Tensor, backend: str) -> Tensor:
        return logits.double() >= ops.cutoff(logits, temperature, top_k.int(), top_p, min_p, backend=backend)[:, None]

    yield Case("cutoff", kept, [logits], False)
    yield Case("sample", partial(ops.sample, temperature=temperature, keys=keys), [logits], False)


def _hyper_connections(new: Maker) -> Iterator[Case]:
    tokens, n, width = new.size(1000, 5), 4, new.size(1024, 40)
    x, phi = new(tokens, n, width), new(n * width, n * (n + 2), std=(n * width) ** -0.5)
    # b and the alphas are one tensor, since the ratio of two errors in a single number says nothing.
    vector, h, h_res = (new(*shape, dtype=torch.float32) for shape in ((n * (n + 2) + 3,), (tokens, n), (tokens, n, n)))

    def coeffs(x: Tensor, phi: Tensor, vector: Tensor, backend: str) -> tuple[Tensor, ...]:
        return ops.mhc_coeffs(x, phi, vector[3:], *vector[:3], backend=backend)

    def two_sublayers(x: Tensor, phi: Tensor, vector: Tensor, backend: str) -> Tensor:
        gates, sums = MHCWeights(phi, vector[3:], *vector[:3]), None
        for following in (gates, None):
            x_in, waiting = fused.enter(x, gates, MHCSettings(), backend, sums)
            x, sums = fused.leave(waiting, x_in, following)
        return x

    yield Case("mhc_coeffs", coeffs, [x, phi, vector])
    yield Case("mhc_pre", ops.mhc_pre, [x, h])
    yield Case("mhc_post_res", ops.mhc_post_res, [x, new(tokens, width), h, h_res])
    yield Case("mHC, two fused sublayers", two_sublayers, [x, phi, vector])


def _mixtures(new: Maker) -> Iterator[Case]:
    count, k, width, inner, rank = (
        new.size(32, 3),
        new.size(8, 2),
        new.size(1024, 40),
        new.size(512, 24),
        new.size(16, 3),
    )
    shapes = (2 * inner, width), (width, inner), (rank, width), (2 * inner, rank), (rank, inner), (width, rank)
    weights = [new(count, *shape, std=shape[1] ** -0.5) for shape in shapes]

    def experts(
        x: Tensor, ids: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor, *factors: Tensor, backend: str
    ) -> Tensor:
        pairs = [ops.Factors(a, b) for a, b in zip(factors[::2], factors[1::2], strict=True)]
        lora = ops.ExpertLora(gate_up=pairs[0], down=pairs[1]) if pairs else None
        return ops.moe_experts(x, gate_up, down, ids, shares, lora=lora, backend=backend)

    def routed(tokens: int) -> list[Tensor]:
        shares, ids = torch.rand(tokens, count, device=new.device).topk(k)
        return [new(tokens, width), ids, shares]

    logits = torch.rand(new.size(1000, 5), 128, device=new.device).argsort(1) / 32  # no ties in any dtype
    yield Case("moe_route", partial(ops.moe_route, k=8), [logits.to(new.dtype)])
    yield Case("moe_experts with LoRA", experts, [*routed(new.size(1000, 5)), *weights])
    yield Case("moe_experts, one token", experts, [*routed(1), *weights[:2]], False)


def _time_mixes(new: Maker) -> Iterator[Case]:
    rows, heads, dim = new.size(1000, 5), new.size(12, 2), new.size(64, 16)
    tensors, vectors = [new(rows, heads, dim) for _ in range(5)], [new(heads * dim) for _ in range(6)]
    batch = ops.StateBatch.whole([2, rows - 2], heads, new.dtype.itemsize, new.device)

    def shift(h: Tensor, *mixes: Tensor, backend: str) -> Sequence[Tensor]:
        return ops.token_shift(h, mixes, batch, backend=backend)

    yield Case("token_shift", shift, [tensors[0].flatten(1), *vectors])
    yield Case("wkv7_inputs", ops.wkv7_inputs, [*tensors[:3], *vectors[:4]])
    yield Case("value_residual", ops.value_residual, [*tensors[:3], vectors[0]])
    yield Case("wkv7_output", partial(ops.wkv7_output, eps=64e-5), [*tensors, *vectors[:3]])


def _recurrences(new: Maker) -> Iterator[Case]:
    # On a GPU the sequence is long enough to be scanned in pieces.
    tokens, heads, dim = new.size(1100, 19), new.size(2, 1), new.size(64, 16)
    r, w, k, v, key, rate = new(6, 1, tokens, heads, dim, dtype=torch.float32)
    key = nn.functional.normalize(key, dim=-1)
    inputs = [x.to(new.dtype) for x in (r, -0.6 * w.sigmoid(), k, v, -key, key * rate.sigmoid())]

    def chunked(*tensors: Tensor, backend: str) -> tuple[Tensor, ...]:
        return ops.wkv7(*tensors[:6], initial_state=tensors[6], backend=backend)

    def stepped(*tensors: Tensor, backend: str) -> tuple[Tensor, ...]:
        (r, log_w, k, v, a, b), states = tensors[:6], wide(tensors[6]).clone()
        batch = ops.StateBatch.build(r, [1, 1], [1, 0], [False, True])
        return ops.wkv7_slots(r, log_w, k, v, a, b, states, batch, backend=backend), states

    yield Case("wkv7", chunked, [*inputs, new(1, heads, dim, dim)])
    yield Case("wkv7_slots", stepped, [*(x[0, :2] for x in inputs), new(2, heads, dim, dim)], False)


def _sparse_attention(new: Maker) -> Iterator[Case]:
    size, heads, dim = new.size(128, 4), new.size(4, 1), new.size(64, 16)
    tokens = 3 * size + 2
    q, k, v = ((8 * new(1, tokens, heads, dim)).round() / 8 for _ in range(3))  # so that every dtype routes alike

    def paged(q: Tensor, k: Tensor, v: Tensor, backend: str) -> Tensor:
        cache, outputs = q.new_zeros(2, 4, heads, size, dim), []
        means = wide(q.new_zeros(4, 1, heads, dim))
        for part in (slice(0, tokens - 1), slice(tokens - 1, tokens)):
            own = q[0, part]
            batch = ops.ChunkBatch.build(
                own, cache, [len(own)], [part.stop], [[2, 0, 3, 1]], chunk_size=size, past_chunks=1
            )
            outputs.append(ops.paged_moba(own, k[0, part], v[0, part], cache, means, batch, backend=backend))
        return torch.cat(outputs)

    yield Case("moba", partial(ops.moba, chunk_size=size, past_chunks=1), [q, k, v])
    yield Case("paged_moba", paged, [q, k, v], False)


def _losses(new: Maker) -> Iterator[Case]:
    rows, vocabulary = new.size(100, 3), new.size(151_936, 2500)
    yield Case("logprobs", ops.logprobs, [new(rows, vocabulary, std=3), new.integers(vocabulary, rows)])
    head = [new(rows, 64), new(vocabulary, 64, std=0.3), new.integers(vocabulary, rows)]
    yield Case("head_loss", ops.head_loss, head)


FAMILIES = (
    _norms,
    _activations,
    _rotations,
    _attention,
    _projections,
    _sampling,
    _hyper_connections,
    _mixtures,
    _time_mixes,
    _recurrences,
    _sparse_attention,
    _losses,
)
