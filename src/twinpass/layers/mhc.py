"""Manifold-constrained hyper-connections (mHC) around any sublayer.

A hyper-connection widens the residual stream into n streams. For each token it computes three sets of coefficients:
`h_pre[n]` sums the streams into the sublayer's input, `h_post[n]` spreads the sublayer's output over them, and the
doubly stochastic `h_res[n, n]` mixes them with each other. Arguments and parameters have Liger-Kernel's names, in
which `hc` is n and `c` is the width of a stream.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.mhc import fused
from ..ops.mhc.arguments import MAX_STREAMS, MHCSettings, MHCWeights, check_settings, flatten_tokens
from ..ops.runtime.backend import expect_floats
from .quantized import all_weights

_INITIAL_ALPHA = 0.01
_OFF_DIAGONAL_LOGIT = -6.0  # Each stream starts by giving each other one a quarter of a percent.


class HyperConnectionBase(nn.Module):
    """The parameters and settings of one hyper-connection, which `MHC` and `HyperConnection` apply in their own ways.

    `phi[n * c, n * (n + 2)]` projects a token's streams to the logits of `h_pre`, `h_post` and `h_res`, in that order.
    An alpha scales each of the three, and `b[n * (n + 2)]` is their bias. All parameters but phi are fp32.
    """

    def __init__(
        self,
        *,
        hc: int,
        c: int,
        settings: MHCSettings,
        index: int,
        backend: str,
        alpha_shape: tuple[int, ...] = (),
        phi_dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(hc, int) or not 1 <= hc <= MAX_STREAMS:
            raise ValueError(f"hc must be an integer from 1 to {MAX_STREAMS}, not {hc!r}")
        if not isinstance(c, int) or c < 1:
            raise ValueError(f"c must be an integer of at least 1, not {c!r}")
        settings = check_settings(settings)
        self.hc = hc
        self.c = c
        self.index = index
        self.backend = backend
        # Each setting is an attribute, so that a user can change it afterwards.
        self.tmax = settings.tmax
        self.rms_eps = settings.rms_eps
        self.pre_eps = settings.pre_eps
        self.sinkhorn_eps = settings.sinkhorn_eps
        self.post_mult = settings.post_mult
        self.transpose = settings.transpose
        num_coefficients = hc * (hc + 2)
        self.phi = nn.Parameter(torch.empty(hc * c, num_coefficients, dtype=phi_dtype, device=device))
        self.b = nn.Parameter(self.phi.new_empty(num_coefficients, dtype=torch.float32))
        self.alpha_pre = nn.Parameter(self.b.new_empty(alpha_shape))
        self.alpha_post = nn.Parameter(self.b.new_empty(alpha_shape))
        self.alpha_res = nn.Parameter(self.b.new_empty(alpha_shape))
        if not self.phi.is_meta:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start close to a plain residual connection, with a small random phi."""
        for parameter, value in zip(self.gates, self.initial_weights(), strict=True):
            parameter.copy_(value)
        self.phi.normal_(0, 0.02)

    def initial_weights(self) -> MHCWeights:
        """Return values of the parameters, on the CPU, with which this acts as a plain residual connection."""
        alpha = torch.full(self.alpha_pre.shape, _INITIAL_ALPHA, device="cpu")
        return MHCWeights(
            phi=torch.zeros(self.phi.shape, device="cpu"),
            b=_plain_residual_bias(self.hc, self.index),
            alpha_pre=alpha,
            alpha_post=alpha.clone(),
            alpha_res=alpha.clone(),
        )

    @property
    def gates(self) -> MHCWeights:
        """The parameters, in the order in which the ops take them."""
        return MHCWeights(self.phi, self.b, self.alpha_pre, self.alpha_post, self.alpha_res)

    @property
    def settings(self) -> MHCSettings:
        """The current values of the settings, as the fused ops take them."""
        return MHCSettings(self.tmax, self.rms_eps, self.pre_eps, self.sinkhorn_eps, self.post_mult, self.transpose)

    def coefficients(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `h_pre[..., n]`, `h_post[..., n]` and `h_res[..., n, n]` for the streams `x[..., n, c]`.

        `h_res` comes as it is applied, whatever `transpose` is: its rows are the new streams and its columns the old.
        """
        h_pre, h_post, h_res = ops.mhc_coeffs(
            x,
            *self.gates,
            tmax=self.tmax,
            rms_eps=self.rms_eps,
            pre_eps=self.pre_eps,
            sinkhorn_eps=self.sinkhorn_eps,
            post_mult=self.post_mult,
            backend=self.backend,
        )
        if self.transpose:
            h_res = h_res.mT
        return h_pre, h_post, h_res

    def extra_repr(self) -> str:
        return f"hc={self.hc}, c={self.c}, tmax={self.tmax}"


def _plain_residual_bias(n: int, index: int) -> Tensor:
    """Return the `b[n * (n + 2)]` with which equal streams act as a plain residual: `h_pre` sums to 1, `h_post` is 1.

    `h_pre` favours stream `index % n`. If it favoured none, all streams would get equal gradients and stay copies.
    """
    favoured = (torch.arange(n, device="cpu") == index % n).to(torch.get_default_dtype())
    h_pre = (1 / n + favoured) / 2
    pre_bias = h_pre.logit(1e-4)
    post_bias = torch.zeros_like(h_pre)
    res_bias = _OFF_DIAGONAL_LOGIT * (1 - torch.eye(n, device="cpu"))
    return torch.cat([pre_bias, post_bias, res_bias.flatten()])


class MHC(HyperConnectionBase):
    """Wraps `layer`, which maps `[..., c]` to `[..., c]`, into a map of `hc` residual streams `[..., hc, c]`.

    Give the connections of a model a running `index`, so that they start by reading different streams. The parameters
    are made on the device of the layer's weights, and phi has their dtype unless there is a `phi_dtype`. `transpose`
    applies `h_res` transposed, and the other settings are those of `ops.mhc_coeffs`.
    """

    def __init__(
        self,
        layer: nn.Module,
        *,
        hc: int,
        c: int,
        tmax: int = 20,
        rms_eps: float = 1e-6,
        pre_eps: float = 0.0,
        sinkhorn_eps: float = 1e-6,
        post_mult: float = 2.0,
        transpose: bool = False,
        index: int = 0,
        phi_dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        settings = MHCSettings(
            tmax=tmax,
            rms_eps=rms_eps,
            pre_eps=pre_eps,
            sinkhorn_eps=sinkhorn_eps,
            post_mult=post_mult,
            transpose=transpose,
        )
        layer_dtype, layer_device = _dtype_and_device(layer)
        super().__init__(
            hc=hc,
            c=c,
            settings=settings,
            index=index,
            backend=backend,
            phi_dtype=phi_dtype or layer_dtype,
            device=layer_device,
        )
        self.layer = layer

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return the new streams, in the shape of `x[..., hc, c]`. The other arguments go to the layer.

        If the layer returns a tuple, its first item is mixed into the streams, and the rest are returned after them.
        """
        if x.shape[-2:] != (self.hc, self.c):
            raise ValueError(f"x must have shape [..., {self.hc}, {self.c}], not {list(x.shape)}")
        is_flat = x.ndim == 3  # The ops take [T, hc, c]. Any other shape is flattened for them and then restored.
        layer_shape = (*x.shape[:-2], self.c)
        x_in, pending_mix = fused.enter(flatten_tokens(x, 2), self.gates, self.settings, self.backend)
        if not is_flat:
            x_in = x_in.view(layer_shape)
        result = self._sublayer(x_in, *args, **kwargs)
        update = result[0] if isinstance(result, tuple) else result
        expect_floats("the layer's output", update, layer_shape, x)
        streams, _ = fused.leave(pending_mix, flatten_tokens(update, 1))
        if not is_flat:
            streams = streams.view(x.shape)
        return (streams, *result[1:]) if isinstance(result, tuple) else streams

    def _sublayer(self, x_in: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call the layer on `x_in[..., c]`. A subclass can override this to check or cast that input."""
        return self.layer(x_in, *args, **kwargs)


def _dtype_and_device(layer: Any) -> tuple[torch.dtype, torch.device]:
    """Return the dtype and device of the layer's first floating weight, or torch's defaults if it has none."""
    weights = all_weights(layer) if isinstance(layer, nn.Module) else []
    example = next((weight for weight in weights if weight.dtype.is_floating_point), torch.empty(0))
    return example.dtype, example.device
