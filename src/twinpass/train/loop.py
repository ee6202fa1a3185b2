"""`train`: a whole run, from its settings to the saved model."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import checkpoint, folder
from .data.documents import read_documents
from .data.loader import PackedDataLoader
from .data.packing import DataCursor
from .logger import Record, open_logger
from .model_setup import ModelSetup
from .ranks import Ranks
from .settings import PathOrName, Settings
from .trainer import Trainer

_MAX_HELD_OUT_BATCHES = 8  # that an evaluation reads


def train(model: PathOrName, data: PathOrName, out: PathOrName, steps: int, **options: Any) -> list[Record]:
    """Train a model or an adapter, leave it in the folder `out`, and return a record of each step of this call.

    `options` are the other fields of `Settings`. Under torchrun, every process makes the same call.
    """
    settings = Settings(model, data, out, steps, **options)
    out_folder = Path(out).expanduser()
    if missing := [name for name in ("datasets", "tensorboard") if find_spec(name) is None]:
        raise ValueError(f"training needs {' and '.join(missing)}; run pip install 'twinpass[train]'")

    with Ranks.join(settings.device) as ranks, torch.enable_grad(), ExitStack() as resources:
        # The run seeds torch's default generator, and gives the caller its state back at the end.
        resources.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        run = TrainingRun(settings, out_folder, ranks, resources)
        log_step = None
        with ranks.failing_together():
            if ranks.is_main:
                log_step = resources.enter_context(open_logger(out_folder, run.start_step, settings))

        records = []
        for record, cursor in run.steps():
            records.append(record)
            if log_step is not None:
                log_step(record)
            if record.step % settings.save_every == 0 or record.step == steps:
                run.save_checkpoint(record.step, cursor)
        run.save_result()
    return records


class TrainingRun:
    """The model, the data and the folder of one run, ready for its next step.

    The constructor writes nothing until it has read the model and the first of the data, so a mistake in either leaves
    the folder as it was. The folder stays locked until `resources` is closed.
    """

    def __init__(self, settings: Settings, out: Path, ranks: Ranks, resources: ExitStack) -> None:
        if settings.batch_size < settings.accumulate * ranks.size:
            raise ValueError(
                f"batch_size={settings.batch_size} counts all rows of a step, and leaves none for some of "
                f"{settings.accumulate} turns on {ranks.size} processes; raise it"
            )
        self.start_step = 0  # how many steps an earlier run has made
        self._settings = settings
        self._out = out
        self._ranks = ranks

        with ranks.failing_together():
            folder.check_may_write(out, settings)
            self._setup = ModelSetup.from_settings(settings, ranks.device)
            self._data = PackedDataLoader(
                partial(read_documents, settings.data, settings.subset, settings.split),
                self._setup.tokenizer,
                seq_len=self._setup.seq_len,
                held_out_share=settings.held_out,
                seed=settings.seed,
            )
            self._held_out_rows = self._data.held_out_rows(_MAX_HELD_OUT_BATCHES * settings.batch_size)
            self._next_batch = self._data.next_batch(settings.batch_size)
            self._seed_torch(step=0, rank=0)  # every rank must draw the same new adapter
            model = self._setup.build_model(settings)

        weight_decay = settings.weight_decay
        if weight_decay is None:
            weight_decay = 0.0 if settings.adapts else 0.1
        self._trainer = Trainer(
            model, weight_decay=weight_decay, clip=settings.clip, accumulate=settings.accumulate, ranks=ranks
        )

        with ranks.failing_together():
            if ranks.is_main:
                resources.enter_context(folder.claim(out, settings, model, self._setup.tokenizer))
        # Unless the run resumes, claiming the folder has removed its checkpoints.
        if checkpoints := checkpoint.list_checkpoints(out / folder.CHECKPOINTS_FOLDER):
            self._resume_from(checkpoints[-1])
        if ranks.is_main and not settings.quiet:
            print(self._summary(), file=sys.stderr)

    def steps(self) -> Iterator[tuple[Record, DataCursor]]:
        """Make the remaining steps. After each, yield its record and the place in the data where the next begins."""
        settings = self._settings
        for step in range(self.start_step + 1, settings.steps + 1):
            start_time = time.perf_counter()
            is_last = step == settings.steps
            lr = settings.rate(step, self._setup.is_pretraining)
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

    def save_checkpoint(self, step: int, cursor: DataCursor) -> None:
        """Save the state after `step`, with the cursor that `steps` gave for it."""
        checkpoint.save(self._out / folder.CHECKPOINTS_FOLDER, step, cursor, self._trainer.optimiser, self._ranks)

    def save_result(self) -> None:
        """Leave the trained adapter or model in the run's folder."""
        if self._settings.adapts:
            folder.save_adapter(self._out, self._trainer)
        else:
            folder.save_model(self._out, self._trainer, self._setup.tokenizer)

    def _resume_from(self, checkpoint_folder: Path) -> None:
        """Restore the weights, the optimiser and the place in the data."""
        settings = self._settings
        self.start_step, cursor = checkpoint.load(checkpoint_folder, self._trainer.optimiser, self._ranks)
        if self.start_step > settings.steps:
            raise ValueError(f"the run in {self._out} is at step {self.start_step}, beyond steps={settings.steps}")
        self._data.seek(cursor)
        self._next_batch = self._data.next_batch(settings.batch_size)

    def _summary(self) -> str:
        """Return the line that tells the user what is about to be trained."""
        num_weights = sum(weight.numel() for weight in self._trainer.optimiser.weights.values())
        if self._setup.is_pretraining:
            kind = "new weights"
        elif self._settings.adapts:
            kind = "adapter weights"
        else:
            kind = "weights"
        return (
            f"Training {num_weights:,} {kind} on {self._ranks.device} from step {self.start_step}; "
            f"{len(self._data.held_out)} records are held out."
        )

    def _seed_torch(self, step: int, rank: int) -> None:
        """Seed the device's default generator from the step and the rank, so a checkpoint needs no random state."""
        seed = int(np.random.SeedSequence([self._settings.seed, step, rank]).generate_state(1)[0])
        device = self._ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)
