"""Pretraining, fine-tuning and LoRA, for every architecture."""

from .journal import Record
from .loop import train
from .optimiser import Optimiser
from .settings import Settings

__all__ = ["Optimiser", "Record", "Settings", "train"]
