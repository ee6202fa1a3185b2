"""`Family`: all that differs between one kind of model and another."""

from collections.abc import Callable, Container, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ....layers import Block, RMSNorm, RotaryEmbedding
from ....ops.quantized import Weight
from ...checkpoint.expert_layouts import EXPERT_LAYOUTS, ExpertLayout, find_destinations
from ...checkpoint.files import Destination, StoredNames
from ...checkpoint.quantized_names import QuantizedNames
from ...checkpoint.source import Source
from .checks import check_positive_integers, check_positive_numbers, complete_hyper_connections, complete_transformer
from .defaults import Config, Entries
from .features import LLAMA_FEATURES, ConfigFeatures
from .layer_types import SLIDING_ATTENTION, override_layer_lists
from .rope import RotaryEmbeddings, override_rope, override_rope_by_layer_type, rope_context_length, rope_frequencies
from .weights import InitialValue, WeightPlan, random_weights, read_weights
from .wrappers import TEXT_PREFIXES, Wrapper

UNLIMITED_CONTEXT = 2**30  # the context length of a model that has no positions
_MULTIPLIERS = ("embedding_multiplier", "logits_scaling")  # that the model applies if a family's defaults have them


@dataclass(frozen=True)
class OptimiserRecipe:
    """How AdamW trains a family. Vectors, biases and the embedding never decay."""

    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    no_decay: tuple[str, ...] = ()  # how the names end of further weights that do not decay
    lr_factors: tuple[tuple[str, float], ...] = ()  # how a weight's name ends, and the factor on its learning rate


@dataclass(frozen=True)
class Family:
    """A kind of model: its block, the configs that it takes, and how its weights are stored.

    The keywords' defaults and the methods are those of a transformer like Llama. A family that differs passes
    keywords, or subclasses this and overrides methods.

    Attributes:
        block: Builds one layer from the config, the layer's number and the back end. The layer is called as
            `layer(x, seqs, shared)` and maps `[T, hidden]` to `[T, hidden]`.
        defaults: The entries that the family reads, with the values that they have where a config leaves them out.
        tokenizers: The tokenizer classes that `AutoTokenizer` would take as they are named. Loading those directly
            spares the import of torch's compiler.
        features: The config features that the family implements. A config that turns on any other is refused.
        in_transformers: False keeps the family from transformers' classes even if those have its `model_type`.
        new_shared: For a family with no RoPE, makes the `shared` of one forward pass. Without either, that is None.
        fused_block: The exact class of the layers whose `advance` the decoder calls, to fuse their last addition with
            the next layer's norm.
        expert_layouts: The ways in which a checkpoint may store the experts.
        quantized_names: How a quantised checkpoint that twinpass writes names its tensors.
        optimiser: The recipe that `train.Optimiser` follows.
        zero_centered_final_norm: Whether the final norm scales by 1 + weight.
        wrappers: The multimodal checkpoints in which the family may be the text model.
        unused_tensors: How the names begin of stored tensors that the model does not run, such as "mtp.". Saving
            copies them.
        unused_layers_entry: The config's count of the layers among those tensors. It is saved as 0 if they are not.
        fp32_weights: How the names end of the weights and buffers that stay in fp32 in a model of 16 bits.
        initial_values: By how its name ends, the number with which a new weight or buffer is filled, or a function
            that fills `(tensor, generator)`. Others are normal if matrices, 0 if biases or the weights of zero-centred
            norms, and 1 if any other vector.
    """

    block: Callable[[Config, int, str], nn.Module]
    defaults: Mapping[str, Any]
    tokenizers: tuple[str, ...]
    _: KW_ONLY
    features: ConfigFeatures = LLAMA_FEATURES
    in_transformers: bool = True
    new_shared: Callable[[], Any] | None = None
    fused_block: type[nn.Module] = Block
    expert_layouts: tuple[ExpertLayout, ...] = EXPERT_LAYOUTS
    quantized_names: QuantizedNames = field(default_factory=QuantizedNames)
    optimiser: OptimiserRecipe = OptimiserRecipe()
    zero_centered_final_norm: bool = False
    wrappers: tuple[Wrapper, ...] = ()
    unused_tensors: tuple[str, ...] = ()
    unused_layers_entry: str | None = None
    fp32_weights: tuple[str, ...] = ()
    initial_values: Mapping[str, InitialValue] = field(default_factory=dict)

    # The config

    def complete_config(self, entries: Entries, overrides: Entries, file: Path) -> Entries:
        """Apply a user's overrides to the entries of `file` and the defaults, check them, and add derived sizes."""
        merged = override_layer_lists(entries, overrides)
        merged.pop("rope_scaling", None)
        override = override_rope_by_layer_type if self._has_rope_by_layer_type else override_rope
        merged["rope_parameters"] = override(entries, overrides)
        self.features.refuse_others(merged, self.has_sliding_window)
        merged = complete_hyper_connections(complete_transformer(merged))
        check_positive_numbers(merged, *(name for name in _MULTIPLIERS if name in self.defaults))
        return merged

    def has_sliding_window(self, entries: Entries) -> bool:
        """Return whether any layer has a window. Many configs name one that no layer uses."""
        if entries.get("layer_types"):
            return SLIDING_ATTENTION in entries["layer_types"]
        if not entries.get("use_sliding_window", True):
            return False
        first_windowed_layer = entries.get("max_window_layers", 0)
        return first_windowed_layer < entries["num_hidden_layers"] and bool(entries.get("sliding_window"))

    def check_config(self, config: Config) -> None:
        """Refuse what shows only once transformers' class has brought the entries to one spelling, or added some."""
        if not self.features.rope_types:
            return
        entries = config.to_dict()
        self.features.refuse_others(entries, self.has_sliding_window)
        if self.has_sliding_window(entries):
            check_positive_integers({"sliding_window": None} | entries, "sliding_window")
        for layer_type in set(config.layer_types) if self._has_rope_by_layer_type else [None]:
            frequencies, _ = rope_frequencies(config, layer_type)
            if not frequencies.isfinite().all():
                raise ValueError(f"the RoPE parameters {config.rope_parameters} give no finite frequencies")

    def window(self, config: Config, layer: int) -> int | None:
        """Return how many tokens a layer's query sees, itself included, or None if it sees all before it."""
        if "sliding_window" not in self.features.switches:
            return None
        layer_types = getattr(config, "layer_types", None)
        if layer_types and layer_types[layer] != SLIDING_ATTENTION:
            return None
        return config.sliding_window or None

    def context_length(self, config: Config) -> int:
        """Return the most tokens that a sequence may have."""
        return rope_context_length(config) if self.features.rope_types else config.max_position_embeddings

    # The model around the blocks

    def embedding_multiplier(self, config: Config) -> float:
        """Return the factor on the embeddings, which is the entry of this name in a family whose defaults have it."""
        return config.embedding_multiplier if "embedding_multiplier" in self.defaults else 1

    def embedding_scale(self, config: Config) -> float:
        """Return the factor that the embedding module itself applies, rounded to its dtype, as Gemma's does."""
        return 1

    def logits_soft_cap(self, config: Config) -> float | None:
        """Return the bound c of the logits `c * tanh(logits / c)`, or None if they have none."""
        return None

    def logits_scaling(self, config: Config) -> float:
        """Return the divisor of the logits, which is the entry of this name in a family whose defaults have it."""
        return config.logits_scaling if "logits_scaling" in self.defaults else 1

    def output_router_logits(self, config: Config) -> bool:
        """Return whether a forward pass adds the load-balancing loss unless its caller says otherwise."""
        return config.output_router_logits if "output_router_logits" in self.defaults else False

    def build_final_norm(self, config: Config, backend: str) -> nn.Module:
        """Build the norm between the last layer and the head."""
        return RMSNorm(config.hidden_size, config.rms_norm_eps, self.zero_centered_final_norm, backend=backend)

    def build_rotary_embedding(self, config: Config) -> nn.Module | None:
        """Build the module that makes the layers' `shared` from `(x, positions)`, if the family has RoPE."""
        if not self.features.rope_types:
            return None
        if not self._has_rope_by_layer_type:
            return RotaryEmbedding(*rope_frequencies(config))
        layer_types = dict.fromkeys(config.layer_types)
        return RotaryEmbeddings({name: RotaryEmbedding(*rope_frequencies(config, name)) for name in layer_types})

    def rope_key(self, config: Config, layer: int) -> str | None:
        """Return which of several RoPEs a layer takes, or None if the model has one."""
        return config.layer_types[layer] if self._has_rope_by_layer_type else None

    @property
    def _has_rope_by_layer_type(self) -> bool:
        return "rope_by_layer_type" in self.features.switches

    # The weights

    def read_weights(self, plan: WeightPlan, source: Source) -> dict[str, Weight]:
        """Read the planned weights from a checkpoint, and return them by name. A tied head may be left out."""
        return read_weights(plan, source, self.find_destinations, self.stored_names(plan.config))

    def stored_names(self, config: Config) -> StoredNames:
        """Return how a checkpoint's names may differ from the model's, and which tensors the model does not run."""
        other_modules = [prefix for wrapper in self.wrappers for prefix in wrapper.other_prefixes]
        return StoredNames(TEXT_PREFIXES if self.wrappers else (), (*self.unused_prefixes(config), *other_modules))

    def unused_prefixes(self, config: Config) -> tuple[str, ...]:
        """Return `unused_tensors`. A family overrides this if they depend on the config."""
        return self.unused_tensors

    def find_destinations(self, parameters: Mapping[str, Tensor], stored: Container[str]) -> dict[str, Destination]:
        """Name every tensor that a checkpoint must hold, and where it goes. `stored` has the names that it holds."""
        return find_destinations(parameters, stored, self.expert_layouts)

    def initial_weights(self, plan: WeightPlan, seed: int) -> dict[str, Weight]:
        """Draw the planned weights of a new model, and return them by name."""
        return random_weights(plan, seed, self.initial_values)

    def avoid_zero_weights(self, config: Config) -> None:
        """Change the config, if need be, so that `initial_weights` makes no matrix zero."""

    def saved_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights under the names, and in the shapes, that `save_pretrained` writes."""
        return weights

    def write_pth(self, config: Config, get_weights: Callable[[], dict[str, Tensor]], file: Path) -> None:
        """Write the weights as a `.pth` file, if the family has such a format."""
        raise ValueError(f"save_pth is for RWKV models, not {config.model_type}; use save_pretrained")
