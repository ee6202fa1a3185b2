"""Twinpass's MoE kernels inside a transformers model, with or without a PEFT adapter.

PEFT adapts stacked experts by building `weight + scale * B @ A` for all of them at every call. `fuse` hands the factors
to `ops.moe_experts` instead, which applies them only to the tokens that each expert gets. It does so by shadowing two
methods on the instances: the experts' `forward`, and the `_activate_lora` of PEFT's wrappers around them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import ops
from .lora.layouts import from_stacked
from .ops.moe.arguments import ClampedSwiglu, side_by_side
from .ops.moe.reference import clamped_swiglu
from .ops.runtime.backend import autocast_dtype, resolve_backend

__all__ = ["fuse", "unfuse"]

Model = TypeVar("Model", bound=nn.Module)

_WEIGHT_NAMES = ("gate_up_proj", "down_proj")
_BIAS_NAMES = ("gate_up_proj_bias", "down_proj_bias")
# The flags with which transformers describes a module of experts, and the values that our kernels implement.
_SUPPORTED_FLAGS = {"has_gate": True, "has_post_expert_norm": False, "_is_expert_parallel": False}
# The layouts that our kernels read, as `(is_transposed, is_concatenated)`.
_HALVES_LAYOUT = (False, True)  # `[E, 2 * I, H]`, with all of gate and then all of up
_GPT_OSS_LAYOUT = (True, False)  # `[E, H, 2 * I]`, with gate and up in alternate columns


def fuse(model: Model, *, backend: str = "auto") -> Model:
    """Run this model's experts on `ops.moe_experts`, with PEFT's factors kept apart. Call it after adding adapters.

    No module or parameter is replaced, and no class is changed, so other models are not affected.
    """
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    experts_by_name = {name: module for name, module in modules.items() if is_experts(module)}
    if not experts_by_name:
        raise ValueError(
            f"a {type(model).__name__} has no stacked experts to fuse; give an MoE model of transformers 5"
        )
    for name, experts in experts_by_name.items():
        _check_fusable(name, experts, backend)
    wrappers: list[Any] = [module for module in modules.values() if _is_peft_wrapper(module)]
    if not all(hasattr(wrapper, "_activate_lora") for wrapper in wrappers):
        raise ValueError("the experts' adapter is not a LoRA of PEFT 0.21 or 0.22's kind, so it cannot be fused")

    unfuse(model)
    fused_forwards = {experts: _FusedForward.install(experts, backend) for experts in experts_by_name.values()}
    for wrapper in wrappers:
        experts = wrapper.get_base_layer()
        if experts in fused_forwards:
            wrapper._activate_lora = _ActivateFactors(wrapper, fused_forwards[experts])
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`. A model that is not fused stays as it is."""
    for module in model.modules():
        for name, attribute in list(vars(module).items()):
            if isinstance(attribute, _FusedForward) and attribute.shadowed is not None:
                setattr(module, name, attribute.shadowed)
            elif isinstance(attribute, _FusedForward | _ActivateFactors):
                delattr(module, name)
    return model


def is_experts(module: nn.Module) -> bool:
    """Return whether transformers has marked the module as one of stacked experts."""
    return "is_concatenated" in vars(module)


def _is_peft_wrapper(module: nn.Module) -> bool:
    """Return whether the module is PEFT's wrapper for a parameter that has the name of an experts' weight."""
    return getattr(module, "parameter_name", None) in _WEIGHT_NAMES


def _check_fusable(name: str, experts: Any, backend: str) -> None:
    """Raise unless our kernels compute what these experts do, on their device and in their dtype."""
    obstacles = []
    for flag, supported in _SUPPORTED_FLAGS.items():
        if getattr(experts, flag, supported) != supported:
            obstacles.append(f"{flag}={not supported}")
    layout = (experts.is_transposed, experts.is_concatenated)
    if layout not in (_HALVES_LAYOUT, _GPT_OSS_LAYOUT):
        obstacles.append(f"is_transposed={experts.is_transposed} with is_concatenated={experts.is_concatenated}")
    elif not _has_default_gate(experts):
        if not _has_clamped_gate(experts):
            obstacles.append("a gate of their own")
    elif layout == _GPT_OSS_LAYOUT:  # The default gate takes two halves, and our kernels would alternate.
        obstacles.append("is_transposed=True with the default gate")
    elif not _is_silu(activation := getattr(experts, "act_fn", None)):
        obstacles.append(f"the activation {type(activation).__name__}")
    weight_names = _WEIGHT_NAMES + _BIAS_NAMES if experts.has_bias else _WEIGHT_NAMES
    if not obstacles and not all(_is_plain_weight(getattr(experts, weight, None)) for weight in weight_names):
        obstacles.append("quantised or sharded weights")
    if obstacles:
        raise ValueError(
            f"the experts {name} have {' and '.join(obstacles)}; only SwiGLU experts and gpt-oss's can be fused"
        )
    resolve_backend(backend, experts.gate_up_proj.device, experts.gate_up_proj.dtype)


def _is_silu(activation: Any) -> bool:
    return activation is F.silu or type(activation).__name__ in ("SiLU", "SiLUActivation")


def _has_default_gate(experts: Any) -> bool:
    """Return whether the experts multiply `act_fn` of the first half of their projection by the second half."""
    return experts._apply_gate.__name__ == "_default_apply_gate"


def _has_clamped_gate(experts: Any) -> bool:
    """Return whether the experts' own gate is `ClampedSwiglu`, by trying it on values within and beyond its limit."""
    if not all(isinstance(getattr(experts, name, None), int | float) for name in ClampedSwiglu._fields):
        return False
    clamp = ClampedSwiglu(experts.alpha, experts.limit)
    values = clamp.limit * torch.tensor([-3, -0.6, -0.1, 0.2, 0.7, 3], dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid(values, values, indexing="ij")
    projected = torch.stack([gate, up], 2).flatten(1) if experts.is_transposed else torch.cat([gate, up], 1)
    return torch.allclose(experts._apply_gate(projected).double(), clamped_swiglu(gate, up, clamp))


def _is_plain_weight(weight: Any) -> bool:
    """Return whether this is an ordinary parameter, not a subclass, of floats with 16 bits or more."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize >= 2


class _FusedForward:
    """Stands in for the `forward` of one module of experts.

    It is a class and not a closure, so that a deep copy of the model gets one that uses the copy's weights.
    """

    def __init__(self, experts: Any, backend: str, shadowed: Any) -> None:
        self.experts = experts
        self.backend = backend
        self.shadowed = shadowed  # the attribute of the instance that this has replaced, if there was one
        self.active_factors: dict[str, ops.Factors | None] = {}  # by weight name, while PEFT's wrapper is running

    @classmethod
    def install(cls, experts: nn.Module, backend: str) -> "_FusedForward":
        """Make one the experts' `forward`, or if accelerate has hooked them, the `_old_forward` that its hook calls."""
        name = "_old_forward" if "_old_forward" in vars(experts) else "forward"
        fused_forward = cls(experts, backend, shadowed=vars(experts).get(name))
        setattr(experts, name, fused_forward)
        return fused_forward

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return `[T, hidden]`: for each token, the outputs of its experts `[T, k]`, summed with weights `[T, k]`."""
        experts = self.experts
        down = experts.down_proj
        x = hidden_states if autocast_dtype(hidden_states) else hidden_states.to(down.dtype)
        factors = self.active_factors
        lora = ops.ExpertLora(gate_up=factors.get("gate_up_proj"), down=factors.get("down_proj"))
        output = ops.moe_experts(
            x,
            experts.gate_up_proj,
            down,
            top_k_index,
            top_k_weights,
            lora=lora,
            gate_up_bias=experts.gate_up_proj_bias if experts.has_bias else None,
            down_bias=experts.down_proj_bias if experts.has_bias else None,
            clamp=None if _has_default_gate(experts) else ClampedSwiglu(experts.alpha, experts.limit),
            transposed=experts.is_transposed,
            backend=self.backend,
        )
        return output.to(hidden_states.dtype)


class _ActivateFactors:
    """Stands in for `_activate_lora`, the context in which PEFT's wrapper gives the experts an adapted weight.

    It gives the fused forward the factors instead. PEFT still decides which adapters are active.
    """

    def __init__(self, wrapper: Any, fused_forward: _FusedForward) -> None:
        self.wrapper = wrapper
        self.fused_forward = fused_forward

    @contextmanager
    def __call__(self, active_adapters: list[str]) -> Iterator[None]:
        wrapper = self.wrapper
        adapters = []
        for name in active_adapters:
            if name in wrapper.lora_A:
                a, b = from_stacked(wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts)
                adapters.append(ops.Factors(a, b, wrapper.scaling[name]))
        self.fused_forward.active_factors[wrapper.parameter_name] = side_by_side(adapters)
        try:
            yield
        finally:
            del self.fused_forward.active_factors[wrapper.parameter_name]
