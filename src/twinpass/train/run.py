"""What every kind of run does around its steps: it takes its folder, resumes, logs and saves."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from ..lora.base_quantization import BaseQuantization
from ..models import CausalLM
from . import checkpoint, guards
from .checkpoint import FORMAT_VERSION, CheckpointState
from .folder import RunFolder, locked
from .logger import Evaluation, StepReport, open_logger
from .model_setup import ModelSetup
from .provenance import Provenance
from .ranks import Ranks
from .saver import Learner, RunSaver
from .settings import Settings

logger = logging.getLogger(__name__)

RecordType = TypeVar("RecordType")


@contextmanager
def joining_run(settings: Settings, timeout: timedelta | None = None) -> Iterator[tuple[Ranks, ExitStack]]:
    """Join the processes of a run. Yield them, and a stack for all that must be closed when the run ends."""
    if missing := [name for name in ("datasets", "tensorboard", "xxhash") if find_spec(name) is None]:
        raise ValueError(f"training needs {' and '.join(missing)}; run pip install {' '.join(missing)}")
    with Ranks.join(settings.device, timeout) as ranks, torch.enable_grad(), ExitStack() as resources:
        # The run seeds torch's default generator, and gives the caller its state back at the end.
        resources.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        yield ranks, resources


class Run(ABC, Generic[RecordType]):
    """A run in its folder. A subclass reads the model and the data, calls `_open_folder`, and makes the steps.

    Nothing in the folder changes before `_open_folder` has read the checkpoint to resume from, so a mistake in the
    model, the data or that checkpoint leaves the folder as it was. The folder stays locked until `resources` is closed.
    """

    num_steps: int  # a subclass sets this before it opens the folder

    def __init__(self, settings: Settings, ranks: Ranks, resources: ExitStack) -> None:
        self.start_step = 0  # how many steps an earlier run has made
        self._resumed_state: CheckpointState | None = None  # of the checkpoint that it left
        self._settings = settings
        self._ranks = ranks
        self._resources = resources
        self._unsaved_report: StepReport[RecordType] | None = None  # of the last step, unless it has a checkpoint
        self._out = Path(settings.out).expanduser()
        earlier_run = ranks.on_main(lambda: guards.check_may_write(self._out, settings))
        self._format = earlier_run.record.began_in_format if earlier_run and settings.resume else FORMAT_VERSION

    @abstractmethod
    def steps(self) -> Iterator[StepReport[RecordType]]:
        """Make the remaining steps, and yield a report after each."""

    @abstractmethod
    def _seek(self, cursor: dict[str, Any]) -> None:
        """Go on from the place that a step's report gave as its `cursor`."""

    def _build_model(self, setup: ModelSetup, *, has_conversations: bool) -> CausalLM:
        """Return the model as the run begins, which is the same on every rank."""
        self._seed_torch(step=0, rank=0)  # every rank must draw the same new adapter
        model = setup.build_model(self._settings)
        if self._ranks.is_main and self._settings.adapts and has_conversations:
            setup.warn_of_untrained_turn_ends(model)
        return model

    def _make_missing_evaluation(self) -> Evaluation | None:
        """Evaluate the step that the run has resumed from, if that is due and its checkpoint has no result.

        Only a kind of run that saves a step whose evaluation has failed needs this.
        """
        return None

    def complete(self) -> list[RecordType]:
        """Make, log and save the remaining steps, leave the result in the folder, and return the steps' records."""
        settings = self._settings
        self._resources.enter_context(self._explaining_interrupts())
        late_evaluation = self._make_missing_evaluation()
        log_step: Callable[[StepReport[RecordType]], None] | None = None
        with self._ranks.failing_together():
            if self._ranks.is_main:
                log_step = self._resources.enter_context(
                    open_logger(
                        self.folder,
                        settings,
                        completed_steps=self.start_step,
                        num_steps=self.num_steps,
                        late_evaluation=late_evaluation,
                    )
                )
        # This follows the log, so that after a kill between the two the step is evaluated once more.
        if late_evaluation is not None and late_evaluation.held_out_reward is not None:
            self.saver.add_held_out_reward(late_evaluation.held_out_reward)
            self.announce(f"step {self.start_step}: held-out reward {late_evaluation.held_out_reward:.4f}")

        records = []
        for report in self.steps():
            records.append(report.record)
            if log_step is not None:
                log_step(report)
            self._unsaved_report = report
            is_due = report.step % settings.save_every == 0 or report.step == self.num_steps
            if is_due or self.saver.is_new_best(report):
                self._save_last_step()
        self.saver.save_result()
        self._resources.close()  # the progress bar ends before the last line
        self.announce(f"Saved the {'adapter' if settings.adapts else 'model'} in {settings.out}.")
        return records

    def announce(self, text: str) -> None:
        """Log a line once for all ranks, unless the run is quiet."""
        if self._ranks.is_main and not self._settings.quiet:
            logger.info("%s", text)

    def _save_last_step(self) -> int | None:
        """Save the last step that was logged, and return its number, unless it has a checkpoint.

        The weights must still be those after that step. Every rank must call this.
        """
        report = self._unsaved_report
        if report is None:
            return None
        self.saver.save_checkpoint(report)
        self._unsaved_report = None
        return report.step

    def _open_folder(
        self,
        learner: Learner,
        *,
        tokenizer: Any,
        eos_token_ids: list[int],
        provenance: Provenance,
        also_fixed: Mapping[str, Any] | None = None,
    ) -> None:
        """Lock the folder, and resume the run in it, replace that run, or begin the first there.

        `also_fixed` is what a resumed run must repeat beside its settings, in values that JSON can hold.
        """
        settings = self._settings
        ranks = self._ranks
        self._learner = learner
        with ranks.failing_together():
            if ranks.is_main:
                self._resources.enter_context(locked(self._out))

        config = learner.model.config
        new_record = ranks.on_main(lambda: guards.describe_run(settings, tokenizer, config, also_fixed or {}))
        # Another run may have used the folder while this one was loading.
        earlier_run = ranks.on_main(lambda: guards.check_may_write(self._out, settings))
        if earlier_run is not None and settings.resume:
            guards.check_same_run(earlier_run, new_record, config)
            if resume_point := ranks.on_main(lambda: guards.find_resume_point(earlier_run, provenance)):
                self._resume_from(*resume_point)
            ranks.on_main(lambda: earlier_run.start(self.start_step))
            self.folder = earlier_run
        else:
            self.folder = RunFolder(self._out, new_record)
            ranks.on_main(lambda: self.folder.begin(replacing=earlier_run))
        self.saver = RunSaver(
            self.folder, learner, settings, tokenizer=tokenizer, eos_token_ids=eos_token_ids, provenance=provenance
        )

    def _resume_from(self, folder: Path, state: CheckpointState) -> None:
        """Restore the weights, the optimiser and the place in the data from a checkpoint."""
        if state.step > self.num_steps:
            raise ValueError(f"the run in {self._settings.out} is at step {state.step}, beyond steps={self.num_steps}")
        checkpoint.load(folder, state, self._learner.optimiser, self._ranks)
        self.start_step = state.step
        self._resumed_state = state
        self._seek(state.cursor)

    @contextmanager
    def _explaining_interrupts(self) -> Iterator[None]:
        """After Ctrl-C, say what is left of the run."""
        try:
            yield
        except KeyboardInterrupt:
            if checkpoints := self.folder.checkpoints():
                self.announce(f"Interrupted. To go on from {checkpoints[-1]}, run this again with --resume.")
            else:
                self.announce("Interrupted before the first checkpoint. To start anew, run this again with --resume.")
            raise

    def _describe_work(self, *, is_pretraining: bool, manner: str) -> str:
        """Return the line that tells the user what is about to be trained. `manner` is its last clause."""
        if self.start_step == self.num_steps:
            return f"The run has made its {self.num_steps} steps already. To go on, give it more steps or epochs."
        num_weights = sum(weight.numel() for weight in self._learner.optimiser.weights.values())
        if is_pretraining:
            kind = "new weights"
        elif self._settings.adapts:
            base = BaseQuantization.of(self._learner.model)
            kind = "adapter weights" if base is None else f"adapter weights over a base in {base.formats}"
        else:
            kind = "weights"
        steps = f"from step {self.start_step} to step {self.num_steps}"
        mode = " in exact mode" if self._settings.exact else ""
        return f"Training {num_weights:,} {kind} on {self._ranks.device}{mode} {steps}, {manner}."

    def _seed_torch(self, step: int, rank: int) -> None:
        """Seed the device's default generator from the step and the rank, so a checkpoint needs no random state."""
        seed = int(np.random.SeedSequence([self._settings.seed, step, rank]).generate_state(1)[0])
        device = self._ranks.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)
