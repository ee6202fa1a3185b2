"""`grpo`: a whole run of reinforcement learning, from its settings to the saved model."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from ..models import CausalLM
from ..ops.runtime.backend import resolve_backend
from ..train.logger import Evaluation, StepReport
from ..train.model_setup import ModelSetup
from ..train.optimiser import Optimiser
from ..train.provenance import Provenance
from ..train.ranks import Ranks
from ..train.run import Run, joining_run
from ..train.settings import Data, PathOrName
from .episodes import Prompt, PromptGroup
from .learning.advantages import group_advantages, total_rewards
from .learning.update import PolicyUpdate, UpdateMetrics
from .meter import StepMeter
from .records import BatchOutcomes, EpisodeCounts, GRPORecord, as_metrics, describe_completions, standard_deviation
from .sampling.policy import Policy
from .sampling.rollouts import Rollouts
from .seeds import restoring_user_generators, sampling_seeds, seed_user_generators
from .settings import GRPOSettings, UserFunction
from .task import Task

logger = logging.getLogger(__name__)

_MAX_HELD_OUT_BATCHES = 4  # that an evaluation reads of the held-out share
_EVALUATION_STEP = 0  # which no training step is. Every evaluation samples with its seeds, so that they differ less.
_SLOWEST_RANK = timedelta(hours=4)  # how long the others wait for it. Tools and rewards can outlast NCCL's 10 minutes.
_STEPS_BEFORE_WARNING = 5  # in a row that have nothing to learn from
# Of sampling and the rewards. The sampler's FloatingPointError is not among them, as its weights are not worth saving.
_FAILURES_THAT_SPARE_THE_WEIGHTS = (ValueError, OSError, torch.OutOfMemoryError)


def grpo(
    model: PathOrName,
    data: Data,
    out: PathOrName,
    steps: int | None = None,
    reward: UserFunction | Sequence[UserFunction] = (),
    **options: Any,
) -> list[GRPORecord]:
    """Train a model or an adapter to raise a reward, leave it in the folder `out`, and return this call's records.

    `data` has the prompts, and `reward` is a function in TRL's convention, or several. Give `steps` or `epochs`.
    `options` are the other fields of `GRPOSettings`. Under torchrun, every process makes the same call.
    """
    GRPOSettings.check_keywords(options)
    settings = GRPOSettings(model, data, out, steps, reward=reward, **options)
    with joining_run(settings, timeout=_SLOWEST_RANK) as (ranks, resources):
        return GRPORun(settings, ranks, resources).complete()


@dataclass
class _WholeModel:
    """A model with its optimiser. Every rank has all of it, since the sampler reads the very same weights."""

    model: CausalLM
    optimiser: Optimiser
    ranks: Ranks

    def gather_state_dict(self) -> dict[str, Tensor]:
        return self.model.state_dict(keep_vars=True)  # so that a tied head is the embedding's own tensor


@dataclass(frozen=True)
class _SampledBatch:
    """A batch of prompts after sampling and scoring."""

    groups: list[PromptGroup]  # this rank's
    share: slice  # where those are among the batch's
    outcomes: BatchOutcomes  # of the whole batch
    extra_columns: dict[str, list[Any]]  # what the rewards gave to `log_extra`, for each of this rank's episodes


class GRPORun(Run[GRPORecord]):
    """The model, the task and the folder of one run of `grpo`, ready for its next step.

    A `setup` takes the place of the model that the settings name, for a caller that has its own way to load one.
    """

    _settings: GRPOSettings

    def __init__(
        self, settings: GRPOSettings, ranks: Ranks, resources: ExitStack, setup: ModelSetup | None = None
    ) -> None:
        if settings.batch_size < ranks.size:
            raise ValueError(
                f"batch_size={settings.batch_size} counts all prompts of a step, and leaves none for some of "
                f"{ranks.size} processes; raise it"
            )
        if settings.exact is None:
            has_kernels = resolve_backend(settings.backend, ranks.device, torch.float32) == "triton"
            settings = replace(settings, exact=has_kernels)
        super().__init__(settings, ranks, resources)
        resources.enter_context(restoring_user_generators())
        self._num_idle_steps = 0  # the latest steps in a row that had nothing to learn from

        with ranks.failing_together():
            self._setup = setup or ModelSetup.from_settings(settings, ranks.device)
            self._read_task()
            eos_token_ids = self._setup.end_token_ids(self._task.data.has_conversations)
            model = self._build_model(self._setup, has_conversations=self._task.data.has_conversations)
            optimiser = Optimiser(model, weight_decay=settings.weight_decay or 0.0, clip=settings.clip, ranks=ranks)
            # This comes before a checkpoint is read, since the reference of a KL term is the model as the run began.
            self._update = PolicyUpdate(
                model,
                optimiser,
                ranks,
                settings,
                temperature=settings.temperature,
                max_tokens=settings.max_tokens,
                micro_batch_tokens=settings.micro_batch_tokens,
            )
            self._start_sampler(model, eos_token_ids)
        self._open_folder(
            _WholeModel(model, optimiser, ranks),
            tokenizer=self._setup.tokenizer,
            eos_token_ids=eos_token_ids,
            provenance=ranks.on_main(self._identify_inputs),
            also_fixed=self._task.fixed_on_resume(),
        )
        batch = f"with {settings.batch_size} prompts of {settings.num_generations} completions in each"
        self.announce(self._describe_work(is_pretraining=self._setup.is_pretraining, manner=batch))

    def steps(self) -> Iterator[StepReport[GRPORecord]]:
        """Make the remaining steps, and yield a report after each."""
        for step in range(self.start_step + 1, self.num_steps + 1):
            with _naming_non_finite_step(step):
                report = self._step(step)
            if self._is_evaluated(step):
                try:
                    report = self._with_evaluation(report)
                except _FAILURES_THAT_SPARE_THE_WEIGHTS:
                    yield report  # The step itself is whole, and a resumed run evaluates it.
                    self._save_after_failure()
                    raise
            yield report

    def _step(self, step: int) -> StepReport[GRPORecord]:
        """Sample and score the next batch, and update the weights."""
        settings = self._settings
        rewards = self._task.rewards
        meter = StepMeter(self._ranks.device)
        self._seed_generators(step)
        try:
            with self._ranks.failing_together():
                prompts = self._task.data.next_batch(settings.batch_size)
            seeds = sampling_seeds(settings.seed, step, len(prompts))
            batch = self._sample_and_score(prompts, seeds, settings.num_generations, step - 1, meter)
        except _FAILURES_THAT_SPARE_THE_WEIGHTS:
            self._save_after_failure()
            raise

        lr = settings.rate(step, pretraining=False, num_steps=self.num_steps)
        with meter.measuring("update"), self._saving_if_out_of_memory():
            advantages = group_advantages(
                batch.outcomes.by_function,
                rewards.weights,
                scale_rewards=settings.scale_rewards,
                multi_objective_aggregation=settings.multi_objective_aggregation,
            )
            update = self._update.update(batch.groups, advantages[batch.share], lr)

        record = self._record(step, lr, batch.outcomes, advantages, update, meter)
        self._warn_if_idle(record)
        summary = f"reward {record.reward:.4f}, {record.completion_length:,.0f} tokens, gap {record.logprob_gap:.2g}"
        return StepReport(
            step=step,
            record=record,
            metrics=record.metrics(),
            summary=summary,
            cursor=self._task.data.cursor,
            optimiser_steps=step * settings.num_iterations,
            texts=self._completion_texts("completions", batch),
        )

    def _sample_and_score(
        self, prompts: list[Prompt], seeds: list[int], num_generations: int, completed_steps: int, meter: StepMeter
    ) -> _SampledBatch:
        """Sample and score this rank's share of the prompts, and gather all outcomes. All ranks fail if one does."""
        from transformers import TrainerState

        ranks = self._ranks
        share = ranks.share_of(len(prompts))
        pool_bytes = self._policy.cache_bytes
        with meter.measuring("sampling", pool_bytes), ranks.failing_together(), self._policy.sampling():
            groups = self._rollouts.sample(prompts[share], seeds[share], num_generations)
        with meter.measuring("reward"), ranks.failing_together():
            state = TrainerState(
                global_step=completed_steps,
                max_steps=self.num_steps,
                epoch=self._task.data.epoch,
                is_world_process_zero=ranks.is_main,
            )
            rewards = self._task.rewards.score(groups, trainer_state=state)
        own_outcomes = BatchOutcomes(
            rewards.by_function.reshape(len(groups), num_generations, len(self._task.rewards.names)),
            [EpisodeCounts.of(episode) for group in groups for episode in group.episodes],
            list(rewards.metrics.items()),
        )
        outcomes = BatchOutcomes.concatenate(ranks.all_gather(own_outcomes))
        return _SampledBatch(groups, share, outcomes, rewards.extra_columns)

    def _is_evaluated(self, step: int) -> bool:
        return bool(self._held_out_prompts) and (step % self._settings.eval_every == 0 or step == self.num_steps)

    def _with_evaluation(self, report: StepReport[GRPORecord]) -> StepReport[GRPORecord]:
        """Return a step's report with the rewards that its new weights get on the held-out prompts."""
        held_out, evaluation = self._evaluate(report.step)
        return replace(
            report,
            record=replace(report.record, **held_out),
            metrics={**report.metrics, **evaluation.metrics},
            held_out_reward=evaluation.held_out_reward,
            texts={**report.texts, **evaluation.texts},
        )

    def _make_missing_evaluation(self) -> Evaluation | None:
        state = self._resumed_state
        if state is None or state.held_out_reward is not None or not self._is_evaluated(state.step):
            return None
        _, evaluation = self._evaluate(state.step)
        return evaluation

    def _evaluate(self, step: int) -> tuple[dict[str, Any], Evaluation]:
        """Sample and score the held-out prompts after a step. Return the fields for its record, and what to log."""
        settings = self._settings
        prompts = self._held_out_prompts
        self._seed_generators(_EVALUATION_STEP)
        seeds = sampling_seeds(settings.seed, _EVALUATION_STEP, len(prompts))
        num_generations = settings.num_generations_eval or settings.num_generations
        meter = StepMeter(self._ranks.device)
        parts = []
        texts = {}
        for start in range(0, len(prompts), settings.batch_size):
            chosen = slice(start, start + settings.batch_size)
            with _naming_non_finite_step(step):
                batch = self._sample_and_score(prompts[chosen], seeds[chosen], num_generations, step, meter)
            parts.append(batch.outcomes)
            if start == 0:
                texts = self._completion_texts("held_out_completions", batch)
        outcomes = BatchOutcomes.concatenate(parts)
        held_out = {
            "held_out_reward": float(total_rewards(outcomes.by_function, self._task.rewards.weights).nanmean()),
            "held_out_rewards": outcomes.function_means(self._task.rewards.names),
        }
        metrics = as_metrics(held_out)
        return held_out, Evaluation(metrics.get("held_out_reward"), metrics, texts)

    def _seed_generators(self, step: int) -> None:
        self._seed_torch(step, self._ranks.rank)
        seed_user_generators(self._settings.seed, step, self._ranks.rank)

    def _record(
        self, step: int, lr: float, outcomes: BatchOutcomes, advantages: Tensor, update: UpdateMetrics, meter: StepMeter
    ) -> GRPORecord:
        totals = total_rewards(outcomes.by_function, self._task.rewards.weights)
        peak_bytes = max(self._ranks.all_gather(meter.peak_bytes))
        return GRPORecord(
            step=step,
            reward=float(totals.nanmean()),
            reward_std=standard_deviation(totals),
            rewards=outcomes.function_means(self._task.rewards.names),
            no_signal_share=float((advantages == 0).all(dim=1).double().mean()),
            trained_share=update.num_trained_episodes / len(outcomes.episodes),
            loss=update.loss,
            grad_norm=update.grad_norm,
            lr=lr,
            entropy=update.entropy,
            clipped_share=update.clipped_share,
            kl=update.kl,
            logprob_gap=update.logprob_gap,
            sampling_seconds=meter.seconds["sampling"],
            reward_seconds=meter.seconds["reward"],
            update_seconds=meter.seconds["update"],
            tokens_per_second=outcomes.num_sampled_tokens / (time.perf_counter() - meter.start_time),
            peak_memory_gib=peak_bytes / 2**30 if self._ranks.device.type == "cuda" else None,
            **outcomes.episode_metrics(has_tools=bool(self._task.tools)),
        )

    def _completion_texts(self, title: str, batch: _SampledBatch) -> dict[str, str]:
        """Return the text of the batch's first group under this title, on the rank that writes the log."""
        if not self._ranks.is_main or not self._settings.num_completions_to_log:
            return {}
        rewards = self._task.rewards
        first_rewards = batch.outcomes.by_function[:1]
        columns = batch.extra_columns | {"reward": total_rewards(first_rewards, rewards.weights)[0].tolist()}
        if len(rewards.names) > 1:
            for name, values in zip(rewards.names, first_rewards[0].T, strict=True):
                columns[f"rewards/{name}"] = values.tolist()
        num_shown = self._settings.num_completions_to_log
        return {title: describe_completions(batch.groups[0], columns, num_shown)}

    def _read_task(self) -> None:
        """Import the rewards and the tools, read the prompts, and settle the number of steps."""
        settings = self._settings
        self._task = Task.read(settings, self._setup, self._resources)
        data = self._task.data
        self.announce(data.summary())
        self.num_steps = settings.steps or data.count_steps(settings.epochs or 0, settings.batch_size)
        self._held_out_prompts = data.held_out_prompts(_MAX_HELD_OUT_BATCHES * settings.batch_size)
        if settings.keep_best and not self._held_out_prompts:
            raise ValueError("keep_best needs a held-out reward, and no prompt is held out; give eval_data or held_out")

    def _start_sampler(self, model: CausalLM, eos_token_ids: list[int]) -> None:
        """Make the sampler, whose KV pool is no larger than this rank's share of a batch can fill."""
        settings = self._settings
        most_prompts = math.ceil(settings.batch_size / self._ranks.size)
        self._policy = Policy(
            model,
            eos_token_ids=eos_token_ids,
            max_model_len=self._task.data.longest_prompt + settings.max_tokens,
            max_num_seqs=most_prompts * settings.num_generations,
            num_generations=settings.num_generations,
            max_tokens=settings.max_tokens,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            enforce_eager=settings.enforce_eager,
        )
        self._resources.callback(self._policy.close)
        self._rollouts = Rollouts(self._policy, self._task.render, settings)

    def _identify_inputs(self) -> Provenance:
        return Provenance.identify(
            None if self._setup.is_pretraining else self._setup.loader.source,
            self._setup.tokenizer,
            data_fingerprint=self._task.data.fingerprint,
            num_held_out=self._task.data.num_held_out,
            ranking_digest=self._task.data.eval_fingerprint if self._settings.keep_best else "",
            reference_adapter=self._setup.adapter_folder if self._settings.beta else None,
        )

    def _seek(self, cursor: dict[str, Any]) -> None:
        self._task.data.seek(cursor)

    @contextmanager
    def _saving_if_out_of_memory(self) -> Iterator[None]:
        """If the update runs out of memory, say what to change, and save the last step unless a weight has moved."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            error.add_note(
                "The update ran out of memory. Lower micro_batch_tokens or set checkpoint_activations; a resumed run "
                "may change both."
            )
            if self._update.failed_cleanly:
                self._save_after_failure()
            else:
                error.add_note("The weights may have changed since the last step, so the checkpoints are as they were.")
            raise

    def _save_after_failure(self) -> None:
        """Save the steps since the last checkpoint, after a failure that has not touched the weights."""
        if (step := self._save_last_step()) and self._ranks.is_main:
            logger.warning("Step %d is saved. Once the cause of this error is mended, go on with --resume.", step)

    def _warn_if_idle(self, record: GRPORecord) -> None:
        """Warn when several steps in a row have had nothing to learn from, since no error would say so."""
        if math.isnan(record.reward):
            cause = "every reward was None"
        elif record.no_signal_share == 1:
            cause = "all completions of each prompt got the same reward; see them in TensorBoard, and check the reward"
        elif record.trained_share == 0:
            cause = "every completion with an advantage was truncated, and so masked; raise max_tokens"
        else:
            self._num_idle_steps = 0
            return
        self._num_idle_steps += 1
        if self._num_idle_steps == _STEPS_BEFORE_WARNING and self._ranks.is_main:
            logger.warning("The last %d steps had nothing to learn from: %s.", _STEPS_BEFORE_WARNING, cause)


@contextmanager
def _naming_non_finite_step(step: int) -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError(f"in step {step}, {error}; the checkpoints are as they were") from error
