"""How much a model's hyper-connections can amplify a signal or a gradient across depth."""

from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .mhc import HyperConnectionBase


class Gain(NamedTuple):
    """The gain after each hyper-connection, in the order in which they ran.

    Each token has a matrix `[n, n]`: the product of its `h_res` in all connections so far. An entry of `rows` or
    `columns` is the largest row or column sum of that matrix over all tokens.
    """

    names: list[str]  # of the connections' modules
    rows: list[float]  # bounds on the forward signal
    columns: list[float]  # bounds on the gradient

    @property
    def max_row_sum(self) -> float:
        """The largest gain of the forward signal at any depth."""
        return _max_or_nan(self.rows)

    @property
    def max_column_sum(self) -> float:
        """The largest gain of the gradient at any depth."""
        return _max_or_nan(self.columns)


def mhc_gain(model: nn.Module, *args: Any, **kwargs: Any) -> Gain:
    """Run `model(*args, **kwargs)` without gradients, and return the gain of its hyper-connections.

    Doubly stochastic matrices keep every sum at 1, so a larger sum shows that Sinkhorn's iteration has not converged.
    """
    gain = Gain(names=[], rows=[], columns=[])
    product: Tensor | None = None  # [T, n, n]

    def record(
        name: str, connection: HyperConnectionBase, call_args: tuple[Any, ...], call_kwargs: dict[str, Any]
    ) -> None:
        nonlocal product
        x = call_args[0] if call_args else call_kwargs["x"]
        _, _, h_res = connection.coefficients(x)
        h_res = h_res.double().reshape(-1, connection.hc, connection.hc)
        if len(h_res) == 0 or (product is not None and product.shape != h_res.shape):
            raise ValueError(
                f"every connection must see the same tokens and streams; {name} has {list(h_res.shape[:2])}"
            )
        product = h_res if product is None else h_res @ product
        gain.names.append(name)
        gain.rows.append(float(product.sum(2).max()))
        gain.columns.append(float(product.sum(1).max()))

    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, HyperConnectionBase):
                hooks.enter_context(module.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        model(*args, **kwargs)
    if not gain.names:
        raise ValueError("no hyper-connection ran; give a model with layers.MHC modules, or one loaded with hc_streams")
    return gain


def _max_or_nan(values: list[float]) -> float:
    """Return the largest value, or NaN if there is one. Python's `max` can pass over a NaN."""
    return float(torch.tensor(values, dtype=torch.float64).max())
