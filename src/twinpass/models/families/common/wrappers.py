"""Multimodal checkpoints, which wrap a text model: its config is their `text_config`, and its tensors have a prefix."""

from dataclasses import dataclass

from ...checkpoint.names import TEXT_CONFIG
from .defaults import Entries

WRAPPED_PREFIX = "model.language_model."  # of the decoder's modules in the multimodal classes of transformers 5
# How the text model's tensors begin in a multimodal checkpoint, and how they begin in ours. The first match counts.
TEXT_PREFIXES = (
    ("model.language_model.language_model.language_model.", "model."),  # as transformers 5.4 and 5.5 saved Qwen3.5
    ("model.language_model.model.", "model."),
    (WRAPPED_PREFIX, "model."),
    ("language_model.lm_head.", "lm_head."),
    ("language_model.model.", "model."),
    ("language_model.", "model."),
)

# These may stand in the wrapper's config alone.
_INHERITED = ("dtype", "torch_dtype", "quantization_config", "bos_token_id")


@dataclass(frozen=True)
class Wrapper:
    """A multimodal `model_type` whose text model twinpass runs.

    Attributes:
        model_type: That of the whole checkpoint, such as "gemma3".
        text_model_type: That of its `text_config`, where this states none.
        other_modules: The modules beside the text model, such as "vision_tower", which are stored with or without
            "model." before them. twinpass does not run them, and copies their tensors when it saves the model.
        ties_embeddings: Whether the head is the embedding where neither config says.
    """

    model_type: str
    text_model_type: str
    other_modules: tuple[str, ...]
    ties_embeddings: bool = False

    @property
    def other_prefixes(self) -> tuple[str, ...]:
        """How the names of the other modules' tensors begin."""
        return tuple(f"{parent}{module}." for module in self.other_modules for parent in ("", "model."))

    def text_overrides(self, overrides: Entries) -> Entries:
        """Return a user's overrides with those under `text_config`, where model cards put them, among the others."""
        nested = overrides.get(TEXT_CONFIG, {})
        if not isinstance(nested, dict):
            raise ValueError(f"the override {TEXT_CONFIG} must be a dict of the text model's entries, not {nested!r}")
        if repeated := sorted(nested.keys() & overrides.keys()):
            raise ValueError(f"{', '.join(repeated)} is overridden twice, by itself and in {TEXT_CONFIG}")
        return {name: value for name, value in overrides.items() if name != TEXT_CONFIG} | nested

    def text_entries(self, entries: Entries) -> Entries:
        """Return the text model's entries, given those of the whole checkpoint."""
        text_entries = entries.get(TEXT_CONFIG)
        if not isinstance(text_entries, dict):
            raise ValueError(f"a {self.model_type} config must have a {TEXT_CONFIG}, which describes its text model")
        inherited = {
            name: entries[name]
            for name in _INHERITED
            if entries.get(name) is not None and text_entries.get(name) is None
        }
        if entries.get("eos_token_id") is not None:  # the text model's is often only its class's default
            inherited["eos_token_id"] = entries["eos_token_id"]
        # Versions of transformers differ in which of the two they read. A stored head is used whatever they say.
        stated_ties = [table.get("tie_word_embeddings") for table in (entries, text_entries)]
        is_tied = self.ties_embeddings if stated_ties == [None, None] else any(stated_ties)
        return {"model_type": self.text_model_type} | text_entries | inherited | {"tie_word_embeddings": is_tied}
