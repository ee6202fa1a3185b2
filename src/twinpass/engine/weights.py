"""Writing new values into a model's weights, and moving them off the GPU."""

import gc
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..layers.residual import Sublayer
from ..models import CausalLM
from ..models.checkpoint.files import describe_mismatches

Named = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def matched(model: CausalLM, named: Named) -> dict[str, Tensor]:
    """The checked values, under one name for each weight."""
    pairs = list(named.items() if isinstance(named, Mapping) else named) if isinstance(named, Iterable) else [named]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs):
        raise ValueError(
            "update_weights takes names with tensors, as `named_parameters()` or `state_dict()` gives them"
        )
    own = dict(model.named_parameters(remove_duplicate=False))
    for name, value in pairs:
        if type(value) not in (Tensor, torch.nn.Parameter) or not value.is_floating_point() or value.is_meta:
            raise ValueError(f"{name} must be a plain floating tensor with data; call full_tensor() on a sharded one")
        if value.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor")
    shapes = {name: tuple(own[name].shape) for name, _ in pairs if name in own}
    if faults := describe_mismatches({name: tuple(value.shape) for name, value in pairs}, shapes):
        raise ValueError(f"the new weights do not fit the model; {faults}")
    found: dict[int, tuple[str, Tensor]] = {}
    for name, value in pairs:
        earlier = found.setdefault(id(own[name]), (name, value))[1]
        if earlier is not value and not torch.equal(earlier, value.to(earlier.device)):
            raise ValueError(f"{name} is given twice, or is tied to another name, with different values")
    return dict(found.values())


def move(model: CausalLM, device: torch.device) -> None:
    for module in model.modules():
        if isinstance(module, Sublayer):
            module.stacked = None
    model.to(device)


@torch.inference_mode(False)
def vacate(model: CausalLM) -> None:
    move(model, torch.device("cpu"))
    gc.collect()
    torch.cuda.empty_cache()
