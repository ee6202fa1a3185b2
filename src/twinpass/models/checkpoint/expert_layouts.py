"""The layouts in which checkpoints store experts."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

_GATE_UP = ".experts.gate_up_proj"


class Piece(NamedTuple):
    """Where in our model a stored tensor goes."""

    name: str
    part: tuple[int | slice, ...] = ()


def pieces(wanted: Mapping[str, Tensor], stored: Container[str]) -> dict[str, Piece]:
    """By stored name, all that a checkpoint must hold. Each MoE block takes the layout of which most is there."""
    found = {name: Piece(name) for name in wanted}
    for block in [name.removesuffix(_GATE_UP) for name in wanted if name.endswith(_GATE_UP)]:
        experts, rows, _ = wanted[block + _GATE_UP].shape
        layout = max(_layouts(block, experts, rows // 2), key=lambda own: sum(name in stored for name in own))
        for name in {piece.name for piece in layout.values()}:
            del found[name]
        found |= layout
        if f"{block}.router.weight" in found and f"{block}.router.layer.weight" in stored:
            found[f"{block}.router.layer.weight"] = found.pop(f"{block}.router.weight")
    return found


def _layouts(block: str, experts: int, inner: int) -> Iterator[dict[str, Piece]]:
    """Stacked, per expert, qwen3_moe_fused's, and Granite's on the hub."""
    gate_up, down = block + _GATE_UP, f"{block}.experts.down_proj"
    parts = {"gate": (gate_up, slice(inner)), "up": (gate_up, slice(inner, None)), "down": (down, slice(None))}
    yield {gate_up: Piece(gate_up), down: Piece(down)}
    yield {
        f"{block}.experts.{expert}.{part}_proj.weight": Piece(name, (expert, rows))
        for expert in range(experts)
        for part, (name, rows) in parts.items()
    }
    yield {f"{block}.{part}_proj.weight": Piece(name, (slice(None), rows)) for part, (name, rows) in parts.items()}
    yield {f"{block}.input_linear.weight": Piece(gate_up), f"{block}.output_linear.weight": Piece(down)}
