"""One row of the table of families."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class FamilyRow:
    """A family, or one variant of it, as the tests build it.

    Attributes:
        model_type: That of the text model.
        tiny: What its tiny config needs beyond `checkpoints.TINY`. Give each entry a value that has an effect, or its
            loss goes unseen: no multiplier of 1, a window of about 12 tokens, and a layer of each kind.
        real: The entries of a published model, for the GPU, with as few layers as show each kind. Keep it under 400M
            weights, by having fewer experts if need be. The tests choose the vocabulary, and their longest sequence has
            600 tokens, so give a shorter window. None leaves a variant out on the GPU.
        overrides: What twinpass alone is told, as config overrides.
        min_length: The fewest tokens of a sequence on which twinpass and transformers are meant to agree.
    """

    model_type: str
    tiny: dict = field(default_factory=dict)
    real: dict | None = None
    overrides: dict = field(default_factory=dict)
    min_length: int = 1


def widths(hidden, intermediate, heads, kv_heads, head_dim, layers=1):
    """Return the entries for a model's sizes, which every family spells alike."""
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": layers,
    }
