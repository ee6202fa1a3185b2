"""One decoder for every family of models, and the readers of its configs, checkpoints and tokenizers."""

from .causal_lm import CausalLM
from .load import load_model

__all__ = ["CausalLM", "load_model"]
