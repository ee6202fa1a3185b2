"""The update of a step: from episodes and their advantages to new weights."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ... import checks
from ...models import CausalLM
from ...models.scoring import ContinuationLogprobs
from ...train.non_finite import first_non_finite_gradient, first_non_finite_output
from ...train.optimiser import Optimiser
from ...train.ranks import Ranks
from ...train.reference import Reference, without_dropout
from ..episodes import PromptGroup
from .losses import BatchCounts, EpisodeLosses, LossSettings, TokenLogprobs, episode_losses
from .micro_batches import (
    MicroBatch,
    TrainingEpisode,
    default_token_budget,
    repeated_prompt_share,
    split_into_micro_batches,
)


@dataclass(frozen=True)
class UpdateMetrics:
    """What a step's updates measured, over all ranks. With several updates on a batch, each mean is over them too."""

    loss: float
    grad_norm: float  # before clipping
    logprob_gap: float  # the largest difference between the sampler's logprobs and the trainer's, before any update
    entropy: float  # the mean over the tokens that were scored
    clipped_share: float  # of the batch's ratios
    kl: float | None  # the mean over the batch's tokens, if there is a KL term
    num_trained_episodes: int  # those that had a backward pass


class _Measurement(NamedTuple):
    """What one pass over a batch measured, on all ranks together."""

    loss: float
    kl_sum: float
    num_clipped: float
    entropy_sum: float
    num_scored: float
    gap: float
    grad_norm: float


class _Tally:
    """The parts of a `_Measurement`, which are gathered on the device so that no micro-batch waits for another."""

    def __init__(self, device: torch.device) -> None:
        zero = torch.zeros((), dtype=torch.float64, device=device)
        self.sums = dict.fromkeys(("loss", "kl_sum", "num_clipped", "entropy_sum", "num_scored"), zero)
        self.gap = zero
        self.grad_norm = zero

    @torch.no_grad()
    def add_scores(self, scores: ContinuationLogprobs, sampler_logprobs: Tensor) -> None:
        assert scores.entropies is not None
        self._add(entropy_sum=scores.entropies, num_scored=scores.mask)
        self.gap = self.gap.maximum((scores.logprobs - sampler_logprobs).abs().max())

    @torch.no_grad()
    def add_losses(self, losses: EpisodeLosses) -> None:
        self._add(loss=losses.loss, kl_sum=losses.kl, num_clipped=losses.num_clipped)

    def over_ranks(self, ranks: Ranks) -> _Measurement:
        """Wait for the device, and combine the ranks' parts. The norm of the gradients is the same on all."""
        totals = ranks.sum(torch.stack(list(self.sums.values()))).tolist()
        totals_by_name = dict(zip(self.sums, totals, strict=True))
        largest_gap = float(np.max(ranks.all_gather(float(self.gap))))  # Python's `max` would skip a NaN.
        return _Measurement(**totals_by_name, gap=largest_gap, grad_norm=float(self.grad_norm))

    def _add(self, **terms: Tensor) -> None:
        for name, values in terms.items():
            self.sums[name] = self.sums[name] + values.sum()


@dataclass
class _BatchState:
    """A micro-batch, with what lasts from one of its updates to the next."""

    micro_batch: MicroBatch
    reference: Tensor | None = None  # [episodes, tokens], the reference model's logprobs
    old: Tensor | None = None  # those of the first update, so that no pass is made for them alone
    losses: Tensor | None = None  # [episodes], of the newest update


class PolicyUpdate:
    """Makes the updates of GRPO and its relatives.

    With a KL term, the model as it is now becomes the reference, so make this before a checkpoint is read into it.

    temperature: that at which the episodes are sampled.
    max_tokens: the most tokens that an episode may have, by which the `dr_grpo` loss is divided.
    micro_batch_tokens: the most tokens in one forward and backward pass. By default it suits the model and the device.
    """

    def __init__(
        self,
        model: CausalLM,
        optimiser: Optimiser,
        ranks: Ranks,
        settings: LossSettings,
        *,
        temperature: float,
        max_tokens: int,
        micro_batch_tokens: int | None = None,
    ) -> None:
        self.settings = settings
        if micro_batch_tokens is None:
            micro_batch_tokens = default_token_budget(model)
        self.micro_batch_tokens = checks.integer("micro_batch_tokens", micro_batch_tokens, 1)
        self._model = model
        self._optimiser = optimiser
        self._ranks = ranks
        self._temperature = temperature
        self._max_tokens = checks.integer("max_tokens", max_tokens, 1)
        self._repeat_share = repeated_prompt_share(model)
        self._reference = Reference(model) if settings.beta else None
        self._has_stepped = False  # on the current batch
        self.failed_cleanly = False  # The last call ran out of memory, on every rank and before any weight changed.

    def update(self, groups: Sequence[PromptGroup], advantages: Tensor | ArrayLike, lr: float) -> UpdateMetrics:
        """Make `num_iterations` steps of the optimiser on this rank's groups, with `advantages[groups, generations]`.

        Every rank must call it, even with no groups. An episode whose advantage is 0 costs no pass unless there is a KL
        term. If no episode has a signal, the optimiser steps with zero gradients, and one group is scored for the gap.

        An update whose loss or gradient is not finite changes no weight, and raises `FloatingPointError` on every rank.
        If a pass runs out of memory, every rank raises `torch.OutOfMemoryError`; see `failed_cleanly` then.
        """
        self._has_stepped = False
        self.failed_cleanly = False
        episodes = _with_advantages(groups, advantages)
        with_loss = [episode for episode in episodes if self._gets_loss(episode)]
        trained = [episode for episode in with_loss if episode.advantage != 0 or self.settings.beta]
        local_counts = [len(episodes), _count_sampled(with_loss), len(trained)]
        totals = self._ranks.sum(torch.tensor(local_counts, device=self._ranks.device)).tolist()
        num_episodes, num_tokens, num_trained_episodes = totals
        counts = BatchCounts(episodes=num_episodes, tokens=num_tokens, max_tokens=self._max_tokens)

        with without_dropout(self._model):
            # With no signal there is nothing to take the gap from, so it is measured before the weights move.
            spot_checks = [] if num_trained_episodes else [self._spot_check(episodes)]
            batches = [_BatchState(micro_batch) for micro_batch in self._split(trained)]
            with self._running_passes():
                self._score_with_reference(batches)
            updates = [self._step(batches, counts, lr) for _ in range(self.settings.num_iterations)]

        measurements = spot_checks or updates
        num_ratios = num_tokens if self.settings.importance_sampling_level == "token" else num_episodes
        return UpdateMetrics(
            loss=fmean(update.loss for update in updates),
            grad_norm=fmean(update.grad_norm for update in updates),
            logprob_gap=measurements[0].gap,
            entropy=fmean(measured.entropy_sum / max(measured.num_scored, 1) for measured in measurements),
            clipped_share=fmean(update.num_clipped / max(num_ratios, 1) for update in updates),
            kl=fmean(update.kl_sum / max(num_tokens, 1) for update in updates) if self.settings.beta else None,
            num_trained_episodes=num_trained_episodes,
        )

    @contextmanager
    def _running_passes(self) -> Iterator[None]:
        """Around passes of the model, let all ranks fail if one runs out of memory, and free the gradients then."""
        try:
            with self._ranks.failing_together():
                yield
        except torch.OutOfMemoryError:
            self._model.zero_grad()
            self._optimiser.zero_grad()
            self.failed_cleanly = not self._has_stepped
            raise

    def _gets_loss(self, episode: TrainingEpisode) -> bool:
        is_masked = episode.is_truncated and self.settings.mask_truncated_completions
        return not is_masked and any(episode.is_sampled)

    def _split(self, episodes: Sequence[TrainingEpisode]) -> list[MicroBatch]:
        return split_into_micro_batches(episodes, self.micro_batch_tokens, self._repeat_share)

    def _score_with_reference(self, batches: Sequence[_BatchState]) -> None:
        if self._reference is not None:
            with self._reference.active() as reference_model:
                for batch in batches:
                    batch.reference = batch.micro_batch.score(reference_model, self._temperature).logprobs

    @torch.no_grad()
    def _spot_check(self, episodes: Sequence[TrainingEpisode]) -> _Measurement:
        """Measure the gap and the entropy on one micro-batch of this rank's first group."""
        tally = _Tally(self._model.device)
        scorable = [episode for episode in episodes if any(episode.is_sampled)]
        first_group = [episode for episode in scorable if episode.group_number == scorable[0].group_number]
        with self._running_passes():
            for micro_batch in self._split(first_group)[:1]:
                scores = micro_batch.score(self._model, self._temperature, entropies=True)
                tally.add_scores(scores, micro_batch.sampler_logprobs(self._model))
        return tally.over_ranks(self._ranks)

    def _step(self, batches: Sequence[_BatchState], counts: BatchCounts, lr: float) -> _Measurement:
        """Make one update. The host waits for the device only at its end."""
        tally = _Tally(self._model.device)
        self._optimiser.zero_grad()
        with self._running_passes():
            for batch in batches:
                self._accumulate_gradients(batch, counts, tally)
        self._has_stepped = True
        loss = self._ranks.sum(tally.sums["loss"].float())
        tally.grad_norm = self._optimiser.step(lr, loss).double()
        measured = tally.over_ranks(self._ranks)
        try:
            if not (loss + tally.grad_norm.float()).isfinite():
                raise FloatingPointError(
                    f"the loss is {measured.loss:g} and the gradients' norm is {measured.grad_norm:g}, so this update "
                    f"changed no weight; the first value that is not finite is {self._locate_non_finite(batches)}"
                )
        finally:
            self._optimiser.zero_grad()  # The sampler has a use for their memory.
        return measured

    def _accumulate_gradients(self, batch: _BatchState, counts: BatchCounts, tally: _Tally) -> None:
        """Run a micro-batch forwards and backwards, without waiting for the device."""
        micro_batch = batch.micro_batch
        scores = micro_batch.score(self._model, self._temperature, entropies=True)
        if batch.old is None:
            batch.old = scores.logprobs.detach()
        sampler_logprobs = micro_batch.sampler_logprobs(self._model)
        logprobs = TokenLogprobs(
            current=scores.logprobs,
            old=batch.old,
            sampler=sampler_logprobs,
            reference=batch.reference,
            mask=scores.mask,
        )
        losses = episode_losses(logprobs, micro_batch.advantages(self._model), counts, self.settings)
        # The ranks' gradients are averaged, and the factor `size` makes that a sum.
        (losses.loss.sum() * self._ranks.size).backward()
        self._optimiser.accumulate()
        batch.losses = losses.loss.detach()
        tally.add_scores(scores, sampler_logprobs)
        tally.add_losses(losses)

    def _locate_non_finite(self, batches: Sequence[_BatchState]) -> str:
        """Describe the first value that was not finite in the last update, on whichever rank it was."""
        local_cause = next(filter(None, map(self._explain_losses, batches)), None)
        if cause := next(filter(None, self._ranks.all_gather(local_cause)), None):
            return cause
        weight_name = first_non_finite_gradient(self._optimiser)
        return "the norm of the gradients" if weight_name is None else f"the gradient of {weight_name}"

    def _explain_losses(self, batch: _BatchState) -> str | None:
        """Describe why the first of a micro-batch's losses is not finite, or return None if all are."""
        assert batch.losses is not None
        bad_rows = (~batch.losses.isfinite()).nonzero().flatten().tolist()
        if not bad_rows:
            return None
        episode = batch.micro_batch.episodes[bad_rows[0]]
        if not math.isfinite(episode.advantage):
            return f"the advantage of {episode.name}"
        score_episode = partial(MicroBatch([episode]).score, self._model, self._temperature)
        if module_name := first_non_finite_output(self._model, score_episode):
            return f"the output of {module_name} for {episode.name}"
        if not all(map(math.isfinite, compress(episode.logprobs, episode.is_sampled))):
            return f"one of the sampler's logprobs for {episode.name}"
        if batch.reference is not None and not batch.reference[bad_rows[0]].isfinite().all():
            return f"one of the reference model's logprobs for {episode.name}"
        return f"the ratio or the KL term of {episode.name}, from which the model has moved too far; lower lr"


def _with_advantages(groups: Sequence[PromptGroup], advantages: Tensor | ArrayLike) -> list[TrainingEpisode]:
    """Pair each episode with its advantage."""
    rows = torch.as_tensor(advantages, dtype=torch.float64).tolist()
    group_sizes = [len(group.episodes) for group in groups]
    if [len(row) if isinstance(row, list) else None for row in rows] != group_sizes:
        raise ValueError(f"advantages must have a number for each episode of each of the {len(groups)} groups")
    return [
        TrainingEpisode(
            **vars(episode),
            prompt=group.prompt,
            advantage=rows[group_number][number],
            group_number=group_number,
            number=number,
        )
        for group_number, group in enumerate(groups)
        for number, episode in enumerate(group.episodes)
    ]


def _count_sampled(episodes: Sequence[TrainingEpisode]) -> int:
    return sum(sum(episode.is_sampled) for episode in episodes)
