"""Putting right what PEFT has done to our MoE layers, so that its adapter is the one that transformers' model gets.

Our router is an `nn.Linear` and transformers' is not, so `target_modules="all-linear"` wraps ours as a projection. In
some families PEFT would adapt the weight of transformers' router too, and in the others it would leave that alone.
"""

import logging
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn

from ...layers.moe import MoE, Router, Routing
from ...layers.quantized import quantized_weights
from ..causal_lm import CausalLM

logger = logging.getLogger(__name__)


def correct_moe_layers(model: CausalLM, peft_config: Any) -> None:
    """Make the routers that PEFT has just wrapped work, or unwrap them. Raise if it has missed quantised experts."""
    _check_quantized_experts(model, peft_config)
    wrapped = {
        f"{name}.{moe.router_name}": moe
        for name, moe in model.named_modules()
        if isinstance(moe, MoE) and _is_wrapped_as_projection(getattr(moe, moe.router_name))
    }
    if not wrapped:
        return
    router_name = next(iter(wrapped.values())).router_name
    if isinstance(peft_config, LoraConfig) and _names_a_parameter(router_name, model):
        for moe in wrapped.values():
            _route_after_adapter(getattr(moe, router_name))
        return

    remedy = f"to adapt them, give target_parameters=['{router_name}.weight']"
    if isinstance(peft_config.target_modules, str):
        raise ValueError(f"target_modules matches the routers, where transformers could not load the adapter; {remedy}")
    for moe in wrapped.values():
        setattr(moe, router_name, getattr(moe, router_name).get_base_layer())
    peft_config.target_modules = {target for target in peft_config.target_modules if not _matches(target, [*wrapped])}
    logger.warning("The routers get no adapter from target_modules, as in transformers' model; %s.", remedy)


def _check_quantized_experts(model: CausalLM, peft_config: Any) -> None:
    """Raise if the config names quantised experts, or else warn if there are any. PEFT sees only parameters."""
    names = [name for name in quantized_weights(model) if ".experts." in name]
    if any(_matches(target, names) for target in getattr(peft_config, "target_parameters", None) or ()):
        raise ValueError("PEFT cannot adapt quantised experts; load the model again, and call lora.add or lora.load")
    if names:
        logger.warning("PEFT gives quantised experts no adapter. twinpass.lora.add does.")


def _matches(target: str, names: Sequence[str]) -> bool:
    """Return whether one of PEFT's targets is any of these names, or the end of one."""
    return any(f".{name}".endswith(f".{target}") for name in names)


def _is_wrapped_as_projection(layer: nn.Module) -> bool:
    """Return whether a layer is one of PEFT's that changes its module's output, and not a parameter."""
    return hasattr(layer, "base_layer") and not hasattr(layer, "parameter_name")


def _names_a_parameter(router_name: str, model: CausalLM) -> bool:
    """Return whether PEFT takes this target for the router's weight, on transformers' model of the same type."""
    probe = LoraConfig(target_modules=[router_name])
    without_layers: Any = nn.Module()
    without_layers.config = model.config
    convert_peft_config_for_transformers(probe, without_layers, conversions=None)
    return bool(probe.target_parameters)


def _route_after_adapter(layer: nn.Module) -> None:
    """Hook PEFT's layer, so that its router gives it logits to add to, and the experts are chosen from the sum."""
    layer.register_forward_pre_hook(_ask_for_logits)
    layer.register_forward_hook(_choose_experts, always_call=True)


def _ask_for_logits(layer: Any, inputs: Any) -> None:
    layer.logits_hook = layer.base_layer.register_forward_hook(_logits_alone)


def _logits_alone(router: nn.Module, inputs: Any, routing: Routing) -> Tensor:
    return routing.logits


def _choose_experts(layer: Any, inputs: Any, logits: Tensor | None) -> Routing | None:
    """Return the routing for the adapted `logits[T, E]`. They are None if the call has raised."""
    vars(layer).pop("logits_hook").remove()
    if logits is None:
        return None
    router: Router = layer.get_base_layer()
    return router.choose_experts(logits)
