"""Under which names a family's quantised checkpoints are written.

transformers renames the tensors of a float checkpoint as it needs. Quantised ones it finds, as vLLM does, only under
the names that the family has on the hub, and the experts only as separate matrices.
"""

from dataclasses import dataclass

from .expert_layouts import ExpertLayout, per_expert_layout


@dataclass(frozen=True)
class QuantizedNames:
    """How one family names the tensors of a quantised checkpoint.

    Attributes:
        expert_layout: Names each expert's three matrices. It is None if no quantised format has such a layout for them.
        renames: Parts of the other tensors' names, each with what stands for it on the hub.
        transformers_reads_experts: Whether transformers can join these matrices into its stacked experts.
        has_file_format: Whether the family has quantised checkpoints at all.
    """

    expert_layout: ExpertLayout | None = per_expert_layout
    renames: tuple[tuple[str, str], ...] = ()
    transformers_reads_experts: bool = True
    has_file_format: bool = True

    def on_hub(self, name: str) -> str:
        """Return the name under which a tensor of the model is written."""
        for part, hub_part in self.renames:
            name = name.replace(part, hub_part)
        return name
