"""The decoder's pass over a padded batch `[B, T]`, given as transformers' models take it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...layers import Packed
from ...layers.moe import MoE, Routing, recording_routings
from ..batches import flatten
from ..causal_lm import CausalLM
from ..config import check_lengths
from ..families import family_of

# Other ways to say where packed sequences begin, which collators give beside `position_ids`.
_BOUNDARY_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# These change nothing that a text model computes in one pass.
_IDLE_ARGUMENTS = ("use_cache", "token_type_ids", "mm_token_type_ids")
# Why each of these is refused, unless it is None or False.
_REFUSED_ARGUMENTS = {
    "inputs_embeds": "it takes token ids alone, so PEFT's prompt learning does not work; use LoRA",
    "past_key_values": "it keeps no cache; sample with twinpass.LLM",
    "output_attentions": "its attention never forms the weights",
    "output_hidden_states": "get them from twinpass.LLM, with SamplingParams(hidden_states='all')",
}


class PaddedPass(NamedTuple):
    """What the decoder gave for the N tokens that the mask keeps."""

    hidden: Tensor  # [N, hidden]
    is_kept: Tensor  # [B, T]
    routings: list[Routing]  # of each MoE layer, if they were asked for

    def padded(self, rows: Tensor) -> Tensor:
        """Return `rows[N, width]` as `[B, T, width]`, with zeros for the masked tokens."""
        shape = (*self.is_kept.shape, rows.shape[1])
        if len(rows) == self.is_kept.numel():
            return rows.reshape(shape)
        return rows.new_zeros(shape).index_put((self.is_kept,), rows)

    def router_logits(self) -> tuple[Tensor, ...]:
        """Return each MoE layer's logits as `[B * T, experts]`."""
        return tuple(self.padded(routing.logits).flatten(0, 1) for routing in self.routings)


def run_padded(
    model: CausalLM,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    output_router_logits: bool | None = None,
    **other_arguments: Any,
) -> PaddedPass:
    """Run the model's decoder on the tokens that the mask keeps. A new sequence begins wherever `position_ids` is 0."""
    _check_other_arguments(other_arguments, has_position_ids=position_ids is not None)
    batch = flatten(
        input_ids,
        attention_mask=attention_mask,
        labels=None,
        position_ids=position_ids,
        vocab_size=model.config.vocab_size,
    )
    check_lengths(model.config, batch.lengths)
    if output_router_logits is None:
        output_router_logits = family_of(model.config).output_router_logits(model.config)
    moe_layers = [module for module in model.modules() if isinstance(module, MoE)] if output_router_logits else []
    routers = [getattr(moe, moe.router_name) for moe in moe_layers]  # with whatever PEFT has put around them
    is_kept = batch.is_kept.to(model.device)
    seqs = Packed(batch.lengths, model.device, model.op_backend, batch.is_packed)
    with (
        recording_routings(routers) as routings,
        _embedding_whole_rows(model.model.embed_tokens, input_ids, is_kept),
    ):
        hidden = model.model(batch.tokens.to(model.device), seqs)
    return PaddedPass(hidden, is_kept, routings)


def _check_other_arguments(arguments: Mapping[str, Any], has_position_ids: bool) -> None:
    """Raise for any argument that would have an effect in transformers and has none here."""
    for name, value in arguments.items():
        if value is None or value is False or name in _IDLE_ARGUMENTS:
            continue
        if name in _REFUSED_ARGUMENTS:
            raise ValueError(f"a model from load_model does not support {name}: {_REFUSED_ARGUMENTS[name]}")
        if name not in _BOUNDARY_ARGUMENTS:
            raise TypeError(f"a model from load_model takes no argument {name}; remove that column from the batch")
        if not has_position_ids:
            raise ValueError(f"{name} needs position_ids beside it, which are 0 where each packed sequence begins")


@contextmanager
def _embedding_whole_rows(embedding: nn.Module, input_ids: Tensor, is_kept: Tensor) -> Iterator[None]:
    """Under NEFTune, embed the batch as `[B, T]`, since its hook takes the size of the noise from that shape."""
    with ExitStack() as hooks:
        if hasattr(embedding, "neftune_noise_alpha"):
            hooks.enter_context(embedding.register_forward_pre_hook(lambda *_: input_ids.to(is_kept.device)))
            hooks.enter_context(embedding.register_forward_hook(lambda module, inputs, rows: rows[is_kept]))
        yield
