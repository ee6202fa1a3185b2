"""Direct preference optimisation (Rafailov et al., 2023): its loss, and training steps on batches of pairs."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.moe import Router, load_balancing_loss, recording_routings
from ..models import CausalLM
from ..models.batches import IGNORED_LABEL
from ..models.families import family_of
from ..models.scoring import PromptWithContinuations, score_continuations
from .data.preferences import Pair
from .data.prefixes import common_prefix_length
from .ranks import Ranks
from .reference import Reference
from .trainer import ShardedTrainer

Value = TypeVar("Value", float, Tensor)


class PairMetrics(NamedTuple, Generic[Value]):
    """Means over some pairs, or tensors with a value for each.

    A side's reward is beta times its log-probability less that under the reference.
    """

    loss: Value
    margin: Value  # the chosen side's reward less the rejected side's
    accuracy: Value  # the share of pairs whose margin is above 0
    chosen_reward: Value
    rejected_reward: Value
    chosen_logprob: Value  # summed over the side's scored tokens
    rejected_logprob: Value


class DPORecord(NamedTuple):
    """The metrics of one step of DPO: those of a `Record`, and the `PairMetrics` of its batch and of held-out pairs."""

    step: int  # from 1
    loss: float  # before the step, as are the batch's other metrics
    grad_norm: float  # before clipping
    lr: float
    tokens_per_second: float  # of both sides, each with its prompt
    held_out_loss: float | None  # after the step, if it was evaluated, as are the other held-out metrics
    margin: float
    accuracy: float
    chosen_reward: float
    rejected_reward: float
    chosen_logprob: float
    rejected_logprob: float
    held_out_margin: float | None = None
    held_out_accuracy: float | None = None
    held_out_chosen_reward: float | None = None
    held_out_rejected_reward: float | None = None
    held_out_chosen_logprob: float | None = None
    held_out_rejected_logprob: float | None = None


def dpo_losses(logprobs: Tensor, reference_logprobs: Tensor, beta: float) -> PairMetrics[Tensor]:
    """Return each pair's differentiable loss and its other metrics, as tensors `[pairs]`.

    Both arguments are `[pairs, 2]`: the log-probability of the chosen side, and that of the rejected one.
    """
    rewards = beta * (logprobs - reference_logprobs)
    chosen_rewards, rejected_rewards = rewards[:, 0], rewards[:, 1]
    margins = chosen_rewards - rejected_rewards
    return PairMetrics(
        loss=-F.logsigmoid(margins),
        margin=margins,
        accuracy=(margins > 0).to(margins.dtype),
        chosen_reward=chosen_rewards,
        rejected_reward=rejected_rewards,
        chosen_logprob=logprobs[:, 0],
        rejected_logprob=logprobs[:, 1],
    )


def _sum_over_pairs(metrics: PairMetrics[Tensor]) -> Tensor:
    """Return the sums as one vector, which one collective can reduce and `PairMetrics` can name again."""
    return torch.column_stack(metrics).detach().sum(0)


def score_pairs(model: CausalLM, pairs: Sequence[Pair]) -> Tensor:
    """Return the log-probability of each side as `[pairs, 2]`. Where it pays, a pair's prompt is computed once."""
    prompts: list[PromptWithContinuations] = []
    masks = []
    for pair in pairs:
        sequences = pair.sequences
        first_scored = min(int(np.argmax(example.labels != IGNORED_LABEL)) for example in sequences)
        num_shared = min(first_scored, common_prefix_length([example.token_ids for example in sequences]))
        if num_shared:
            continuations = [example.token_ids[num_shared:].tolist() for example in sequences]
            prompts.append((sequences[0].token_ids[:num_shared].tolist(), continuations))
        else:  # nothing predicts a first token, so each sequence has that as its prompt
            prompts += [(token_ids[:1].tolist(), [token_ids[1:].tolist()]) for token_ids, _, _ in sequences]
        masks += [(example.labels[max(num_shared, 1) :] != IGNORED_LABEL).tolist() for example in sequences]

    sums = score_continuations(model, prompts, masks=masks).logprobs.sum(1)
    side_sizes = [len(side) for pair in pairs for side in pair]
    if len(sums) > len(side_sizes):
        sums = torch.stack([side_sums.sum() for side_sums in sums.split(side_sizes)])
    return sums.view(len(pairs), 2)


class _PairScorer(nn.Module):
    """A model as FSDP's root module, which must be what is called and must return plain tensors."""

    def __init__(self, model: CausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, pairs: Sequence[Pair], balances_experts: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return the sides' log-probabilities `[pairs, 2]`, and if asked, an MoE's weighted load-balancing loss."""
        routers = [module for module in self.model.modules() if isinstance(module, Router)] if balances_experts else []
        with recording_routings(routers) as routings:
            logprobs = score_pairs(self.model, pairs)
        if not routers:
            return logprobs, None
        balancing_loss = load_balancing_loss(routings, sigmoid=routers[0].sigmoid is not None)
        return logprobs, self.model.config.router_aux_loss_coef * balancing_loss


class DPOTrainer(ShardedTrainer[Pair]):
    """Trains a model to prefer the chosen side of each pair more than it does when this object is made.

    So make it before a checkpoint is read. The model runs without dropout, which would be noise in every margin.
    """

    def __init__(
        self,
        model: CausalLM,
        *,
        beta: float,
        weight_decay: float = 0.0,
        clip: float = 1.0,
        accumulate: int = 1,
        ranks: Ranks | None = None,
    ) -> None:
        self._beta = beta
        self._balances_experts = family_of(model.config).output_router_logits(model.config)
        self._scorer = _PairScorer(model.eval())
        self._reference = Reference(model)
        super().__init__(model, self._scorer, weight_decay=weight_decay, clip=clip, accumulate=accumulate, ranks=ranks)

        self._reference_scorer = self._scorer  # with adapters the reference is the same model, with those switched
        with self._reference.active() as reference_model:
            if reference_model is not model:
                self._reference_scorer = _PairScorer(reference_model)
                self.ranks.shard(self._reference_scorer, reference_model)

    def train_step(self, batch: Sequence[Pair], lr: float) -> Tensor:
        """Make one step, and return a vector of the loss, the gradient norm and then the batch's `PairMetrics`.

        This does not wait for the device, so the caller can prepare the next batch before reading the result.
        """
        self.optimiser.zero_grad()
        metric_sums = []
        for pairs, is_counted in self._deal_out(batch):
            reference_logprobs = self._score_reference(pairs)
            logprobs, balancing_loss = self._scorer(pairs, self._balances_experts)
            metrics = dpo_losses(logprobs, reference_logprobs, self._beta)
            objective = metrics.loss.mean() if balancing_loss is None else metrics.loss.mean() + balancing_loss
            share = len(pairs) / len(batch) if is_counted else 0.0
            # The ranks' gradients are averaged, and the factor `size` makes that a sum.
            (objective * (share * self.ranks.size)).backward()
            self.optimiser.accumulate()
            metric_sums.append(_sum_over_pairs(metrics) * is_counted)
        means = self.ranks.sum(torch.stack(metric_sums).sum(0)) / len(batch)
        loss = PairMetrics(*means.unbind()).loss
        grad_norm = self.optimiser.step(lr, loss)
        return torch.cat([loss[None], grad_norm[None], means])

    @torch.no_grad()
    def evaluate(self, pairs: Sequence[Pair], batch_size: int) -> PairMetrics[float]:
        """Return the means over the pairs, found in micro-batches as large as a step of `batch_size` has."""
        metric_sums = []
        for micro_batch, is_counted in self._deal_out_held_out(pairs, batch_size):
            reference_logprobs = self._score_reference(micro_batch)
            logprobs, _ = self._scorer(micro_batch)
            metrics = dpo_losses(logprobs, reference_logprobs, self._beta)
            metric_sums.append(_sum_over_pairs(metrics) * is_counted)
        means = self.ranks.sum(torch.stack(metric_sums).sum(0)) / len(pairs)
        return PairMetrics._make(means.tolist())

    def _score_reference(self, pairs: Sequence[Pair]) -> Tensor:
        with self._reference.active():
            logprobs, _ = self._reference_scorer(pairs)
        return logprobs

    def _repeat_forward(self, rows: Sequence[Pair]) -> None:
        self._scorer(rows)
