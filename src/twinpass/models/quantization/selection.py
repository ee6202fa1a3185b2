"""Which of a model's weights are quantised, and which stay floats."""

from collections.abc import Sequence

from torch import nn

from ...layers.gated_delta import GatedDeltaNet
from ...layers.moe import MoE
from ...layers.quantized import is_transposed, quantizable_weight_names
from ...layers.rwkv import TimeMix
from ..checkpoint.files import HEAD
from .patterns import Patterns

# These projections are too small to save any memory, and an error in one reaches a whole head or a whole sublayer.
_DELICATE_PROJECTIONS: dict[type[nn.Module], tuple[str, ...]] = {
    MoE: ("shared_expert_gate",),
    GatedDeltaNet: ("in_proj_a", "in_proj_b", "in_proj_ba"),
    TimeMix: ("w1", "w2", "a1", "a2", "v1", "v2", "g1", "g2"),
}


def weights_to_quantize(model: nn.Module) -> list[str]:
    """Return the names of the weights that a model holds quantised if it is asked to, or if its checkpoint does.

    Those are all projections and experts but the head, the routers and the delicate projections above.
    """
    floats = {HEAD}
    for prefix, module in model.named_modules():
        for layer_class, projections in _DELICATE_PROJECTIONS.items():
            if isinstance(module, layer_class):
                floats |= {f"{prefix}.{projection}.weight" for projection in projections}
    return [name for name in quantizable_weight_names(model) if name not in floats]


def without_matches(names: Sequence[str], keep_float: Sequence[str]) -> list[str]:
    """Return the names in which none of these regular expressions is found. Each must be found in some name."""
    kept: set[str] = set()
    for pattern in keep_float:
        matcher = Patterns([pattern], "keep_float", anywhere=True)
        found = {name for name in names if matcher.first_match([name]) is not None}
        if not found:
            raise ValueError(f"keep_float has {pattern!r}, which is in no quantised weight's name, such as {names[0]}")
        kept |= found
    return [name for name in names if name not in kept]


def transposed_weights(model: nn.Module) -> set[str]:
    """Return the names of the experts' weights that are `[E, in, out]` as floats. Quantised, all are `[E, out, in]`."""
    return {name for name in quantizable_weight_names(model) if is_transposed(model, name)}
