"""What the families are made from: the `Family` class, and the parts of a transformer that most of them share."""

from .blocks import build_attention, build_block
from .checks import check_expert_counts, check_positive_integers, check_positive_numbers
from .defaults import Config, TransformersDefaults
from .family import UNLIMITED_CONTEXT, Family, OptimiserRecipe
from .features import LLAMA_FEATURES, MHC_SUFFIX, ConfigFeatures
from .weights import WeightPlan

__all__ = [
    "LLAMA_FEATURES",
    "MHC_SUFFIX",
    "UNLIMITED_CONTEXT",
    "Config",
    "ConfigFeatures",
    "Family",
    "OptimiserRecipe",
    "TransformersDefaults",
    "WeightPlan",
    "build_attention",
    "build_block",
    "check_expert_counts",
    "check_positive_integers",
    "check_positive_numbers",
]
