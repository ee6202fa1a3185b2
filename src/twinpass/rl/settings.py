"""The settings of `grpo` and their checks. docs/rl.md describes each setting."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..checks import integer, real
from ..train.settings import FIXED_ON_RESUME, Settings
from .learning.losses import LossSettings
from .sampling.rollout_settings import RolloutSettings

UserFunction = Callable[..., Any] | str  # a function, or its name as in "module:function"


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(LossSettings, RolloutSettings, Settings):
    """The arguments of `grpo`: those of `train`, some with other defaults, and those of sampling and the loss."""

    reward: UserFunction | Sequence[UserFunction]
    reward_weights: Sequence[float] | None = None
    tools: Sequence[UserFunction] | None = None

    batch_size: int = 32  # prompts in a step, over all processes
    seq_len: int | None = None  # the most tokens of a prompt and its completion together; by default the context
    eval_every: int = 50
    save_every: int = 50
    exact: bool | None = None  # type: ignore[assignment]  # by default, wherever the Triton kernels run
    objective: str = "grpo"

    num_generations: int = 8  # completions of each prompt
    num_generations_eval: int | None = None  # of each held-out prompt; by default as many
    micro_batch_tokens: int | None = None  # in one forward and backward pass of the update
    gpu_memory_utilization: float = 0.9  # the share of the GPU that the weights, the optimiser and the KV pool may fill
    num_completions_to_log: int = 4  # of each step, in TensorBoard

    def __post_init__(self) -> None:
        Settings.__post_init__(self)
        integer("num_generations", self.num_generations, low=1)
        if self.num_generations == 1:
            raise ValueError("num_generations must be at least 2, since a prompt's completions are compared")
        for name in ("num_generations_eval", "micro_batch_tokens"):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name), low=1)
        integer("num_completions_to_log", self.num_completions_to_log, low=0)
        real("gpu_memory_utilization", self.gpu_memory_utilization, low=0, high=1, above=True)
        if self.exact not in (True, False, None):
            raise ValueError(f"exact must be True, False or None, not {self.exact!r}")
        if self.max_tool_calling_iterations is not None and not self.tools:
            raise ValueError("max_tool_calling_iterations needs tools")
        if self.accumulate != 1:
            raise ValueError("the update divides a batch by its tokens; give micro_batch_tokens in place of accumulate")
        if self.lora_dropout:
            raise ValueError("with lora_dropout the update would score another model than sampled; leave it out")
        try:
            json.dumps(self.chat_template_kwargs and dict(self.chat_template_kwargs))
        except (TypeError, ValueError):
            raise ValueError(
                f"chat_template_kwargs must map names to values that JSON can hold, not {self.chat_template_kwargs!r}"
            ) from None
        RolloutSettings.__post_init__(self)
        LossSettings.__post_init__(self)

    def fixed_on_resume(self) -> dict[str, Any]:
        """Return the settings that `run.json` stores. The run adds the names of its rewards and tools."""
        sampling_and_loss = [field.name for field in (*fields(RolloutSettings), *fields(LossSettings))]
        names = ("objective", *FIXED_ON_RESUME, "num_generations", *sampling_and_loss)
        fixed = {name: getattr(self, name) for name in names}
        fixed["chat_template_kwargs"] = dict(self.chat_template_kwargs or {})
        if self.keep_best:  # or the checkpoints' held-out rewards could not be compared
            fixed["num_generations_eval"] = self.num_generations_eval or self.num_generations
        return fixed

    def _check_objective(self) -> None:
        if self.objective != "grpo":
            raise ValueError(f"objective={self.objective!r} is for `train`; choose among the RL losses with loss_type")

    def _peak_lr(self, pretraining: bool) -> float:
        if self.lr is not None:
            return self.lr
        return 1e-5 if self.adapts else 1e-6
