"""Pretraining, fine-tuning and LoRA, for every architecture.

`loop.train` is the place to start reading. It gets its model from `model_setup` and its batches from `data/`, and has
`trainer` make each step with the `optimiser`. `folder`, `checkpoint` and `logger` write the run's files, and `ranks`
joins the processes of a run under torchrun.
"""

from .logger import Record
from .loop import train
from .model_setup import CONFIGS
from .optimiser import Optimiser
from .settings import Settings

__all__ = ["CONFIGS", "Optimiser", "Record", "Settings", "train"]
