"""`train`: a whole run, from its settings to the saved model."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from .data.packing import PackedRow
from .logger import Record, StepReport
from .model_setup import ModelSetup
from .provenance import Provenance, rows_digest
from .ranks import Ranks
from .run import Run, joining_run
from .settings import Data, PathOrName, Settings
from .trainer import Trainer

_MAX_HELD_OUT_BATCHES = 8  # that an evaluation reads of the held-out share


def train(
    model: PathOrName,
    data: Data,
    out: PathOrName,
    steps: int | None = None,
    epochs: float | None = None,
    eval_data: Data | None = None,
    **options: Any,
) -> list[Record]:
    """Train a model or an adapter, leave it in the folder `out`, and return a record of each step of this call.

    Give `steps` or `epochs`. `options` are the other fields of `Settings`. Under torchrun, every process makes the same
    call.
    """
    settings = Settings(model, data, out, steps, epochs=epochs, eval_data=eval_data, **options)
    with joining_run(settings) as (ranks, resources):
        return TrainingRun(settings, ranks, resources).complete()


class TrainingRun(Run[Record]):
    """The model, the data and the folder of one run of `train`, ready for its next step."""

    def __init__(self, settings: Settings, ranks: Ranks, resources: ExitStack) -> None:
        if settings.batch_size < settings.accumulate * ranks.size:
            raise ValueError(
                f"batch_size={settings.batch_size} counts all rows of a step, and leaves none for some of "
                f"{settings.accumulate} turns on {ranks.size} processes; raise it"
            )
        super().__init__(settings, ranks, resources)
        self._next_batch: list[PackedRow] = []
        with ranks.failing_together():
            self._setup = ModelSetup.from_settings(settings, ranks.device)
            self._open_data(self._format, resources)
            eos_token_ids = self._setup.end_token_ids(self._data.has_conversations)
            self._seed_torch(step=0, rank=0)  # every rank must draw the same new adapter
            model = self._setup.build_model(settings)
            if ranks.is_main and settings.adapts and self._data.has_conversations:
                self._setup.warn_of_untrained_turn_ends(model)
        provenance = ranks.on_main(self._identify_inputs)

        weight_decay = settings.weight_decay
        if weight_decay is None:
            weight_decay = 0.0 if settings.adapts else 0.1
        self._trainer = Trainer(
            model,
            weight_decay=weight_decay,
            clip=settings.clip,
            accumulate=settings.accumulate,
            ranks=ranks,
            batch_shape=None if settings.enforce_eager else (settings.batch_size, self._setup.seq_len),
        )
        self._open_folder(
            self._trainer, tokenizer=self._setup.tokenizer, eos_token_ids=eos_token_ids, provenance=provenance
        )
        obstacle = "enforce_eager is set" if settings.enforce_eager else self._trainer.graph_obstacle
        graphs = f"without CUDA graphs, since {obstacle}" if obstacle else "with CUDA graphs"
        self.announce(self._describe_work(is_pretraining=self._setup.is_pretraining, manner=graphs))

    def steps(self) -> Iterator[StepReport[Record]]:
        """Make the remaining steps, and yield a report after each."""
        settings = self._settings
        for step in range(self.start_step + 1, self.num_steps + 1):
            start_time = time.perf_counter()
            is_last = step == self.num_steps
            lr = settings.rate(step, self._setup.is_pretraining, num_steps=self.num_steps)
            batch = self._next_batch
            cursor_after_batch = self._data.cursor

            self._seed_torch(step, self._ranks.rank)
            loss_and_grad_norm = self._trainer.train_step(batch, lr)
            if not is_last:  # the host packs the next batch while the device works
                self._next_batch = self._data.next_batch(settings.batch_size)
            loss, grad_norm = loss_and_grad_norm.tolist()

            if not math.isfinite(loss + grad_norm):
                self._seed_torch(step, self._ranks.rank)  # so that the repeated pass has the same dropout
                culprit = self._trainer.locate_non_finite(batch)
                raise FloatingPointError(
                    f"step {step} has a loss of {loss:.4g} and a gradient norm of {grad_norm:.4g}, and the first value "
                    f"that is not finite is {culprit}; the checkpoints are as they were"
                )
            num_tokens = sum(len(row.token_ids) for row in batch)
            tokens_per_second = num_tokens / (time.perf_counter() - start_time)
            held_out_loss = None
            if self._held_out_rows and (step % settings.eval_every == 0 or is_last):
                held_out_loss = self._trainer.evaluate(self._held_out_rows, settings.batch_size)
            record = Record(step, loss, grad_norm, lr, tokens_per_second, held_out_loss)
            yield StepReport(
                step=step,
                record=record,
                metrics={name: value for name, value in record._asdict().items() if name != "step"},
                summary=f"loss {loss:.4f}, {tokens_per_second:,.0f} tok/s",
                cursor=cursor_after_batch,
                held_out_loss=held_out_loss,
            )

    def _open_data(self, run_format: int, resources: ExitStack) -> None:
        """Read the data, settle the number of steps, and pack the held-out rows and the first batch."""
        settings = self._settings
        self._data = self._setup.open_data(settings, run_format=run_format)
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
            ranking_digest=rows_digest(self._held_out_rows if self._settings.keep_best else []),
        )

    def _seek(self, cursor: dict[str, Any]) -> None:
        self._data.seek(cursor)
        self._next_batch = self._data.next_batch(self._settings.batch_size)
