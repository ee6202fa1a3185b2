import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.reference import swiglu
from ..runtime.backend import wide
from .types import Factors


def route(logits: Tensor, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    top, ids = wide(logits).topk(k)
    return top.softmax(1) if normalize else wide(logits).softmax(1).gather(1, ids), ids


def experts(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor,
    lora_in: Factors | None, lora_out: Factors | None,
) -> Tensor:  # fmt: skip
    (tokens, k), count = ids.shape, len(gate_up)
    ids = ids.flatten().long()
    ids = ids.where((ids >= 0) & (ids < count), count)
    sizes = ids.bincount(minlength=count + 1).tolist()[:count]
    pairs = ids.argsort(stable=True)[: sum(sizes)]
    rows = x[:, None].expand(-1, k, -1).flatten(0, 1)[pairs]
    gate, up = _project(rows, gate_up, lora_in, sizes, pairs // k).chunk(2, 1)
    hidden = (swiglu(wide(gate), up) * weights.flatten()[pairs, None]).to(x.dtype)
    y = x.new_zeros(tokens * k, x.shape[1]).index_copy(0, pairs, _project(hidden, down, lora_out, sizes, pairs // k))
    return wide(y).unflatten(0, (tokens, k)).sum(1).to(x.dtype)


def _project(rows: Tensor, weight: Tensor, lora: Factors | None, sizes: list[int], tokens: Tensor) -> Tensor:
    y = _grouped(rows, weight, sizes)
    if lora is None:
        return y
    z = _grouped(rows if lora.keep is None else rows * lora.keep[tokens], lora.a, sizes)
    z = z * (lora.scale[tokens] if isinstance(lora.scale, Tensor) else lora.scale)
    return y + _grouped(z.to(rows.dtype), lora.b, sizes)


def _grouped(rows: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    """Each expert's rows times its weight. The first always runs, so that the weights always get a gradient."""
    groups = enumerate(zip(rows.split(sizes), weights.unbind(), strict=True))
    return torch.cat([F.linear(own, weight.to(rows.dtype)) for e, (own, weight) in groups if sizes[e] or e == 0])
