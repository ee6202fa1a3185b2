"""The layouts in which checkpoints store experts.

Our model holds a block's experts in two parameters: `gate_up_proj [E, 2 * intermediate, hidden]`, with the gate's rows
first, and `down_proj [E, hidden, intermediate]`. Transposed experts are only ever stored as the model holds them.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .files import Destination

_GATE_UP = ".experts.gate_up_proj"


class ExpertBlock(NamedTuple):
    """One of the model's MoE modules."""

    name: str
    num_experts: int
    intermediate_size: int

    @property
    def gate_up(self) -> str:
        """The name of the parameter that holds the gate and up projections."""
        return self.name + _GATE_UP

    @property
    def down(self) -> str:
        """The name of the parameter that holds the down projections."""
        return f"{self.name}.experts.down_proj"

    def projections(self) -> dict[str, tuple[str, slice]]:
        """Return, for each of the three projections, its parameter's name and its rows in each expert."""
        return {
            "gate_proj": (self.gate_up, slice(self.intermediate_size)),
            "up_proj": (self.gate_up, slice(self.intermediate_size, None)),
            "down_proj": (self.down, slice(None)),
        }


# A layout names the tensors in which a checkpoint stores a block's experts, and says where each of them goes.
ExpertLayout = Callable[[ExpertBlock], dict[str, Destination]]


def stacked_layout(block: ExpertBlock) -> dict[str, Destination]:
    """Name the experts as transformers 5 and our model hold them."""
    return {block.gate_up: Destination(block.gate_up), block.down: Destination(block.down)}


def per_expert_layout(block: ExpertBlock) -> dict[str, Destination]:
    """Name the experts as most checkpoints on the hub do, with three matrices for each."""
    return {
        f"{block.name}.experts.{expert}.{projection}.weight": Destination(parameter, (expert, rows))
        for expert in range(block.num_experts)
        for projection, (parameter, rows) in block.projections().items()
    }


def per_projection_layout(block: ExpertBlock) -> dict[str, Destination]:
    """Name the experts as the package qwen3_moe_fused does, with one stack for each of the three projections."""
    return {
        f"{block.name}.{projection}.weight": Destination(parameter, (slice(None), rows))
        for projection, (parameter, rows) in block.projections().items()
    }


EXPERT_LAYOUTS: tuple[ExpertLayout, ...] = (stacked_layout, per_expert_layout, per_projection_layout)


def find_destinations(
    parameters: Mapping[str, Tensor], stored: Container[str], layouts: Sequence[ExpertLayout]
) -> dict[str, Destination]:
    """Name every tensor that a checkpoint must hold, and where it goes. `stored` has the names that it does hold.

    Each MoE block takes the layout of which most is stored, so that a missing tensor is reported by its own name.
    """
    destinations = {name: Destination(name) for name in parameters}
    for name, parameter in parameters.items():
        if not name.endswith(_GATE_UP):
            continue
        num_experts, gate_up_rows, _ = parameter.shape
        block = ExpertBlock(name.removesuffix(_GATE_UP), num_experts, gate_up_rows // 2)
        candidates = [layout(block) for layout in layouts]
        best = max(candidates, key=lambda candidate: len([name for name in candidate if name in stored]))
        for replaced in {destination.parameter for destination in best.values()}:
            del destinations[replaced]
        destinations |= best
    return destinations
