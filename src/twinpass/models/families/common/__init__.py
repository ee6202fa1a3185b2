"""What the families are made from: the `Family` class, and the parts of a transformer that most of them share."""

from .blocks import build_attention, build_block
from .checks import check_expert_counts, check_flags, check_positive_integers, check_positive_numbers
from .defaults import Config, TransformersDefaults
from .family import UNLIMITED_CONTEXT, Family, OptimiserRecipe
from .features import LLAMA_FEATURES, MHC_SUFFIX, WINDOWED_FEATURES, ConfigFeatures
from .layer_types import FULL_ATTENTION, LINEAR_ATTENTION, SLIDING_ATTENTION, refuse_windows_by_layer
from .weights import WeightPlan
from .wrappers import Wrapper

__all__ = [
    "FULL_ATTENTION",
    "LINEAR_ATTENTION",
    "LLAMA_FEATURES",
    "MHC_SUFFIX",
    "SLIDING_ATTENTION",
    "UNLIMITED_CONTEXT",
    "WINDOWED_FEATURES",
    "Config",
    "ConfigFeatures",
    "Family",
    "OptimiserRecipe",
    "TransformersDefaults",
    "WeightPlan",
    "Wrapper",
    "build_attention",
    "build_block",
    "check_expert_counts",
    "check_flags",
    "check_positive_integers",
    "check_positive_numbers",
    "refuse_windows_by_layer",
]
