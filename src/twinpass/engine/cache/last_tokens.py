"""Pruning the last layer to the tokens that are sampled from.

Of a prompt's other tokens, later steps need only the last layer's keys and values. So that layer stores those for every
token, and then attends, projects and runs its MLP for each sequence's last token alone, as in a decode step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layers import Sequences
from ...layers.attention import Attention, FusedQKVAttention, GatedAttention
from ...layers.block import Block
from ...layers.rotary import AnyRope
from ...layers.state import KVState, LayerCache, StepLayout
from ...layers.state.kv import KVBatch, Norms, refuse_dropout
from ...models import CausalLM


def prunable_state(model: CausalLM) -> KVState | None:
    """Return the last layer's KV state if that layer can be pruned, and otherwise None.

    Only our own classes qualify, because a subclass may mix tokens outside attention, or have an op of its own.
    """
    layer = model.model.layers[-1]
    if type(layer) is not Block or model.model.streams:
        return None
    if type(layer.mixer) not in (Attention, FusedQKVAttention, GatedAttention):
        return None
    state = layer.mixer.state
    return state if type(state) is KVState else None


def layout_of_last_tokens(layout: StepLayout) -> StepLayout:
    """Return the layout of a step in which each of the sequences brings only its last token."""
    return layout._replace(
        counts=np.ones_like(layout.counts), positions=layout.lengths - 1, sequence_ids=np.arange(len(layout.counts))
    )


class LastTokens(Sequences):
    """The step's S sequences as the last layer gets them. Attention takes T tokens, and returns `[S, heads, dim]`.

    `cache` is the layer's, with the batch of all T tokens. `last_batch` has each sequence's last token alone, and
    `last_rows[S]` says where those are among the T.
    """

    def __init__(self, cache: LayerCache, last_batch: KVBatch, last_rows: Tensor) -> None:
        self.attended_rows = last_rows
        self._all_tokens = cache
        self._last_tokens = cache._replace(batch=last_batch)

    def attend(
        self,
        state: KVState,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: Norms,
        rope: AnyRope,
        dropout: float = 0.0,
        **options: Any,
    ) -> Tensor:
        refuse_dropout(dropout)
        return self.attend_stacked(state, torch.cat([q, k, v], 1), norms, rope, **options)

    def attend_stacked(self, state: KVState, qkv: Tensor, norms: Norms, rope: AnyRope, **options: Any) -> Tensor:
        q = state.store(self._all_tokens, qkv, norms, rope)
        return state.attend_stored(self._last_tokens, q[self.attended_rows], **options)
