"""Which models an offloaded cache can serve."""

from torch import nn

from ...layers.attention import Attention
from ...layers.state import ChunkState, KVState, declared_states


def check_offload_support(model: nn.Module, max_model_len: int) -> None:
    """Raise `ValueError` if the model's attention cannot stream its keys. The model may be on the meta device."""
    features = []
    for state in declared_states(model):
        if state.is_paged and type(state) not in (KVState, ChunkState):
            features.append(f"a {type(state).__name__}")
        elif isinstance(state, KVState):
            if state.window is not None and state.window < max_model_len:
                features.append(f"a sliding window of {state.window} tokens")
            if state.softcap is not None:
                features.append("attention with a soft cap")
    if any(isinstance(module, Attention) and module.sinks is not None for module in model.modules()):
        features.append("attention with sinks")
    if features:
        named = " or ".join(dict.fromkeys(features))
        raise ValueError(f"enable_cpu_offload cannot stream {named}; run this model without offload")
