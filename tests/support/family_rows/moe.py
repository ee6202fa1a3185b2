"""The rows of the families with experts, other than Qwen's."""

from .row import FamilyRow

ROWS = {
    "granitemoe": FamilyRow("granitemoe"),
}
