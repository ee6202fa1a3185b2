"""The features that a config can turn on. A family names those that it implements, and the others are refused."""

from collections.abc import Callable
from dataclasses import dataclass

from .defaults import Entries
from .rope import ROPE_TABLE_NAMES

# A saved model with hyper-connections has a `model_type` of its own, or transformers would load it without them.
MHC_SUFFIX = "_mhc"

# Each of these is on if the entry of its name has a value.
_PLAIN_SWITCHES = ("dual_chunk_attention_config", "attention_chunk_size", "use_bidirectional_attention", "hc_streams")
SWITCHES = ("quantization_config", "partial_rotary_factor", "is_causal", "sliding_window", *_PLAIN_SWITCHES)


@dataclass(frozen=True)
class ConfigFeatures:
    """The features that a family implements."""

    rope_types: tuple[str, ...] = ()  # values of `rope_type`; a family with none has no RoPE
    activations: tuple[str, ...] = ()  # values of `hidden_act`
    switches: tuple[str, ...] = ()  # names from `SWITCHES`

    def __post_init__(self) -> None:
        if unknown := [name for name in self.switches if name not in SWITCHES]:
            raise ValueError(f"unknown switch {', '.join(unknown)}; the switches are {', '.join(SWITCHES)}")

    def optional_entries(self) -> list[str]:
        """Return the entries that a user may override although neither the file nor the defaults have them."""
        names = ["head_dim"]
        if self.rope_types:
            names += [*ROPE_TABLE_NAMES, "rope_theta"]
        if "hc_streams" in self.switches:
            names += ["hc_streams", "hc_sinkhorn_iters"]
        return names

    def refuse_others(self, entries: Entries, has_sliding_window: Callable[[Entries], bool]) -> None:
        """Refuse, by name, the first feature that the entries turn on and that is not among these."""
        rope = entries.get("rope_parameters") or {}
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        if rope_type not in (self.rope_types or ("default",)):
            implemented = ", ".join(self.rope_types) or "none for this family"
            raise ValueError(f"RoPE type {rope_type!r} is not supported; twinpass has {implemented}")

        if entries.get("quantization_config"):
            message = "quantised weights (quantization_config) are not supported; use the unquantised model"
            self._require("quantization_config", message)
        if rope.get("partial_rotary_factor", entries.get("partial_rotary_factor")) not in (None, 1):
            self._require("partial_rotary_factor", "partial_rotary_factor is not supported")

        if "hidden_act" in entries:
            activation = entries["hidden_act"]
            if ("silu" if activation == "swish" else activation) not in self.activations:
                implemented = ", ".join(self.activations) or "none for this family"
                raise ValueError(f"hidden_act {activation!r} is not supported; twinpass has {implemented}")

        if entries.get("is_causal") is False:
            self._require("is_causal", "is_causal: false is not supported")
        if has_sliding_window(entries):
            message = "a sliding window (sliding_window, use_sliding_window, layer_types) is not supported"
            self._require("sliding_window", message)
        for switch in _PLAIN_SWITCHES:
            if entries.get(switch):
                self._require(switch, f"{switch} is not supported")

    def _require(self, switch: str, message: str) -> None:
        if switch not in self.switches:
            raise ValueError(message)


# A block made of `Attention` and `MLP` or `MoE` implements these.
LLAMA_FEATURES = ConfigFeatures(
    rope_types=("default", "linear", "llama3", "yarn"),
    activations=("silu",),
    switches=("hc_streams",),
)
