"""`train`: a whole run, from its settings to the saved model."""

import logging
import math
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

from ..models import CausalLM
from .data import TrainingData
from .data.loader import Row
from .data.packing import PackedRow
from .data.preferences import Pair
from .dpo import DPORecord, DPOTrainer, PairMetrics
from .logger import Record, StepReport
from .model_setup import ModelSetup
from .provenance import Provenance, examples_digest, rows_digest
from .ranks import Ranks
from .run import Run, joining_run
from .settings import Data, PathOrName, Settings
from .trainer import ShardedTrainer, Trainer

logger = logging.getLogger(__name__)

_MAX_HELD_OUT_BATCHES = 8  # that an evaluation reads of the held-out share

StepRecord = TypeVar("StepRecord", Record, DPORecord)


def train(
    model: PathOrName,
    data: Data,
    out: PathOrName,
    steps: int | None = None,
    epochs: float | None = None,
    eval_data: Data | None = None,
    **options: Any,
) -> list[Record] | list[DPORecord]:
    """Train a model or an adapter, leave it in the folder `out`, and return a record of each step of this call.

    Give `steps` or `epochs`. `options` are the other fields of `Settings`. With `objective="dpo"` the data are
    preference pairs, and the records are `DPORecord`s. Under torchrun, every process makes the same call.
    """
    Settings.check_keywords(options)
    settings = Settings(model, data, out, steps, epochs=epochs, eval_data=eval_data, **options)
    with joining_run(settings) as (ranks, resources):
        if settings.objective == "dpo":
            return DPORun(settings, ranks, resources).complete()
        return SFTRun(settings, ranks, resources).complete()


class TrainingRun(Run[StepRecord], Generic[StepRecord, Row]):
    """The model, the data and the folder of one run of `train`, ready for a step. A subclass has the objective."""

    def __init__(self, settings: Settings, ranks: Ranks, resources: ExitStack) -> None:
        if settings.batch_size < settings.accumulate * ranks.size:
            raise ValueError(
                f"batch_size={settings.batch_size} counts all rows of a step, and leaves none for some of "
                f"{settings.accumulate} turns on {ranks.size} processes; raise it"
            )
        super().__init__(settings, ranks, resources)
        self._next_batch: list[Row] = []
        with ranks.failing_together():
            self._setup = ModelSetup.from_settings(settings, ranks.device)
            self._open_data(self._format, resources)
            eos_token_ids = self._setup.end_token_ids(self._data.has_conversations)
            model = self._build_model(self._setup, has_conversations=self._data.has_conversations)
        provenance = ranks.on_main(self._identify_inputs)

        self._trainer = self._build_trainer(model)
        self._open_folder(
            self._trainer, tokenizer=self._setup.tokenizer, eos_token_ids=eos_token_ids, provenance=provenance
        )
        self.announce(self._describe_work(is_pretraining=self._setup.is_pretraining, manner=self._describe_manner()))

    @abstractmethod
    def _build_trainer(self, model: CausalLM) -> ShardedTrainer[Row]:
        """Return the trainer of a model that still has the weights with which the run began."""

    @abstractmethod
    def _describe_manner(self) -> str:
        """Return the last clause of the line that opens the run."""

    @abstractmethod
    def _count_tokens(self, row: Row) -> int:
        """Return the tokens that a row adds to `tokens_per_second`."""

    @abstractmethod
    def _digest_rows(self, rows: list[Row]) -> str:
        """Return a digest of the rows' tokens and labels."""

    @abstractmethod
    def _finish_record(self, record: Record, step_metrics: list[float], held_out_rows: list[Row]) -> StepRecord:
        """Add to a record what the trainer's step gave after the gradient norm, and an evaluation of any rows."""

    def _summarise(self, record: StepRecord) -> str:
        """Return the words beside the progress bar."""
        return f"loss {record.loss:.4f}, {record.tokens_per_second:,.0f} tok/s"

    def steps(self) -> Iterator[StepReport[StepRecord]]:
        """Make the remaining steps, and yield a report after each."""
        settings = self._settings
        for step in range(self.start_step + 1, self.num_steps + 1):
            start_time = time.perf_counter()
            is_last = step == self.num_steps
            lr = settings.rate(step, self._setup.is_pretraining, num_steps=self.num_steps)
            batch = self._next_batch
            cursor_after_batch = self._data.cursor

            self._seed_torch(step, self._ranks.rank)
            step_result = self._trainer.train_step(batch, lr)
            if not is_last:  # the host packs the next batch while the device works
                self._next_batch = self._data.next_batch(settings.batch_size)
            loss, grad_norm, *step_metrics = step_result.tolist()

            if not math.isfinite(loss + grad_norm):
                self._seed_torch(step, self._ranks.rank)  # so that the repeated pass has the same dropout
                culprit = self._trainer.locate_non_finite(batch)
                raise FloatingPointError(
                    f"step {step} has a loss of {loss:.4g} and a gradient norm of {grad_norm:.4g}, and the first value "
                    f"that is not finite is {culprit}; the checkpoints are as they were"
                )
            tokens_per_second = sum(map(self._count_tokens, batch)) / (time.perf_counter() - start_time)
            is_evaluated = step % settings.eval_every == 0 or is_last
            record = self._finish_record(
                Record(step, loss, grad_norm, lr, tokens_per_second),
                step_metrics,
                held_out_rows=self._held_out_rows if is_evaluated else [],
            )
            yield StepReport(
                step=step,
                record=record,
                metrics={name: value for name, value in record._asdict().items() if name != "step"},
                summary=self._summarise(record),
                cursor=cursor_after_batch,
                held_out_loss=record.held_out_loss,
            )

    def _open_data(self, run_format: int, resources: ExitStack) -> None:
        """Read the data, settle the number of steps, and pack the held-out rows and the first batch."""
        settings = self._settings
        self._data: TrainingData[Row] = self._setup.open_data(settings, run_format=run_format)
        resources.callback(self._data.close)
        self.announce(self._data.summary())
        self.num_steps = settings.steps or self._data.count_steps(settings.epochs or 0, settings.batch_size)
        self._held_out_rows = self._data.held_out_rows(_MAX_HELD_OUT_BATCHES * settings.batch_size)
        if settings.keep_best and not self._held_out_rows:
            raise ValueError("keep_best needs a held-out loss, and no record is held out; give eval_data or held_out")
        self._next_batch = self._data.next_batch(settings.batch_size)

    def _identify_inputs(self) -> Provenance:
        return Provenance.identify(
            None if self._setup.is_pretraining else self._setup.loader.source,
            self._setup.tokenizer,
            data_fingerprint=self._data.fingerprint,
            num_held_out=self._data.num_held_out,
            ranking_digest=self._digest_rows(self._held_out_rows if self._settings.keep_best else []),
            reference_adapter=self._setup.adapter_folder if self._settings.objective == "dpo" else None,
        )

    def _seek(self, cursor: dict[str, Any]) -> None:
        self._data.seek(cursor)
        self._next_batch = self._data.next_batch(self._settings.batch_size)


class SFTRun(TrainingRun[Record, PackedRow]):
    """A run that learns to predict its data: pretraining, or supervised fine-tuning."""

    _trainer: Trainer

    def _build_trainer(self, model: CausalLM) -> Trainer:
        settings = self._settings
        weight_decay = settings.weight_decay
        if weight_decay is None:
            weight_decay = 0.0 if settings.adapts else 0.1
        return Trainer(
            model,
            weight_decay=weight_decay,
            clip=settings.clip,
            accumulate=settings.accumulate,
            ranks=self._ranks,
            batch_shape=None if settings.enforce_eager else (settings.batch_size, self._setup.seq_len),
        )

    def _describe_manner(self) -> str:
        obstacle = "enforce_eager is set" if self._settings.enforce_eager else self._trainer.graph_obstacle
        return f"without CUDA graphs, since {obstacle}" if obstacle else "with CUDA graphs"

    def _count_tokens(self, row: PackedRow) -> int:
        return len(row.token_ids)

    def _digest_rows(self, rows: list[PackedRow]) -> str:
        return rows_digest(rows)

    def _finish_record(self, record: Record, step_metrics: list[float], held_out_rows: list[PackedRow]) -> Record:
        if not held_out_rows:
            return record
        return record._replace(held_out_loss=self._trainer.evaluate(held_out_rows, self._settings.batch_size))


class DPORun(TrainingRun[DPORecord, Pair]):
    """A run that learns to prefer the chosen side of each pair."""

    _trainer: DPOTrainer

    def _build_trainer(self, model: CausalLM) -> DPOTrainer:
        settings = self._settings
        if settings.lora_dropout and self._ranks.is_main:
            logger.warning("DPO runs without dropout, as in TRL, so lora_dropout is only saved with the adapter.")
        return DPOTrainer(
            model,
            beta=settings.dpo_beta,
            weight_decay=settings.weight_decay or 0.0,
            clip=settings.clip,
            accumulate=settings.accumulate,
            ranks=self._ranks,
        )

    def _describe_manner(self) -> str:
        settings = self._settings
        if settings.adapter is not None:
            reference = "the adapter as the run found it"
        else:
            reference = "the base model" if settings.adapts else "a frozen copy of the first weights"
        return f"by DPO with beta={settings.dpo_beta:g} against {reference}"

    def _count_tokens(self, row: Pair) -> int:
        return row.num_tokens

    def _digest_rows(self, rows: list[Pair]) -> str:
        return examples_digest(pair.to_lists() for pair in rows)

    def _finish_record(self, record: Record, step_metrics: list[float], held_out_rows: list[Pair]) -> DPORecord:
        fields = record._asdict() | PairMetrics._make(step_metrics)._asdict()
        if held_out_rows:
            held_out = self._trainer.evaluate(held_out_rows, self._settings.batch_size)
            fields |= {f"held_out_{name}": value for name, value in held_out._asdict().items()}
        return DPORecord(**fields)

    def _summarise(self, record: DPORecord) -> str:
        speed = f"{record.tokens_per_second:,.0f} tok/s"
        return f"loss {record.loss:.4f}, margin {record.margin:.3f}, accuracy {record.accuracy:.0%}, {speed}"
