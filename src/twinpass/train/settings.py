"""What a run is told. docs/training.md describes each setting."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..checks import integer, real

Name = str | os.PathLike[str]
# A resumed run must repeat these.
FIXED = (
    *("batch_size", "seq_len", "lr", "warmup", "decay_to", "weight_decay", "clip", "held_out", "seed"),
    *("lora_rank", "lora_alpha", "lora_targets", "lora_dropout"),
)


@dataclass(frozen=True)
class Settings:
    model: Name
    data: Name
    out: Name
    steps: int
    batch_size: int = 8
    seq_len: int | None = None
    accumulate: int = 1
    lr: float | None = None
    warmup: int | None = None
    decay_to: float = 0.1
    weight_decay: float | None = None
    clip: float = 1.0
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    lora_dropout: float = 0.0
    adapter: Name | None = None
    checkpoint_activations: bool = False
    held_out: float = 0.02
    eval_every: int = 100
    save_every: int = 500
    subset: str | None = None
    split: str = "train"
    tokenizer: Name | None = None
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "auto"
    device: str = "auto"
    backend: str = "auto"
    seed: int = 0
    resume: bool = False
    overwrite: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "accumulate", "eval_every", "save_every"):
            integer(name, getattr(self, name), 1)
        for name, least in (("seq_len", 2), ("warmup", 0)):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), least)
        integer("lora_rank", self.lora_rank, 0)
        integer("seed", self.seed, 0, 2**32 - 1)
        for name, most in (("lr", 1e30), ("weight_decay", 1e6), ("decay_to", 1), ("clip", 1e30), ("held_out", 0.5)):
            if getattr(self, name) is not None:
                real(name, getattr(self, name), 0, most)
        if not self.lora_rank and (self.lora_alpha is not None or self.lora_targets or self.lora_dropout):
            raise ValueError("lora_alpha, lora_targets and lora_dropout need a lora_rank")
        if self.lora_rank and self.adapter is not None:
            raise ValueError("give lora_rank for a new adapter or adapter for a saved one, not both")
        if self.resume and self.overwrite:
            raise ValueError("give resume or overwrite, not both")

    @property
    def adapts(self) -> bool:
        return bool(self.lora_rank) or self.adapter is not None

    def rate(self, step: int, pretraining: bool) -> float:
        """Of a step counted from 1: a linear warm-up, then a cosine."""
        peak = self.lr if self.lr is not None else 1e-3 if pretraining else 2e-4 if self.adapts else 2e-5
        warmup = self.steps // 20 if self.warmup is None else self.warmup
        if step <= warmup:
            return peak * step / warmup
        cosine = math.cos(math.pi * (step - warmup - 1) / max(self.steps - warmup - 1, 1))
        return peak * (self.decay_to + (1 - self.decay_to) * (1 + cosine) / 2)
