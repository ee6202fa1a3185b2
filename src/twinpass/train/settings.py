"""The settings of a run, their checks, and the learning-rate schedule. docs/training.md describes each setting."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..checks import integer, real
from ..option_names import advise_on_unknown

PathOrName = str | os.PathLike[str]  # a path, a hub id or the name of a shipped config
# A path, a glob pattern, a hub id, a `datasets.Dataset`, a list of records, or a list of any of these.
Data = PathOrName | Iterable[Any]

OBJECTIVES = ("sft", "dpo")
_DEFAULT_DPO_BETA = 0.1

# Every kind of run stores these settings in run.json, and a resumed run must repeat them.
FIXED_ON_RESUME = (
    "batch_size",
    "seq_len",
    "lr",
    "warmup",
    "decay_to",
    "weight_decay",
    "clip",
    "held_out",
    "seed",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "lora_dropout",
    "exact",
    "quantization",
    "lora_expert_rank",
)


@dataclass(frozen=True)
class Settings:
    """The arguments of `train`. Where one is None, its default depends on the model or on the kind of run."""

    model: PathOrName
    data: Data
    out: PathOrName
    steps: int | None = None  # exactly one of `steps` and `epochs` is needed
    batch_size: int = 8  # rows, or for DPO pairs, in a step, over all micro-batches and processes
    seq_len: int | None = None  # tokens in a row, or in one side of a pair with its prompt
    accumulate: int = 1  # micro-batches in a step, on each process
    lr: float | None = None  # the peak of the schedule
    warmup: int | None = None  # steps
    decay_to: float = 0.1  # the share of `lr` at which the cosine ends
    weight_decay: float | None = None
    clip: float = 1.0  # the largest gradient norm, or 0 for no clipping
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    lora_dropout: float = 0.0
    adapter: PathOrName | None = None  # a saved adapter to train further
    checkpoint_activations: bool = False
    held_out: float = 0.02  # the share of the records that is kept for evaluation
    eval_every: int = 100
    save_every: int = 500
    subset: str | None = None
    split: str = "train"
    tokenizer: PathOrName | None = None
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "auto"
    device: str = "auto"
    backend: str = "auto"
    seed: int = 0
    resume: bool = False
    overwrite: bool = False
    quiet: bool = False
    epochs: float | None = None  # passes over the data
    eval_data: Data | None = None  # takes the place of the held-out share
    column: Mapping[str, str] = field(default_factory=dict)  # the data's name for a field, as in {"user": "Question"}
    chat_template: PathOrName | None = None  # a .jinja file, or a model whose template replaces the tokenizer's
    revision: str | None = None  # of a model on the hub
    keep_checkpoints: int = 2
    keep_best: bool = False  # also keep the checkpoint with the lowest held-out loss
    eval_split: str | None = None  # the split of `eval_data`, or without that of `data`, to evaluate on
    delimiter: str | None = None  # between the cells of a .csv or .tsv file
    exact: bool = False  # compute the bits that an engine with `exact=True` does
    enforce_eager: bool = False  # never run a step as a CUDA graph
    quantization: str | None = None  # the scheme to which the frozen weights are rounded as they are read
    lora_expert_rank: int | None = None  # of the routed experts' adapters, if it is not `lora_rank`
    recompute_attention: bool = False  # with `checkpoint_activations`, do not keep attention's output either
    objective: str = "sft"  # one of OBJECTIVES
    beta: float | None = None  # of DPO: the higher it is, the closer the model stays to its reference
    system: str | None = None  # the system prompt of each conversation that has none

    @classmethod
    def check_keywords(cls, keywords: Iterable[str]) -> None:
        """Raise `TypeError` for the first keyword that is no setting, and say which may be meant."""
        names = [setting.name for setting in fields(cls)]
        for keyword in keywords:
            if keyword not in names:
                advice = advise_on_unknown(keyword, names) or f"the options are the fields of {cls.__name__}"
                raise TypeError(f"there is no option {keyword!r}; {advice}")

    def __post_init__(self) -> None:
        for name in ("model", "adapter", "tokenizer"):
            if not isinstance(given := getattr(self, name), str | os.PathLike | None):
                raise TypeError(
                    f"{name} must be a path or a hub id, not a {type(given).__name__}, since a run loads it and its "
                    "checkpoints refer to its files; save it to a folder, and give that"
                )
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give steps or epochs" + ("" if self.steps is None else ", not both"))
        if self.steps is not None:
            integer("steps", self.steps, low=1)
        if self.epochs is not None:
            real("epochs", self.epochs, low=0, high=1e4, above=True)
        for name in ("batch_size", "accumulate", "eval_every", "save_every", "keep_checkpoints"):
            integer(name, getattr(self, name), low=1)
        if self.seq_len is not None:
            integer("seq_len", self.seq_len, low=2)
        if self.warmup is not None:
            integer("warmup", self.warmup, low=0)
        integer("lora_rank", self.lora_rank, low=0)
        if self.lora_expert_rank is not None:
            integer("lora_expert_rank", self.lora_expert_rank, low=1)
        integer("seed", self.seed, low=0, high=2**32 - 1)
        upper_bounds = {"lr": 1e30, "weight_decay": 1e6, "decay_to": 1, "clip": 1e30, "held_out": 0.5}
        for name, high in upper_bounds.items():
            if getattr(self, name) is not None:
                real(name, getattr(self, name), low=0, high=high)

        if self.delimiter is not None and (not isinstance(self.delimiter, str) or len(self.delimiter) != 1):
            raise ValueError(f"delimiter must be one character, not {self.delimiter!r}")
        if self.system is not None and not (isinstance(self.system, str) and self.system.strip()):
            raise ValueError(f"system must be a text that is not empty, not {self.system!r:.60}")
        if not isinstance(self.column, Mapping) or not all(isinstance(name, str) for name in self.column.values()):
            raise ValueError(f"column must map fields to names, as in {{'user': 'Question'}}, not {self.column!r}")
        if not self.lora_rank and (self.lora_alpha is not None or self.lora_targets or self.lora_dropout):
            raise ValueError("lora_alpha, lora_targets and lora_dropout need a lora_rank")
        if not self.lora_rank and self.lora_expert_rank is not None:
            raise ValueError("lora_expert_rank needs a lora_rank, which is that of the other adapters")
        if self.quantization is not None and not self.adapts:
            raise ValueError(
                "quantised weights are frozen, so quantization needs an adapter to train; give a lora_rank for QLoRA, "
                "or leave out quantization to tune all weights"
            )
        if self.lora_rank and self.adapter is not None:
            raise ValueError("give lora_rank for a new adapter or adapter for a saved one, not both")
        if self.recompute_attention and not self.checkpoint_activations:
            raise ValueError("recompute_attention needs checkpoint_activations")
        if self.resume and self.overwrite:
            raise ValueError("give resume or overwrite, not both")
        self._check_objective()

    def _check_objective(self) -> None:
        if self.objective not in OBJECTIVES:
            hint = "; for GRPO use `twinpass rl`" if self.objective == "grpo" else ""
            raise ValueError(f"objective must be {' or '.join(map(repr, OBJECTIVES))}, not {self.objective!r}{hint}")
        if self.beta is None:
            return
        if self.objective != "dpo":
            raise ValueError("beta is a setting of DPO; pass --objective dpo, or leave it out")
        real("beta", self.beta, low=0, high=1e6, above=True)  # at 0 the loss is a constant

    @property
    def dpo_beta(self) -> float:
        """The `beta` of a run of DPO, or its default."""
        return _DEFAULT_DPO_BETA if self.beta is None else self.beta

    @property
    def adapts(self) -> bool:
        """Whether the run trains a LoRA adapter, new or saved, in place of the model's weights."""
        return bool(self.lora_rank) or self.adapter is not None

    def fixed_on_resume(self) -> dict[str, Any]:
        """Return the settings that `run.json` stores, and that a resumed run must repeat."""
        fixed = {name: getattr(self, name) for name in ("objective", *FIXED_ON_RESUME)}
        return fixed | {"beta": self.dpo_beta} if self.objective == "dpo" else fixed

    def rate(self, step: int, pretraining: bool, *, num_steps: int | None = None) -> float:
        """Return the learning rate of a step, counted from 1: a linear warm-up, then a cosine decay.

        A run that is given `epochs` must pass `num_steps`, the number of steps that they come to.
        """
        num_steps = num_steps or self.steps
        if num_steps is None:
            raise ValueError("the schedule of a run with epochs needs num_steps")
        peak = self._peak_lr(pretraining)
        warmup = num_steps // 20 if self.warmup is None else self.warmup
        if step <= warmup:
            return peak * step / warmup
        decay_steps = max(num_steps - warmup - 1, 1)
        cosine = math.cos(math.pi * (step - warmup - 1) / decay_steps)
        return peak * (self.decay_to + (1 - self.decay_to) * (1 + cosine) / 2)

    def _peak_lr(self, pretraining: bool) -> float:
        if self.lr is not None:
            return self.lr
        if self.objective == "dpo":
            return 1e-5 if self.adapts else 1e-6
        if pretraining:
            return 1e-3
        return 2e-4 if self.adapts else 2e-5
