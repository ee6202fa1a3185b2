"""One decoder for every family, and the readers of its checkpoints."""

from .causal_lm import CausalLM
from .load import load_model

__all__ = ["CausalLM", "load_model"]
