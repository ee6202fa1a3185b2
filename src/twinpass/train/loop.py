"""A run from its settings to its model."""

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
from .documents import read_documents
from .journal import Record, journal
from .packing import Cursor, Rows
from .ranks import Ranks
from .settings import Name, Settings
from .stepper import Stepper
from .subject import Subject

HELD_OUT_BATCHES = 8


def train(model: Name, data: Name, out: Name, steps: int, **options: Any) -> list[Record]:
    """Leave the trained model in `out`, and return the steps made. `options` are those of `Settings`."""
    settings, folder_path = Settings(model, data, out, steps, **options), Path(out).expanduser()
    if missing := [name for name in ("datasets", "tensorboard") if find_spec(name) is None]:
        raise ValueError(f"training needs {' and '.join(missing)}; run pip install 'twinpass[train]'")
    with Ranks.joined(settings.device) as ranks, torch.enable_grad(), ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        run = Run(settings, folder_path, ranks, stack)
        with ranks.together():
            write = stack.enter_context(journal(folder_path, run.done, settings)) if ranks.leads else lambda _: None
        records = []
        for record, cursor in run.steps():
            write(record)
            records.append(record)
            if record.step % settings.save_every == 0 or record.step == steps:
                checkpoint.save(folder_path / folder.CHECKPOINTS, record.step, cursor, run.stepper.optimiser, ranks)
        folder.export(folder_path, run.stepper, run.subject.tokenizer, settings.adapts)
    return records


class Run:
    """Nothing is written until the model and the first of the data have been read."""

    def __init__(self, settings: Settings, out: Path, ranks: Ranks, stack: ExitStack) -> None:
        self.settings, self.ranks, self.done = settings, ranks, 0
        if settings.batch_size < settings.accumulate * ranks.size:
            raise ValueError(
                f"batch_size={settings.batch_size} counts all rows of a step, and leaves none for some of "
                f"{settings.accumulate} turns on {ranks.size} processes; raise it"
            )
        with ranks.together():
            folder.check(out, settings)
            self.subject = subject = Subject.read(settings, ranks.device)
            read = partial(read_documents, settings.data, settings.subset, settings.split)
            self.rows = Rows(read, subject.tokenizer, subject.seq_len, settings.held_out, settings.seed)
            self.held_out = self.rows.held_out_rows(HELD_OUT_BATCHES * settings.batch_size)
            self.batch = self.rows.take(settings.batch_size)
            self._reseed(0, 0)
            model = subject.build(settings)
        decay = settings.weight_decay if settings.weight_decay is not None else 0.0 if settings.adapts else 0.1
        self.stepper = Stepper(model, decay, settings.clip, settings.accumulate, ranks)
        with ranks.together():
            if ranks.leads:
                stack.enter_context(folder.claimed(out, settings, model, subject.tokenizer))
        if saved := checkpoint.existing(out / folder.CHECKPOINTS):
            self.done, cursor = checkpoint.load(saved[-1], self.stepper.optimiser, ranks)
            if self.done > settings.steps:
                raise ValueError(f"the run in {out} is at step {self.done}, beyond steps={settings.steps}")
            self.rows.seek(cursor)
            self.batch = self.rows.take(settings.batch_size)
        if ranks.leads and not settings.quiet:
            trained = sum(weight.numel() for weight in self.stepper.optimiser.weights.values())
            what = "new weights" if subject.loader.dummy else "adapter weights" if settings.adapts else "weights"
            held = f"{len(self.rows.held_out)} records are held out"
            print(f"Training {trained:,} {what} on {ranks.device} from step {self.done}; {held}.", file=sys.stderr)

    def steps(self) -> Iterator[tuple[Record, Cursor]]:
        """Each with the place in the data where the next begins."""
        settings = self.settings
        for step in range(self.done + 1, settings.steps + 1):
            began, lr = time.perf_counter(), settings.rate(step, self.subject.loader.dummy)
            batch, cursor = self.batch, self.rows.cursor
            self._reseed(step, self.ranks.rank)
            results = self.stepper.launch(batch, lr)
            self.batch = self.rows.take(settings.batch_size) if step < settings.steps else []  # while the device works
            loss, norm = results.tolist()
            if not math.isfinite(loss + norm):
                self._reseed(step, self.ranks.rank)
                raise FloatingPointError(
                    f"step {step} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, and the first value that "
                    f"is not finite is {self.stepper.first_bad_layer(batch)}; the checkpoints are as they were"
                )
            record = Record(step, loss, norm, lr, sum(len(row.ids) for row in batch) / (time.perf_counter() - began))
            if self.held_out and (step % settings.eval_every == 0 or step == settings.steps):
                record = record._replace(held_out_loss=self.stepper.evaluate(self.held_out, settings.batch_size))
            yield record, cursor

    def _reseed(self, step: int, rank: int) -> None:
        """So a checkpoint needs no random state."""
        device, seed = (
            self.ranks.device,
            int(np.random.SeedSequence([self.settings.seed, step, rank]).generate_state(1)[0]),
        )
        (torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator).manual_seed(
            seed
        )
