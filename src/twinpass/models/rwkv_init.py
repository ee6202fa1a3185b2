"""The weights with which RWKV's authors start training."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from .checkpoint.files import EMBEDDING, HEAD
from .families import Config

_SHIFT_POWERS = {"x_r": 0.2, "x_g": 0.2, "x_w": 0.9, "x_a": 0.9, "x_k": 0.7, "x_v": 0.7}
_ZERO = ("att.output", "ffn.value", "att.w1", "att.a1", "att.v1", "att.g1")
_SMALL = ("att.key", "att.w2", "att.a2", "att.v2", "att.g2")


def initial(
    config: Config, wanted: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype, seed: int = 0
) -> Iterator[tuple[str, Tensor]]:
    """With `rwkv_init="random"` no matrix is zero, so every weight has an effect, as tests and benchmarks need."""
    generator = torch.Generator(device).manual_seed(seed)
    rwkv = [number for number in range(config.num_hidden_layers) if number not in config.moba_layers]
    for name, like in wanted.items():
        tensor = torch.empty(like.shape, dtype=torch.float32, device=device)
        _, _, number, own = name.split(".", 3) if name.startswith("model.layers.") else ("", "", "0", name)
        if like.ndim == 1 or own == "att.r_k":
            stack = rwkv if int(number) in rwkv else range(config.num_hidden_layers)
            tensor[:] = _vector(own, stack.index(int(number)), len(stack), config.hidden_size, config.head_dim)
        elif config.rwkv_init == "random":
            tensor.normal_(0, 1 if name == EMBEDDING else like.shape[1] ** -0.5, generator=generator)
        elif name == EMBEDDING:
            tensor.uniform_(-1e-4, 1e-4, generator=generator)
        elif own.startswith(_ZERO):
            tensor.zero_()
        else:
            gain = 0.5 * max(like.shape[0] / like.shape[1], 1) ** 0.5 if name == HEAD else 1
            nn.init.orthogonal_(tensor, 0.1 if own.startswith(_SMALL) else gain, generator)
        yield name, tensor.to(dtype)


def _vector(name: str, layer: int, layers: int, width: int, dim: int) -> Tensor | float:
    n, rest, own = torch.arange(width, dtype=torch.float64, device="cpu"), 1 - layer / layers, name.removeprefix("att.")
    line, u = n / (width - 1) - 0.5, n % dim / (dim - 1) * 2 - 1
    if own in _SHIFT_POWERS or own == "ffn.x_k":
        return 1 - (n / width) ** (rest**4 if own == "ffn.x_k" else _SHIFT_POWERS[own] * rest)
    values: dict[str, Tensor | float] = {
        "w0": -5.5 + 6 * (line + 0.5) ** (1 + (layer / max(layers - 1, 1)) ** 0.3) + 2.5 * u * u.abs(),
        "a0": -0.19 + 0.3 * u * u.abs() + 0.4 * line,
        "v0": 0.73 - 0.4 * line,
        "k_k": 0.71 - 0.1 * line,
        "k_a": 1.02,
        "r_k": -0.04,
        "ln_x.weight": ((layer + 1) / layers) ** 0.7,
    }
    return values.get(own, float(name.endswith("weight")))
