"""The features that a config can turn on. A family names those that it implements, and the others are refused."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .defaults import Entries
from .layer_types import FULL_ATTENTION, LINEAR_ATTENTION, SLIDING_ATTENTION
from .rope import LOCAL_BASE, ROPE_TABLE_NAMES, USE_LONG_FACTOR, is_by_layer_type, rope_tables

# A saved model with hyper-connections has a `model_type` of its own, or transformers would load it without them.
MHC_SUFFIX = "_mhc"

# Each of these is on if the entry of its name has a value.
_PLAIN_SWITCHES = ("dual_chunk_attention_config", "attention_chunk_size", "use_bidirectional_attention", "hc_streams")
SWITCHES = (
    "quantization_config",
    "partial_rotary_factor",
    "rope_by_layer_type",
    "is_causal",
    "sliding_window",
    LINEAR_ATTENTION,
    *_PLAIN_SWITCHES,
)


@dataclass(frozen=True)
class ConfigFeatures:
    """The features that a family implements."""

    rope_types: tuple[str, ...] = ()  # values of `rope_type`; a family with none has no RoPE
    activations: tuple[str, ...] = ()  # values of the entry that `activation_entry` names
    switches: tuple[str, ...] = ()  # names from `SWITCHES`
    activation_entry: str = "hidden_act"

    def __post_init__(self) -> None:
        if unknown := [name for name in self.switches if name not in SWITCHES]:
            raise ValueError(f"unknown switch {', '.join(unknown)}; the switches are {', '.join(SWITCHES)}")

    def plus(self, *switches: str, rope_types: tuple[str, ...] = ()) -> "ConfigFeatures":
        """Return these features with further switches and types of RoPE."""
        return replace(self, switches=(*self.switches, *switches), rope_types=(*self.rope_types, *rope_types))

    def optional_entries(self) -> list[str]:
        """Return the entries that a user may override although neither the file nor the defaults have them."""
        names = ["head_dim"]
        if self.rope_types:
            names += [*ROPE_TABLE_NAMES, "rope_theta"]
        if "longrope" in self.rope_types:
            names.append(USE_LONG_FACTOR)
        if "partial_rotary_factor" in self.switches:
            names.append("partial_rotary_factor")
        if "rope_by_layer_type" in self.switches:
            names.append(LOCAL_BASE)
        if "sliding_window" in self.switches:
            names.append("layer_types")
        if LINEAR_ATTENTION in self.switches:
            names += ["layer_types", "full_attention_interval"]
        if "hc_streams" in self.switches:
            names += ["hc_streams", "hc_sinkhorn_iters"]
        return names

    def refuse_others(self, entries: Entries, has_sliding_window: Callable[[Entries], bool]) -> None:
        """Refuse, by name, the first feature that the entries turn on and that is not among these."""
        self._refuse_other_rope(entries)
        if entries.get("quantization_config"):
            message = (
                "quantised weights (quantization_config) are not supported in this family; use the unquantised model"
            )
            self._require("quantization_config", message)

        if self.activation_entry in entries:
            activation = entries[self.activation_entry]
            if ("silu" if activation == "swish" else activation) not in self.activations:
                implemented = ", ".join(self.activations) or "none for this family"
                raise ValueError(f"{self.activation_entry} {activation!r} is not supported; twinpass has {implemented}")

        if entries.get("is_causal") is False:
            self._require("is_causal", "is_causal: false is not supported")
        for layer_type in entries.get("layer_types") or ():
            if layer_type not in (FULL_ATTENTION, SLIDING_ATTENTION):
                switch = LINEAR_ATTENTION if layer_type == LINEAR_ATTENTION else None
                self._require(switch, f"layer_types has {layer_type!r}, which is not supported in this family")
        if has_sliding_window(entries):
            message = "a sliding window (sliding_window, use_sliding_window, layer_types) is not supported"
            self._require("sliding_window", message)
        for switch in _PLAIN_SWITCHES:
            if entries.get(switch):
                self._require(switch, f"{switch} is not supported")

    def _refuse_other_rope(self, entries: Entries) -> None:
        if is_by_layer_type(entries.get("rope_parameters")):
            self._require("rope_by_layer_type", "rope_parameters for each type of layer are not supported")
        for table in rope_tables(entries.get("rope_parameters")):
            rope_type = table.get("rope_type", table.get("type", "default"))
            if rope_type not in (self.rope_types or ("default",)):
                implemented = ", ".join(self.rope_types) or "none for this family"
                raise ValueError(f"RoPE type {rope_type!r} is not supported; twinpass has {implemented}")
            if table.get("partial_rotary_factor", entries.get("partial_rotary_factor")) not in (None, 1):
                self._require("partial_rotary_factor", "partial_rotary_factor is not supported")

    def _require(self, switch: str | None, message: str) -> None:
        if switch not in self.switches:
            raise ValueError(message)


# A block made of `Attention` and `MLP` or `MoE` implements these.
LLAMA_FEATURES = ConfigFeatures(
    rope_types=("default", "linear", "llama3", "yarn"),
    activations=("silu",),
    switches=("hc_streams", "quantization_config"),
)
# `build_attention` gives each layer its window, in a family that has these.
WINDOWED_FEATURES = LLAMA_FEATURES.plus("sliding_window")
