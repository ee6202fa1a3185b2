"""The one decoder, which trains and serves every family."""

from collections.abc import Container
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import ops
from ..layers import Sequences
from ..layers.block import Residual
from ..layers.embedding import ScaledEmbedding
from ..layers.hooks import is_unmodified
from ..layers.hyper_residual import HyperConnection
from ..layers.residual import ResidualStream, add_and_normalise
from ..ops.runtime.backend import wide_dtype
from .checkpointing import Checkpointer
from .families import Config, family_of


class Decoder(nn.Module):
    """The embedding, the family's layers and the final norm, under transformers' names."""

    def __init__(self, config: Config, backend: str) -> None:
        super().__init__()
        family = family_of(config)
        self.backend = backend
        self.embedding_multiplier = family.embedding_multiplier(config)
        self.streams: int | None = getattr(config, "hc_streams", None)  # of hyper-connections
        self.recompute = False  # whether the backward pass computes each layer again
        self.offload_inputs: bool | None = None  # whether their inputs wait on the host; None decides by their size
        self.recompute_attention = False  # whether attention runs again too, so that its output is not kept
        self._new_shared = family.new_shared
        self._fused_block = family.fused_block

        self.embed_tokens = _build_embedding(config, family.embedding_scale(config))
        self.layers = nn.ModuleList(family.block(config, layer, backend) for layer in range(config.num_hidden_layers))
        if self.streams:
            sizes = (self.streams, config.hidden_size, config.hc_sinkhorn_iters)
            for number, layer in enumerate(self.layers):
                if not hasattr(layer, "attn_hc"):
                    raise ValueError(
                        f"hc_streams is not supported: a {type(layer).__name__} takes no hyper-connections"
                    )
                layer.attn_hc = HyperConnection(*sizes, 2 * number, backend)
                layer.mlp_hc = HyperConnection(*sizes, 2 * number + 1, backend)
        self.norm = family.build_final_norm(config, backend)
        self.rotary_emb = family.build_rotary_embedding(config)

    def forward(
        self,
        tokens: Tensor,
        seqs: Sequences,
        taps: Container[int] = (),
        tapped: dict[int, Tensor] | None = None,
        last_layer_seqs: Sequences | None = None,
    ) -> Tensor:
        """Map `tokens [T]` to the hidden states after the final norm, `[T, hidden]`.

        The hidden states numbered in `taps` go into `tapped`. As in transformers, number i is the input of layer i, and
        the last number is the output of the final norm. With hyper-connections the others are `[T, n, hidden]`:
        the n streams start as copies of the embedding, and their mean goes into the final norm.

        The last layer gets `last_layer_seqs` if they are given, and the result then has their `attended_rows` alone.
        """
        x = self.embed_tokens(tokens)
        if self.embedding_multiplier != 1:
            x = x * self.embedding_multiplier
        shared = self._shared_by_layers(x, seqs)
        if self.streams:
            x = x[:, None].expand(-1, self.streams, -1).contiguous()

        stream: Residual = ResidualStream(x)
        is_checkpointed = self.recompute and torch.is_grad_enabled()
        checkpointer = None
        if is_checkpointed:
            checkpointer = Checkpointer(x, len(self.layers), self.offload_inputs, self.recompute_attention)
        del x  # or the first layer's input would stay on the GPU
        for number, layer in enumerate(self.layers):
            if last_layer_seqs is not None and number == len(self.layers) - 1:
                seqs = last_layer_seqs
            advance = partial(self._advance, layer, seqs=seqs, shared=shared)
            layer_input, stream = advance(stream) if checkpointer is None else checkpointer.run(advance, stream)
            if tapped is not None and number in taps:
                tapped[number] = layer_input

        if self.streams or not isinstance(stream, ResidualStream):
            stream = ResidualStream(self._mean_of_streams(stream.total()))
        hidden = add_and_normalise(stream, self.norm)[0]
        if tapped is not None and len(self.layers) in taps:
            tapped[len(self.layers)] = hidden
        return hidden

    def _shared_by_layers(self, x: Tensor, seqs: Sequences) -> Any:
        """Return what every layer of this pass is handed: RoPE's cos and sin, an object of the family's, or None."""
        rotary_emb = self.rotary_emb
        if rotary_emb is not None:
            return rotary_emb(x, seqs.positions)
        return None if self._new_shared is None else self._new_shared()

    def _advance(self, layer: nn.Module, stream: Residual, seqs: Sequences, shared: Any) -> tuple[Tensor, Residual]:
        """Run one layer, and return the value that entered it and the stream that leaves it.

        An unmodified block leaves its last addition open, for the next norm to fuse. Any other layer is called as a
        module, so that its hooks and its own `forward` run.
        """
        if is_unmodified(layer, self._fused_block):
            return cast(Any, layer).advance(stream, seqs, shared)
        layer_input = stream.total()
        return layer_input, ResidualStream(layer(layer_input, seqs, shared))

    def _mean_of_streams(self, x: Tensor) -> Tensor:
        """Reduce the hyper-connections' streams `[T, n, hidden]` to `[T, hidden]`."""
        num_tokens, num_streams = x.shape[:2]
        shares = x.new_full((num_tokens, num_streams), 1 / num_streams, dtype=wide_dtype(x.dtype))
        return ops.mhc_pre(x, shares, backend=self.backend)


def _build_embedding(config: Config, scale: float) -> nn.Embedding:
    """Build the embedding, which multiplies its rows by `scale`."""
    # from_pretrained skips the random initialisation, which on the meta device imports the whole compiler stack.
    table = nn.Linear(config.hidden_size, config.vocab_size, bias=False).weight.detach()
    if scale == 1:
        return nn.Embedding.from_pretrained(table, freeze=False, padding_idx=_padding_id(config))
    embedding = ScaledEmbedding.from_pretrained(table, freeze=False, padding_idx=_padding_id(config))
    embedding.scale = scale
    return embedding


def _padding_id(config: Config) -> int | None:
    """Return the padding token's id, if it is a valid one. As in transformers, its embedding gets no gradient."""
    token_id = getattr(config, "pad_token_id", None)
    return token_id if isinstance(token_id, int) and -config.vocab_size <= token_id < config.vocab_size else None
