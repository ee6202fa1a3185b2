"""RWKV-7, and RWKV-X, which puts blocks of sparse attention (MoBA) between those of RWKV-7."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ....layers import ChannelMix, ChunkAttention, LayerNorm, RwkvBlock, TimeMix
from ....layers.rwkv import FirstValues
from ....layers.sequences import ChunkState, WkvState
from ....ops.quantized import Weight
from ...checkpoint.quantized_names import QuantizedNames
from ...checkpoint.source import Source
from ..common import UNLIMITED_CONTEXT, Config, Family, OptimiserRecipe, WeightPlan
from .config import DEFAULTS, FEATURES, complete_config
from .initialisation import initial_weights
from .layouts import as_fla
from .pth import warn_of_assumed_chunking, write_pth
from .weights import read_weights

# The authors do not decay the low-rank factors or the bonus `r_k`, and train the decay's bias at twice the rate.
_AUTHORS_OPTIMISER = OptimiserRecipe(
    betas=(0.9, 0.99),
    eps=1e-18,
    no_decay=("att.r_k", *(f"att.{gate}{factor}.weight" for gate in "wavg" for factor in "12")),
    lr_factors=(("att.w0", 2.0),),
)


def rwkv(config: Config, layer: int, backend: str) -> RwkvBlock:
    """Build a block of time mixing and channel mixing. The `moba_layers` have attention in place of the former."""
    if layer in config.moba_layers:
        state = ChunkState(layer, config.num_heads, config.head_dim, config.moba_chunk_size, config.moba_past_chunks)
        mixer: nn.Module = ChunkAttention(state, backend=backend)
        intermediate_size = config.moba_intermediate_size
    else:
        mixer = _build_time_mix(config, layer, backend)
        intermediate_size = config.intermediate_size
    return RwkvBlock(
        mixer,
        ChannelMix(layer, config.hidden_size, intermediate_size, backend=backend),
        config.hidden_size,
        config.norm_eps,
        bias=config.norm_bias,
        normalises_input=config.norm_first and layer == 0,
        backend=backend,
    )


def _build_time_mix(config: Config, layer: int, backend: str) -> TimeMix:
    """Build a layer's time mixing. The first has no gate on its values, which the later ones mix into theirs."""
    is_first = all(earlier in config.moba_layers for earlier in range(layer))
    value_rank = None if is_first else config.v_low_rank_dim
    ranks = (config.decay_low_rank_dim, config.a_low_rank_dim, value_rank, config.gate_low_rank_dim)
    return TimeMix(WkvState(layer, config.num_heads, config.head_dim), ranks, config.group_norm_eps, backend=backend)


class RwkvFamily(Family):
    """RWKV shares little with a transformer: it has its own config, final norm, files and initialisation."""

    def complete_config(self, entries: dict[str, Any], overrides: dict[str, Any], file: Path) -> dict[str, Any]:
        """Apply the overrides and check the entries. The result is an RWKV-X if it has attention blocks."""
        if file.suffix == ".pth" and entries["moba_layers"]:
            warn_of_assumed_chunking(file, overrides)
        return complete_config(entries, overrides)

    def context_length(self, config: Config) -> int:
        """Return no limit, whatever the config states, since RWKV has no positions."""
        return UNLIMITED_CONTEXT

    def build_final_norm(self, config: Config, backend: str) -> nn.Module:
        """Build the layer norm before the head."""
        return LayerNorm(config.hidden_size, config.norm_eps, bias=config.norm_bias, backend=backend)

    def read_weights(self, plan: WeightPlan, source: Source) -> dict[str, Weight]:
        """Read a `.pth` file of the authors, or a folder of flash-linear-attention."""
        return read_weights(plan, source)

    def initial_weights(self, plan: WeightPlan, seed: int) -> dict[str, Weight]:
        """Draw new weights by the recipe that the config's `rwkv_init` names."""
        return initial_weights(plan, plan.config.rwkv_init, seed)

    def avoid_zero_weights(self, config: Config) -> None:
        """Choose random matrices, since the authors' recipe starts many at zero."""
        config.rwkv_init = "random"

    def saved_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights in flash-linear-attention's layout."""
        return as_fla(weights)

    def write_pth(self, config: Config, get_weights: Callable[[], dict[str, Tensor]], file: Path) -> None:
        """Write the model as its authors' code reads it."""
        write_pth(get_weights(), config, file)


_FAMILY = RwkvFamily(
    block=rwkv,
    defaults=DEFAULTS,
    tokenizers=("PreTrainedTokenizerFast", "TokenizersBackend"),
    features=FEATURES,
    in_transformers=False,
    new_shared=FirstValues,
    fused_block=RwkvBlock,
    quantized_names=QuantizedNames(has_file_format=False),
    optimiser=_AUTHORS_OPTIMISER,
)
MODEL_TYPES = {"rwkv7": _FAMILY, "rwkv_x": _FAMILY}
