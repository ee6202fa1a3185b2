"""`train`: a whole run, from its settings to the saved model."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..lora.base_quantization import BaseQuantization
from . import checkpoint, guards
from .checkpoint import FORMAT_VERSION, CheckpointState
from .data.packing import PackedRow
from .folder import RunFolder, locked
from .logger import Record, open_logger
from .model_setup import ModelSetup
from .provenance import Provenance
from .ranks import Ranks
from .saver import RunSaver
from .settings import Data, PathOrName, Settings
from .trainer import Trainer

logger = logging.getLogger(__name__)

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
    if missing := [name for name in ("datasets", "tensorboard", "xxhash") if find_spec(name) is None]:
        raise ValueError(f"training needs {' and '.join(missing)}; run pip install {' '.join(missing)}")

    with Ranks.join(settings.device) as ranks, torch.enable_grad(), ExitStack() as resources:
        # The run seeds torch's default generator, and gives the caller its state back at the end.
        resources.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        run = TrainingRun(settings, ranks, resources)
        resources.enter_context(run.explaining_interrupts())
        log_step = None
        with ranks.failing_together():
            if ranks.is_main:
                log_step = resources.enter_context(
                    open_logger(run.folder, settings, completed_steps=run.start_step, num_steps=run.num_steps)
                )

        records = []
        for record, cursor in run.steps():
            records.append(record)
            if log_step is not None:
                log_step(record)
            if record.step % settings.save_every == 0 or record.step == run.num_steps or run.saver.is_new_best(record):
                run.saver.save_checkpoint(record, cursor)
        run.saver.save_result()
    run.announce(f"Saved the {'adapter' if settings.adapts else 'model'} in {settings.out}.")
    return records


class TrainingRun:
    """The model, the data and the folder of one run, ready for its next step.

    The constructor changes nothing in the folder until it has read the model, the data and the checkpoint to resume
    from, so a mistake in any of them leaves the folder as it was. The folder stays locked until `resources` is closed.
    """

    def __init__(self, settings: Settings, ranks: Ranks, resources: ExitStack) -> None:
        if settings.batch_size < settings.accumulate * ranks.size:
            raise ValueError(
                f"batch_size={settings.batch_size} counts all rows of a step, and leaves none for some of "
                f"{settings.accumulate} turns on {ranks.size} processes; raise it"
            )
        self.start_step = 0  # how many steps an earlier run has made
        self._settings = settings
        self._ranks = ranks
        self._next_batch: list[PackedRow] = []
        out = Path(settings.out).expanduser()

        earlier_run = ranks.on_main(lambda: guards.check_may_write(out, settings))
        run_format = earlier_run.record.began_in_format if earlier_run and settings.resume else FORMAT_VERSION
        with ranks.failing_together():
            self._setup = ModelSetup.from_settings(settings, ranks.device)
            self._open_data(run_format, resources)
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

        with ranks.failing_together():
            if ranks.is_main:
                resources.enter_context(locked(out))
        self.folder = self._open_folder(out, provenance)
        self.saver = RunSaver(
            self.folder,
            self._trainer,
            settings,
            tokenizer=self._setup.tokenizer,
            eos_token_ids=eos_token_ids,
            provenance=provenance,
        )
        self.announce(self._summary())

    def steps(self) -> Iterator[tuple[Record, dict[str, Any]]]:
        """Make the remaining steps. After each, yield its record and the place in the data where the next begins."""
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
            yield Record(step, loss, grad_norm, lr, tokens_per_second, held_out_loss), cursor_after_batch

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
            ranking_rows=self._held_out_rows if self._settings.keep_best else [],
        )

    def _open_folder(self, out: Path, provenance: Provenance) -> RunFolder:
        """Resume the run in the locked folder, replace it, or begin the first there."""
        ranks = self._ranks
        config = self._trainer.model.config
        new_record = ranks.on_main(lambda: guards.describe_run(self._settings, self._setup.tokenizer, config))
        # Another run may have used the folder while this one was loading.
        earlier_run = ranks.on_main(lambda: guards.check_may_write(out, self._settings))
        if earlier_run is not None and self._settings.resume:
            guards.check_same_run(earlier_run, new_record, config)
            if resume_point := ranks.on_main(lambda: guards.find_resume_point(earlier_run, provenance)):
                self._resume_from(*resume_point)
            ranks.on_main(lambda: earlier_run.start(self.start_step))
            return earlier_run
        folder = RunFolder(out, new_record)
        ranks.on_main(lambda: folder.begin(replacing=earlier_run))
        return folder

    def _resume_from(self, folder: Path, state: CheckpointState) -> None:
        """Restore the weights, the optimiser and the place in the data from a checkpoint."""
        if state.step > self.num_steps:
            raise ValueError(f"the run in {self._settings.out} is at step {state.step}, beyond steps={self.num_steps}")
        checkpoint.load(folder, state, self._trainer.optimiser, self._ranks)
        self.start_step = state.step
        self._data.seek(state.cursor)
        self._next_batch = self._data.next_batch(self._settings.batch_size)

    @contextmanager
    def explaining_interrupts(self) -> Iterator[None]:
        """After Ctrl-C, say what is left of the run."""
        try:
            yield
        except KeyboardInterrupt:
            if checkpoints := self.folder.checkpoints():
                self.announce(f"Interrupted. To go on from {checkpoints[-1]}, run this again with --resume.")
            else:
                self.announce("Interrupted before the first checkpoint. To start anew, run this again with --resume.")
            raise

    def announce(self, text: str) -> None:
        """Log a line once for all ranks, unless the run is quiet."""
        if self._ranks.is_main and not self._settings.quiet:
            logger.info("%s", text)

    def _summary(self) -> str:
        """Return the line that tells the user what is about to be trained."""
        if self.start_step == self.num_steps:
            return f"The run has made its {self.num_steps} steps already. To go on, give it more steps or epochs."
        num_weights = sum(weight.numel() for weight in self._trainer.optimiser.weights.values())
        if self._setup.is_pretraining:
            kind = "new weights"
        elif self._settings.adapts:
            base = BaseQuantization.of(self._trainer.model)
            kind = "adapter weights" if base is None else f"adapter weights over a base in {base.formats}"
        else:
            kind = "weights"
        steps = f"from step {self.start_step} to step {self.num_steps}"
        mode = " in exact mode" if self._settings.exact else ""
        obstacle = "enforce_eager is set" if self._settings.enforce_eager else self._trainer.graph_obstacle
        graphs = f"without CUDA graphs, since {obstacle}" if obstacle else "with CUDA graphs"
        return f"Training {num_weights:,} {kind} on {self._ranks.device}{mode} {steps}, {graphs}."

    def _seed_torch(self, step: int, rank: int) -> None:
        """Seed the device's default generator from the step and the rank, so a checkpoint needs no random state."""
        seed = int(np.random.SeedSequence([self._settings.seed, step, rank]).generate_state(1)[0])
        device = self._ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)
