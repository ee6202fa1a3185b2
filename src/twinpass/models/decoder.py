"""The one decoder, which trains and serves."""

from collections.abc import Container
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import ops
from ..layers import Block, LayerNorm, RMSNorm, RotaryEmbedding, RwkvBlock, Sequences
from ..layers.block import Residual
from ..layers.hooks import is_unmodified
from ..layers.hyper_residual import HyperConnection
from ..layers.residual import ResidualStream, add_and_normalise
from ..layers.rwkv import FirstValues
from ..ops.runtime.backend import wide_dtype
from .config import rope_frequencies
from .families import FAMILIES, Config, is_rwkv, setting


class Decoder(nn.Module):
    def __init__(self, config: Config, backend: str) -> None:
        super().__init__()
        block = FAMILIES[config.model_type].block
        # from_pretrained skips the random initialisation, which on the meta device imports the whole compiler stack.
        table = nn.Linear(config.hidden_size, config.vocab_size, bias=False).weight.detach()
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False, padding_idx=_padding_id(config))
        self.layers = nn.ModuleList(block(config, layer, backend) for layer in range(config.num_hidden_layers))
        self.backend, self.embedding_multiplier = backend, setting(config, "embedding_multiplier", 1)
        self.recompute = False
        self.streams: int | None = getattr(config, "hc_streams", None)
        if self.streams:
            connect = partial(HyperConnection, self.streams, config.hidden_size, config.hc_sinkhorn_iters)
            for number, layer in enumerate(self.layers):
                layer.attn_hc, layer.mlp_hc = connect(2 * number, backend), connect(2 * number + 1, backend)
        if is_rwkv(config):
            self.norm: nn.Module = LayerNorm(
                config.hidden_size, config.norm_eps, bias=config.norm_bias, backend=backend
            )
        else:
            self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, backend=backend)
        self.rotary_emb = None if is_rwkv(config) else RotaryEmbedding(*rope_frequencies(config))

    def forward(
        self, tokens: Tensor, seqs: Sequences, taps: Container[int] = (), tapped: dict[int, Tensor] | None = None
    ) -> Tensor:
        """`tokens[T]` to the hidden states after the final norm, `[T, hidden]`.

        The hidden states numbered in `taps` go into `tapped`. As in transformers, number i is the input of layer i, and
        the last number is the output of the final norm. With hyper-connections the others are `[T, n, hidden]`:
        the streams start as copies of the embedding, and their mean goes into the final norm.
        """
        x = self.embed_tokens(tokens)
        x = x if self.embedding_multiplier == 1 else x * self.embedding_multiplier
        shared = FirstValues() if self.rotary_emb is None else self.rotary_emb(x, seqs.positions)
        stream: Residual = ResidualStream(x[:, None].expand(-1, self.streams, -1).contiguous() if self.streams else x)
        for number, layer in enumerate(self.layers):
            if self.recompute and torch.is_grad_enabled():
                entered, stream = checkpoint(_advance, layer, stream, seqs, shared, use_reentrant=False)
            else:
                entered, stream = _advance(layer, stream, seqs, shared)
            if tapped is not None and number in taps:
                tapped[number] = entered
        if self.streams or not isinstance(stream, ResidualStream):
            x = stream.total()
            shares = x.new_full(x.shape[:2], 1 / x.shape[1], dtype=wide_dtype(x.dtype))
            stream = ResidualStream(ops.mhc_pre(x, shares, backend=self.backend))
        hidden = add_and_normalise(stream, self.norm)[0]
        if tapped is not None and len(self.layers) in taps:
            tapped[len(self.layers)] = hidden
        return hidden


def _advance(layer: nn.Module, stream: Residual, *args: Any) -> tuple[Tensor, Residual]:
    if is_unmodified(layer, Block) or is_unmodified(layer, RwkvBlock):
        return cast(Any, layer).advance(stream, *args)
    entered = stream.total()
    return entered, ResidualStream(layer(entered, *args))


def _padding_id(config: Config) -> int | None:
    """As in transformers, the padding token's embedding gets no gradient."""
    pad = getattr(config, "pad_token_id", None)
    return pad if isinstance(pad, int) and -config.vocab_size <= pad < config.vocab_size else None
