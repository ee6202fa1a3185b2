"""Random arguments for the MoE ops."""

import torch

from twinpass import ops


def experts(tokens, hidden, inner, count, k, device="cpu", dtype=torch.float32):
    """x, gate_up, down, the ids and their weights."""
    weights, ids = torch.rand(tokens, count, device=device).topk(k)
    shapes = (tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner)
    x, gate_up, down = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    return [x, gate_up.mul_(1.5 * hidden**-0.5), down.mul_(inner**-0.5), ids, weights * torch.rand_like(weights)]


def factors(down, ranks, dtype=None):
    """a and b for each of `ranks`, a dict by the fields of `ExpertLora`, in one list."""
    count, hidden, inner = down.shape
    sizes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner), "gate_up": (2 * inner, hidden)}
    shapes = [shape for name, r in ranks.items() for shape in ((r, sizes[name][1]), (sizes[name][0], r))]
    return [
        (torch.randn(count, *shape, device=down.device) * shape[1] ** -0.5).to(dtype or down.dtype) for shape in shapes
    ]


def with_lora(names, scales=None, keeps=None):
    """`moe_experts` with its factors as further arguments."""

    def run(*tensors, backend):
        adapters = {
            name: ops.Factors(a, b, (scales or {}).get(name, 0.7), (keeps or {}).get(name))
            for name, a, b in zip(names, tensors[5::2], tensors[6::2], strict=True)
        }
        return ops.moe_experts(*tensors[:5], lora=ops.ExpertLora(**adapters), backend=backend)

    return run
