"""The losses of GRPO and its relatives, with TRL's names and values.

Each is a weighted sum of one term for each token. The weights come from counts over the whole batch, so the losses of
its parts add up to that of the batch, however it is split among micro-batches and ranks.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ... import checks
from .advantages import Aggregation, RewardScaling, read_scaling

LossType = Literal["dapo", "grpo", "dr_grpo", "cispo"]
RatioLevel = Literal["token", "sequence"]
SamplerCorrection = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]

CISPO_MAX_RATIO = 5.0  # the default of `epsilon_high` for that loss
_LARGEST = 1e9  # no setting here has a use for more, and infinity is refused


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """How episodes and their rewards become a loss. docs/rl-losses.md describes each setting."""

    loss_type: LossType = "dapo"
    importance_sampling_level: RatioLevel = "token"  # "sequence" gives an episode one ratio, as in GSPO
    epsilon: float = 0.2  # a ratio is clipped below `1 - epsilon`
    epsilon_high: float | None = None  # and above `1 + epsilon_high`, or with "cispo", above this number itself
    delta: float | None = None  # a bound on the ratio where the advantage is negative too
    beta: float = 0.0  # the weight of the KL term
    use_bias_correction_kl: bool = True  # whether a token's KL term is multiplied by its ratio
    num_iterations: int = 1  # updates on each batch
    mask_truncated_completions: bool = False
    scale_rewards: RewardScaling | bool = "group"
    multi_objective_aggregation: Aggregation = "sum_then_normalize"
    sampler_correction: SamplerCorrection = "token_truncate"  # TRL's `vllm_importance_sampling_mode`
    sampler_correction_max: float = 3.0  # TRL's `vllm_importance_sampling_clip_max`

    def __post_init__(self) -> None:
        checks.choice("loss_type", self.loss_type, LossType)
        checks.choice("importance_sampling_level", self.importance_sampling_level, RatioLevel)
        object.__setattr__(self, "scale_rewards", read_scaling(self.scale_rewards))
        checks.choice("multi_objective_aggregation", self.multi_objective_aggregation, Aggregation)
        checks.choice("sampler_correction", self.sampler_correction, SamplerCorrection)
        checks.real("epsilon", self.epsilon, 0, 1)
        checks.real("beta", self.beta, 0, _LARGEST)
        checks.real("sampler_correction_max", self.sampler_correction_max, 1, _LARGEST)
        checks.integer("num_iterations", self.num_iterations, 1)
        for name in ("use_bias_correction_kl", "mask_truncated_completions"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.epsilon_high is not None:
            checks.real("epsilon_high", self.epsilon_high, 0, _LARGEST)
        if self.delta is not None:
            if self.loss_type == "cispo":
                raise ValueError("delta has no effect on the cispo loss, which epsilon_high bounds; leave it out")
            checks.real("delta", self.delta, self.max_ratio, _LARGEST)
        if self.loss_type == "cispo" and self.max_ratio < 1:
            raise ValueError(
                f"with the cispo loss, epsilon_high bounds the ratio itself, so {self.epsilon_high} would clip every "
                f"token; give at least 1, or leave it out for {CISPO_MAX_RATIO:g}"
            )

    @property
    def max_ratio(self) -> float:
        """The ratio above which a token is clipped."""
        if self.loss_type == "cispo":
            return CISPO_MAX_RATIO if self.epsilon_high is None else self.epsilon_high
        return 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)


class BatchCounts(NamedTuple):
    """What a loss is divided by. They count the whole batch, on all ranks, with the episodes that have no signal."""

    episodes: int
    tokens: int  # that get a loss
    max_tokens: int  # the most that an episode may have


class TokenLogprobs(NamedTuple):
    """The log-probabilities `[episodes, tokens]` of some episodes' tokens under each policy, or 0 where masked."""

    current: Tensor  # differentiable
    old: Tensor  # the trainer's, before the first update on this batch
    sampler: Tensor  # in exact mode these are `old`
    reference: Tensor | None  # for the KL term
    mask: Tensor  # bool: the tokens that get a loss


class EpisodeLosses(NamedTuple):
    """For each of some episodes, its part of the batch's loss and of the sums behind the batch's metrics."""

    loss: Tensor  # differentiable
    kl: Tensor  # summed over its tokens
    num_clipped: Tensor  # its ratios that were clipped: it has one for each token, or at the sequence level, one


def episode_losses(
    logprobs: TokenLogprobs, advantages: Tensor, counts: BatchCounts, settings: LossSettings
) -> EpisodeLosses:
    """Return the losses of episodes with these `advantages[episodes]`. That of the batch is their sum."""
    mask = logprobs.mask
    lengths = mask.sum(1).clamp(min=1)
    token_log_ratios = logprobs.current - logprobs.old
    is_token_level = settings.importance_sampling_level == "token"
    log_ratios = token_log_ratios if is_token_level else (token_log_ratios.sum(1) / lengths)[:, None]

    objectives, is_clipped = _objectives(log_ratios, advantages[:, None], logprobs.current, settings)
    token_losses = -objectives * _sampler_weights(logprobs, settings)
    token_kls = torch.zeros_like(logprobs.current)
    if logprobs.reference is not None:
        log_odds = logprobs.reference - logprobs.current
        token_kls = log_odds.expm1() - log_odds  # Schulman's estimate k3, which is never negative
        if settings.use_bias_correction_kl:
            token_kls = token_kls * token_log_ratios.exp()
        token_losses = token_losses + settings.beta * token_kls

    divisor: Tensor | int = max(counts.tokens, 1)
    if settings.loss_type == "grpo":
        divisor = lengths * counts.episodes
    elif settings.loss_type == "dr_grpo":
        divisor = counts.max_tokens * counts.episodes
    return EpisodeLosses(
        loss=(token_losses * mask).sum(1) / divisor,
        kl=token_kls.detach().sum(1),
        num_clipped=is_clipped.sum(1),  # A masked token's ratio is 1, so it is never among them.
    )


def _objectives(
    log_ratios: Tensor, advantages: Tensor, logprobs: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Return what is maximised for each token or episode, and whether its ratio was clipped."""
    ratios = log_ratios.detach().exp()
    is_too_high = (ratios > settings.max_ratio) & (advantages > 0)
    if settings.loss_type == "cispo":
        return ratios.clamp(max=settings.max_ratio) * advantages * logprobs, is_too_high

    # PPO takes the worse of the clipped and the unclipped objective, so each sign of the advantage has its own bounds.
    # They are applied to the logarithm, since a ratio that overflowed would make the gradient NaN even when clipped.
    min_ratio = 1 - settings.epsilon
    if_better = log_ratios.clamp(max=math.log(settings.max_ratio))
    if_worse = log_ratios.clamp(_log(min_ratio), math.log(settings.delta or math.inf))
    is_too_low = (ratios < min_ratio) & (advantages < 0)
    return torch.where(advantages < 0, if_worse, if_better).exp() * advantages, is_too_high | is_too_low


def _sampler_weights(logprobs: TokenLogprobs, settings: LossSettings) -> Tensor | float:
    """Return the importance weights that make up for the gap between the sampler and the trainer. No gap gives 1."""
    if settings.sampler_correction == "none":
        return 1.0
    level, _, remedy = settings.sampler_correction.partition("_")
    gaps = logprobs.old - logprobs.sampler
    weights = (gaps.sum(1, keepdim=True) if level == "sequence" else gaps).exp()
    if remedy == "truncate":
        return weights.clamp(max=settings.sampler_correction_max)
    return weights.masked_fill(weights > settings.sampler_correction_max, 0.0)


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf
