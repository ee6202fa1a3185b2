"""How much a model's hyper-connections can amplify a signal or a gradient across depth."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .mhc import Gated


class Gain(NamedTuple):
    """After each connection in turn, the largest sums, over all tokens, of the product of `h_res` so far."""

    names: list[str]
    rows: list[float]  # they bound the forward signal
    columns: list[float]  # and these the gradient

    @property
    def max_row_sum(self) -> float:
        return float(torch.tensor(self.rows, dtype=torch.float64).max())  # unlike Python's max, it keeps a NaN

    @property
    def max_column_sum(self) -> float:
        return float(torch.tensor(self.columns, dtype=torch.float64).max())


def mhc_gain(model: nn.Module, *args: Any, **kwargs: Any) -> Gain:
    """Run `model(*args, **kwargs)` without gradients. Doubly stochastic matrices keep every sum at 1."""
    gain, product = Gain([], [], []), list[Tensor]()

    def visit(name: str, connection: Gated, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        h_res = connection.coefficients(given[0] if given else named["x"])[2].double()
        h_res = h_res.reshape(-1, connection.hc, connection.hc)
        if len(h_res) == 0 or (product and product[0].shape != h_res.shape):
            raise ValueError(
                f"every connection must see the same tokens and streams; {name} has {list(h_res.shape[:2])}"
            )
        product[:] = [h_res @ product[0] if product else h_res]
        gain.names.append(name)
        gain.rows.append(float(product[0].sum(2).max()))
        gain.columns.append(float(product[0].sum(1).max()))

    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, Gated):
                hooks.enter_context(module.register_forward_pre_hook(partial(visit, name), with_kwargs=True))
        model(*args, **kwargs)
    if not gain.names:
        raise ValueError("no hyper-connection ran; give a model with layers.MHC modules, or one loaded with hc_streams")
    return gain
