"""The LoRA term of a dense projection, for one adapter or for a different one in each row.

It takes two kernels: `shrink` projects the input to the adapter's rank, and `expand` projects that to the output and
adds it to the base product. Neither knows how that product was made. T is the number of tokens, K the input features
and N the output features.
"""

from torch import Tensor

from ..activation import check_activation
from ..runtime.backend import EXACT, needs_grad, use_triton
from . import reference, sizes
from .arguments import NO_ADAPTER, RANK_MULTIPLE, DenseLora, check_lora

__all__ = ["NO_ADAPTER", "RANK_MULTIPLE", "DenseLora", "add_lora"]


def add_lora(
    y: Tensor, x: Tensor, lora: DenseLora, *, gated: bool = False, activation: str = "silu", backend: str = "auto"
) -> Tensor:
    """Return `y[T, N]`, which is a projection of `x[T, K]`, plus each row's LoRA term. It may overwrite y.

    If `gated`, the halves of y are a gate and an up projection, and the result is their `gated_activation`,
    `[T, N / 2]`. The adapter then has a part for each, or one for both. Otherwise y may also be the split-K parts
    `[S, T, N]` from `linear_parts`. It is differentiable if the adapter has no `slots`.
    """
    check_activation(activation)
    check_lora(lora, x, gated)
    is_split = y.ndim == 3 and not gated
    if y.shape[is_split:] != (len(x), sum(lora.widths)) or y.device != x.device:
        raise ValueError(f"y must be {[len(x), sum(lora.widths)]} on {x.device}, not {list(y.shape)} on {y.device}")
    if not use_triton(backend, x):
        return reference.add_lora(y, x, lora, gated, activation)
    from . import functions, kernels, kernels_decode

    if needs_grad(y, x, lora.a, lora.b):
        return functions.add_lora(y, x, lora, gated, activation, exact=backend == EXACT)
    if backend != EXACT and lora.slots is not None and sizes.suits_row_kernels(len(x), lora.rank):
        return kernels_decode.expand(
            y.contiguous(), kernels_decode.shrink(x.contiguous(), lora), lora, gated, activation
        )
    low_rank = kernels.shrink(x.contiguous(), lora, exact=backend == EXACT)
    return kernels.expand(y.contiguous(), low_rank, lora, gated, activation)
