"""The rows of the dense families other than Qwen's."""

from .row import FamilyRow

ROWS = {
    "llama": FamilyRow("llama", {"attention_bias": True, "mlp_bias": True}),
}
