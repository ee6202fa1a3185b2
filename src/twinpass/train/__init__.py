"""Pretraining, fine-tuning and LoRA, for every architecture."""

from .journal import Record
from .loop import train
from .optimiser import Optimiser
from .settings import Settings
from .subject import CONFIGS

__all__ = ["CONFIGS", "Optimiser", "Record", "Settings", "train"]
