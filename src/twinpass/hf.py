"""Our MoE kernels inside a transformers model, with or without a PEFT adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from . import ops
from .lora.layouts import from_stacked
from .ops.moe.types import side_by_side
from .ops.runtime.backend import autocast_dtype, resolve_backend

__all__ = ["fuse", "unfuse"]

Model = TypeVar("Model", bound=nn.Module)

_WEIGHTS = ("gate_up_proj", "down_proj")
_PLAIN = {
    **{"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False},
    **{"has_post_expert_norm": False, "_is_expert_parallel": False},
}


def fuse(model: Model, *, backend: str = "auto") -> Model:
    """Run this instance's experts on `ops.moe_experts`, with PEFT's factors kept apart. Call it after adding adapters.

    No module or parameter is replaced: only methods of the instance are shadowed.
    """
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    experts = {name: module for name, module in modules.items() if is_experts(module)}
    if not experts:
        raise ValueError(
            f"a {type(model).__name__} has no stacked experts to fuse; give an MoE model of transformers 5"
        )
    for name, module in experts.items():
        _check(name, module, backend)
    wrappers: list[Any] = [module for module in modules.values() if getattr(module, "parameter_name", None) in _WEIGHTS]
    if not all(hasattr(wrapper, "_activate_lora") for wrapper in wrappers):
        raise ValueError("the experts' adapter is not a LoRA of PEFT 0.21 or 0.22's kind, so it cannot be fused")
    unfuse(model)
    fused = {module: _Fused(module, backend) for module in experts.values()}
    for wrapper in wrappers:
        if wrapper.get_base_layer() in fused:
            wrapper._activate_lora = _Lending(wrapper, fused[wrapper.get_base_layer()])
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`. A model that is not fused stays as it is."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, _Fused) and value.shadowed is not None:
                setattr(module, name, value.shadowed)
            elif isinstance(value, _Fused | _Lending):
                delattr(module, name)
    return model


def is_experts(module: nn.Module) -> bool:
    """Whether transformers has marked it as stacked experts."""
    return "is_concatenated" in vars(module)


def _check(name: str, experts: Any, backend: str) -> None:
    causes = [f"{flag}={not usual}" for flag, usual in _PLAIN.items() if getattr(experts, flag, usual) != usual]
    activation = getattr(experts, "act_fn", None)
    if activation is not F.silu and type(activation).__name__ not in ("SiLU", "SiLUActivation"):
        causes.append(f"the activation {type(activation).__name__}")
    if experts._apply_gate.__name__ != "_default_apply_gate":
        causes.append("a gate of their own")
    weights: list[Any] = [getattr(experts, weight, None) for weight in _WEIGHTS]
    if not causes and any(type(w) is not nn.Parameter or not w.is_floating_point() or w.itemsize < 2 for w in weights):
        causes.append("quantised or sharded weights")
    if causes:
        raise ValueError(f"the experts {name} have {' and '.join(causes)}; only plain SwiGLU experts can be fused")
    resolve_backend(backend, weights[0].device, weights[0].dtype)


class _Fused:
    """Installs itself as the experts' `forward`, or under accelerate's hook, as what that calls."""

    def __init__(self, experts: Any, backend: str) -> None:
        self.experts, self.backend = experts, backend
        self.lent: dict[str, ops.Factors | None] = {}
        name = "_old_forward" if "_old_forward" in vars(experts) else "forward"
        self.shadowed = vars(experts).get(name)
        setattr(experts, name, self)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = self.experts.gate_up_proj, self.experts.down_proj
        x = hidden_states if autocast_dtype(hidden_states) else hidden_states.to(down.dtype)
        lora = ops.ExpertLora(gate_up=self.lent.get("gate_up_proj"), down=self.lent.get("down_proj"))
        y = ops.moe_experts(x, gate_up, down, top_k_index, top_k_weights, lora=lora, backend=self.backend)
        return y.to(hidden_states.dtype)


class _Lending:
    """Stands in for the step in which PEFT builds the adapted weight. PEFT still decides which adapters are on."""

    def __init__(self, wrapper: Any, fused: _Fused) -> None:
        self.wrapper, self.fused = wrapper, fused

    @contextmanager
    def __call__(self, active_adapters: list[str]) -> Iterator[None]:
        own = self.wrapper
        parts = [
            ops.Factors(
                *from_stacked(own.lora_A[name].weight, own.lora_B[name].weight, own.num_experts), own.scaling[name]
            )
            for name in active_adapters
            if name in own.lora_A
        ]
        self.fused.lent[own.parameter_name] = side_by_side(parts)
        try:
            yield
        finally:
            del self.fused.lent[own.parameter_name]
