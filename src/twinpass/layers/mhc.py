"""Manifold-constrained hyper-connections around any sublayer."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.mhc import fused
from ..ops.mhc.checks import MAX_STREAMS, check_settings
from ..ops.mhc.layout import flatten_tokens
from ..ops.mhc.types import MHCSettings, MHCWeights
from ..ops.runtime.backend import expect_floats

_ALPHA = 0.01
_OFF_DIAGONAL = -6.0  # each stream starts by giving each other one a quarter of a percent


def residual_bias(n: int, index: int) -> Tensor:
    """The b with which equal streams act as a plain residual: `h_pre` sums to 1, and `h_post` is 1.

    `h_pre` favours stream `index % n`. If it favoured none, all streams would get equal gradients and stay copies.
    """
    pre = (1 / n + (torch.arange(n, device="cpu") == index % n)) / 2
    res = _OFF_DIAGONAL * (1 - torch.eye(n, device="cpu"))
    return torch.cat([pre.logit(1e-4), torch.zeros_like(pre), res.flatten()])


class Gated(nn.Module):
    """The parameters of one hyper-connection. All but phi are fp32."""

    def __init__(
        self, hc: int, c: int, settings: MHCSettings, index: int, backend: str, scalar: tuple[int, ...] = (),
        dtype: torch.dtype | None = None, device: torch.device | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        if not isinstance(hc, int) or not 1 <= hc <= MAX_STREAMS:
            raise ValueError(f"hc must be an integer from 1 to {MAX_STREAMS}, not {hc!r}")
        if not isinstance(c, int) or c < 1:
            raise ValueError(f"c must be an integer of at least 1, not {c!r}")
        self.hc, self.c, self.index, self.backend = hc, c, index, backend
        self.tmax, self.rms_eps, self.pre_eps, self.sinkhorn_eps, self.post_mult, self.transpose = check_settings(
            settings
        )
        self.phi = nn.Parameter(torch.empty(hc * c, hc * (hc + 2), dtype=dtype, device=device))
        self.b = nn.Parameter(self.phi.new_empty(hc * (hc + 2), dtype=torch.float32))
        self.alpha_pre, self.alpha_post, self.alpha_res = (nn.Parameter(self.b.new_empty(scalar)) for _ in range(3))
        if not self.phi.is_meta:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for parameter, value in zip(self.gates, self.initial(), strict=True):
            parameter.copy_(value)
        self.phi.normal_(0, 0.02)

    def initial(self) -> MHCWeights:
        """Values on the CPU that make this a plain residual connection."""
        alphas = (torch.full(self.alpha_pre.shape, _ALPHA, device="cpu") for _ in range(3))
        return MHCWeights(torch.zeros(self.phi.shape, device="cpu"), residual_bias(self.hc, self.index), *alphas)

    @property
    def gates(self) -> MHCWeights:
        return MHCWeights(self.phi, self.b, self.alpha_pre, self.alpha_post, self.alpha_res)

    @property
    def settings(self) -> MHCSettings:
        return MHCSettings(self.tmax, self.rms_eps, self.pre_eps, self.sinkhorn_eps, self.post_mult, self.transpose)

    def coefficients(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`h_pre`, `h_post`, and `h_res` as it is applied: `[..., to, from]`."""
        options = self.settings._asdict()
        transpose = options.pop("transpose")
        h_pre, h_post, h_res = ops.mhc_coeffs(x, *self.gates, **options, backend=self.backend)
        return h_pre, h_post, h_res.mT if transpose else h_res

    def extra_repr(self) -> str:
        return f"hc={self.hc}, c={self.c}, tmax={self.tmax}"


class MHC(Gated):
    """Wraps `layer`, a map of `[..., c]`, into one of `hc` residual streams `[..., hc, c]`.

    Further arguments go to the layer. If it returns a tuple, its first item is mixed and the rest are passed on. Give
    the connections of a model a running `index`, so that they start by reading different streams.
    """

    def __init__(
        self, layer: nn.Module, *, hc: int, c: int, tmax: int = 20, rms_eps: float = 1e-6, pre_eps: float = 0.0,
        sinkhorn_eps: float = 1e-6, post_mult: float = 2.0, transpose: bool = False, index: int = 0,
        phi_dtype: torch.dtype | None = None, backend: str = "auto",
    ) -> None:  # fmt: skip
        settings = MHCSettings(tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult, transpose)
        weights = layer.parameters() if isinstance(layer, nn.Module) else ()
        like = next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))
        super().__init__(hc, c, settings, index, backend, (), phi_dtype or like.dtype, like.device)
        self.layer = layer

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.shape[-2:] != (self.hc, self.c):
            raise ValueError(f"x must have shape [..., {self.hc}, {self.c}], not {list(x.shape)}")
        shape = (*x.shape[:-2], self.c)
        x_in, waiting = fused.enter(flatten_tokens(x, 2), self.gates, self.settings, self.backend)
        result = self._sublayer(x_in if x.ndim == 3 else x_in.view(shape), *args, **kwargs)
        update = result[0] if isinstance(result, tuple) else result
        expect_floats("the layer's output", update, shape, x)
        out = fused.leave(waiting, flatten_tokens(update, 1))[0]
        out = out if x.ndim == 3 else out.view(x.shape)
        return (out, *result[1:]) if isinstance(result, tuple) else out

    def _sublayer(self, x_in: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.layer(x_in, *args, **kwargs)
