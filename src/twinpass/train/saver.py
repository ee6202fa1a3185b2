"""Saving a run's checkpoints, and at its end the model or the adapter."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from .. import lora
from ..lora.base_quantization import BaseQuantization
from ..lora.targets import find_targets
from ..models import CausalLM
from ..models.checkpoint.saving import explaining_write_errors
from ..models.config import write_config
from ..models.tokenizer.writer import TextFiles
from . import checkpoint
from .checkpoint import CHECKPOINTS_FOLDER, SETUP_FOLDER, AdapterSettings, CheckpointState
from .folder import RunFolder
from .logger import StepReport
from .optimiser import Optimiser
from .provenance import Provenance
from .ranks import Ranks
from .settings import Settings

logger = logging.getLogger(__name__)


class Learner(Protocol):
    """A model in training, as far as saving and resuming need to know it."""

    model: CausalLM
    optimiser: Optimiser
    ranks: Ranks

    def gather_state_dict(self) -> dict[str, Tensor]:
        """Return the whole weights and buffers, where tied ones stay one. Only the main rank's result is used."""


class RunSaver:
    """Writes into a scratch folder, and has the run's folder publish what is whole. Every rank must make each call."""

    def __init__(
        self,
        folder: RunFolder,
        learner: Learner,
        settings: Settings,
        *,
        tokenizer: Any,
        eos_token_ids: list[int],
        provenance: Provenance,
    ) -> None:
        self._folder = folder
        self._learner = learner
        self._ranks = learner.ranks
        self._settings = settings
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._provenance = provenance
        self._best_loss = self._ranks.on_main(self._lowest_saved_loss)

    def is_new_best(self, report: StepReport[Any]) -> bool:
        """Return whether the run keeps its best checkpoint, and this step's held-out result is the best so far."""
        loss = checkpoint.ranking_loss(report.held_out_loss, report.held_out_reward)
        return self._settings.keep_best and loss < self._best_loss

    def save_checkpoint(self, report: StepReport[Any]) -> None:
        """Save the state after a step, and remove outdated checkpoints."""
        optimiser = self._learner.optimiser
        non_finite = [name for name, master in optimiser.masters.items() if not master.isfinite().all()]
        for names in self._ranks.all_gather(non_finite):
            if names:
                raise FloatingPointError(f"step {report.step} left {names[0]} not finite, so it is not saved; lower lr")

        state = CheckpointState(
            step=report.step,
            cursor=report.cursor,
            run_id=self._folder.record.run_id,
            provenance=self._provenance,
            held_out_loss=report.held_out_loss,
            held_out_reward=report.held_out_reward,
            optimiser_steps=report.optimiser_steps,
            eos_token_ids=self._eos_token_ids,
            adapter=_adapter_settings(self._learner.model) if self._settings.adapts else None,
        )
        with self._writing(f"the checkpoint of step {report.step}"):
            scratch = self._ranks.on_main(lambda: self._folder.make_scratch(CHECKPOINTS_FOLDER))
            checkpoint.write_tensors(scratch, optimiser, self._ranks)
            self._ranks.on_main(lambda: self._finish_checkpoint(scratch, state))
        if self.is_new_best(report):
            self._best_loss = checkpoint.ranking_loss(report.held_out_loss, report.held_out_reward)

    def add_held_out_reward(self, held_out_reward: float) -> None:
        """Give the newest checkpoint the held-out reward that it was saved without. It may then be the best."""

        def write() -> float:
            newest = self._folder.checkpoints()[-1]
            state = replace(checkpoint.read_state(newest), held_out_reward=held_out_reward)
            scratch = self._folder.make_scratch(CHECKPOINTS_FOLDER)
            checkpoint.write_state_file(scratch, state)
            self._folder.replace_state(scratch, newest)
            self._folder.prune_checkpoints(self._settings.keep_checkpoints, self._settings.keep_best)
            return self._lowest_saved_loss()

        with self._writing("the held-out reward"):
            self._best_loss = self._ranks.on_main(write)

    def save_result(self) -> None:
        """Leave the adapter or the model in the run's folder: that of the last step, or with `keep_best` the best."""
        if self._settings.keep_best:
            self._restore_best()
        # Adapters are not sharded, so the main rank has all of one.
        state_dict = None if self._settings.adapts else self._learner.gather_state_dict()
        with self._writing("the result"):
            self._ranks.on_main(lambda: self._write_result(state_dict))

    def _finish_checkpoint(self, scratch: Path, state: CheckpointState) -> None:
        """Add all that an export needs besides the weights, publish the checkpoint, and only then remove older ones."""
        model = self._learner.model
        setup_folder = scratch / SETUP_FOLDER
        write_config(model.config, setup_folder)
        origins = [origin for origin in (model.folder, model.adapter_folder) if origin is not None]
        text_files = TextFiles.choose(
            model.config, origins, tokenizer=self._tokenizer, eos_token_ids=self._eos_token_ids
        )
        with explaining_write_errors(setup_folder):
            text_files.write(setup_folder)
            checkpoint.write_untrained_parts(setup_folder, model, with_buffers=not self._settings.adapts)
        checkpoint.write_state(scratch, state)
        self._folder.publish_checkpoint(scratch, state.step)
        self._folder.prune_checkpoints(self._settings.keep_checkpoints, self._settings.keep_best)

    def _write_result(self, state_dict: dict[str, Any] | None) -> None:
        scratch = self._folder.make_scratch()
        model = self._learner.model
        if state_dict is None:
            lora.save(model, scratch, tokenizer=self._tokenizer, eos_token_ids=self._eos_token_ids)
        else:
            model.save_pretrained(
                scratch, state_dict=state_dict, tokenizer=self._tokenizer, eos_token_ids=self._eos_token_ids
            )
        self._folder.publish_result(scratch)

    def _restore_best(self) -> None:
        """Give the model the weights of the checkpoint with the best held-out result."""
        best = self._ranks.on_main(lambda: checkpoint.find_best(self._folder.checkpoints()))
        if best is None:
            raise ValueError(f"no checkpoint in {self._folder.path} has a held-out result; resume with more steps")
        state = self._ranks.on_main(lambda: checkpoint.verify(best))
        checkpoint.load(best, state, self._learner.optimiser, self._ranks)
        if self._ranks.is_main and not self._settings.quiet:
            if state.held_out_reward is None:
                merit = f"lowest held-out loss: {state.held_out_loss:.4f}"
            else:
                merit = f"highest held-out reward: {state.held_out_reward:.4f}"
            logger.info("The result is step %d, with the %s.", state.step, merit)

    def _lowest_saved_loss(self) -> float:
        best = checkpoint.find_best(self._folder.checkpoints())
        if best is None:
            return math.inf
        state = checkpoint.read_state(best)
        return checkpoint.ranking_loss(state.held_out_loss, state.held_out_reward)

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        """If the disk refuses a write, give back the space that was taken, and say what the user still has."""
        with self._folder.explaining_write_errors(what):
            try:
                yield
            except OSError:
                self._ranks.on_main(self._folder.remove_scratch)
                raise


def _adapter_settings(model: CausalLM) -> AdapterSettings:
    adapters = {name: target.adapter for name, target in find_targets(model).items() if target.adapter is not None}
    any_adapter = next(iter(adapters.values()))  # all have the same dropout and rule of scaling
    scales = {name: adapter.scale for name, adapter in adapters.items()}
    return AdapterSettings(scales, any_adapter.dropout, any_adapter.rslora, BaseQuantization.of(model))
