"""Dense projections, and the checks of whether a fused kernel may stand in for them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils import dlpack

from .. import ops
from ..ops.lora.frozen import FrozenProjection, project
from ..ops.quantized import QuantizedWeight
from ..ops.quantized.stacking import can_stack, stack_and_share, stacked_view
from ..ops.quantized.weight import ROW_TENSORS
from ..ops.runtime.backend import autocast_dtype, needs_grad, use_triton
from .hooks import is_unmodified
from .lora import LoRAWeights, as_dense_lora


class Linear(nn.Linear):
    """An `nn.Linear` that runs on `ops.linear` and can carry a LoRA adapter.

    `lora` is an adapter that belongs to the model and can train. `served_lora` holds the adapters that requests have
    asked for, and the engine sets it for one step at a time. `weight` may be a `QuantizedWeight`.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = False, *, backend: str = "auto") -> None:
        super().__init__(in_features, out_features, bias)
        self.backend = backend
        self.lora: LoRAWeights | None = None
        self.served_lora: ops.DenseLora | None = None

    def forward(self, input: Tensor) -> Tensor:
        """Project `input[..., in_features]` to `[..., out_features]`."""
        x = input if input.ndim == 2 else input.reshape(-1, self.in_features)
        if self.lora is not None and self.is_frozen_for(x):
            output = project(x, [self.as_frozen(len(x))], backend=self.backend)
        else:
            output = ops.linear(x, self.weight, self.bias, lora=self.served_lora, backend=self.backend)
            if self.lora is not None:
                keep = self.lora.dropout_mask(x.shape[0])
                adapter_input = (x if keep is None else x * keep).to(output.dtype)
                lora = as_dense_lora(self.lora.factors(keep), output.dtype)
                output = ops.add_lora(output, adapter_input, lora, backend=self.backend)
        return output if input.ndim == 2 else output.view(*input.shape[:-1], self.out_features)

    def is_frozen_for(self, x: Tensor) -> bool:
        """Return whether the kernels of `ops.lora.frozen` can project inputs with the device and dtype of x."""
        if self.served_lora is not None or needs_grad(self.weight, self.bias) or torch.compiler.is_compiling():
            return False
        needs_no_cast = self.weight.dtype == x.dtype and autocast_dtype(x) in (None, x.dtype)
        return needs_no_cast and use_triton(self.backend, x)

    def as_frozen(self, tokens: int) -> FrozenProjection:
        """Return the weights and the adapter as `ops.lora.frozen` takes them, with any dropout mask newly drawn."""
        adapter = self.lora
        factors = None if adapter is None else adapter.factors(adapter.dropout_mask(tokens))
        return FrozenProjection(self.weight, self.bias, factors)


def can_run_frozen(linears: Sequence[nn.Module], x: Tensor) -> bool:
    """Return whether `ops.lora.frozen` should stand in for calls of these modules, in a pass on inputs like x.

    With no gradient to take and no adapter, it would gain nothing.
    """
    if not (torch.is_grad_enabled() or any(getattr(linear, "lora", None) is not None for linear in linears)):
        return False
    return all(
        isinstance(linear, Linear) and is_unmodified(linear, Linear) and linear.is_frozen_for(x) for linear in linears
    )


def lay_end_to_end(linears: Sequence[nn.Module]) -> None:
    """Move the weights of projections of one input into one storage, so that one product can serve them all.

    Nothing but the weights refers to that storage. If they are moved or sharded later, it is freed, and each projection
    has its own product again.
    """
    weights = [linear.weight for linear in linears if isinstance(linear, Linear)]
    if len(weights) < len(linears) or any(type(weight) not in (nn.Parameter, QuantizedWeight) for weight in weights):
        return
    if not can_stack(weights) or stacked_view(weights) is not None:
        return
    stored = weights[0].codes if isinstance(weights[0], QuantizedWeight) else weights[0]
    with torch.inference_mode(stored.is_inference()):  # The caller's mode must not change the weights' kind.
        stack_and_share(weights)
    for linear in linears:
        linear.register_state_dict_post_hook(_give_weight_its_own_storage)


def _give_weight_its_own_storage(linear: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    """Have a state dict's weight fill its storage, as safetensors' `save_model` requires. It keeps its memory."""
    for key in (f"{prefix}weight", *(f"{prefix}weight.{name}" for name in ROW_TENSORS)):
        tensor = state.get(key)
        if type(tensor) is Tensor and not tensor.is_meta and tensor.nbytes < tensor.untyped_storage().nbytes():
            state[key] = dlpack.from_dlpack(dlpack.to_dlpack(tensor))


def is_plain_linear(linear: nn.Module) -> bool:
    """Return whether the module is exactly a `Linear`, with no hooks and no adapter, so that its weights say it all."""
    return can_skip_call(linear) and linear.served_lora is None


def can_skip_call(linear: nn.Module) -> bool:
    """Return whether `ops.linear` of the module's weights and its `served_lora` equals calling it."""
    return is_unmodified(linear, Linear) and linear.lora is None


def project_split_k(linear: nn.Module, x: Tensor) -> Tensor:
    """Return `linear(x)` as `[T, out]`, or where that is faster, as fp32 split-K parts `[S, T, out]` that sum to it."""
    if isinstance(linear, Linear) and can_skip_call(linear):
        return ops.linear_parts(x, linear.weight, linear.bias, lora=linear.served_lora, backend=linear.backend)
    return linear(x)
