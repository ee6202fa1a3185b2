"""Random arguments for the MoE ops."""

import torch

from twinpass import ops


def experts(tokens, hidden, inner, count, k, device="cpu", dtype=torch.float32):
    """Return a list of x, gate_up, down, topk_ids and topk_weights. `count` is E, and `inner` is I."""
    scores, topk_ids = torch.rand(tokens, count, device=device).topk(k)
    x = torch.randn(tokens, hidden, device=device, dtype=dtype)
    gate_up = torch.randn(count, 2 * inner, hidden, device=device, dtype=dtype).mul_(1.5 * hidden**-0.5)
    down = torch.randn(count, hidden, inner, device=device, dtype=dtype).mul_(inner**-0.5)
    topk_weights = scores * torch.rand_like(scores)
    return [x, gate_up, down, topk_ids, topk_weights]


def factors(down, ranks, dtype=None):
    """Return one list with an a and a b for each entry of `ranks`, which maps fields of `ExpertLora` to ranks."""
    count, hidden, inner = down.shape
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner), "gate_up": (2 * inner, hidden)}

    def new_factor(outputs, inputs):
        factor = torch.randn(count, outputs, inputs, device=down.device) * inputs**-0.5
        return factor.to(dtype or down.dtype)

    tensors = []
    for name, rank in ranks.items():
        outputs, inputs = shapes[name]
        tensors += [new_factor(rank, inputs), new_factor(outputs, rank)]
    return tensors


def with_lora(names, scales=None, keeps=None):
    """Return `moe_experts` as a function that takes an a and a b for each of `names` as further tensors.

    `scales` and `keeps` map names to an adapter's scale and dropout mask.
    """
    scales = scales or {}
    keeps = keeps or {}

    def run(x, gate_up, down, topk_ids, topk_weights, *a_and_b, backend):
        adapters = {
            name: ops.Factors(a, b, scale=scales.get(name, 0.7), keep=keeps.get(name))
            for name, a, b in zip(names, a_and_b[::2], a_and_b[1::2], strict=True)
        }
        lora = ops.ExpertLora(**adapters)
        return ops.moe_experts(x, gate_up, down, topk_ids, topk_weights, lora=lora, backend=backend)

    return run
