"""From a dataset to batches of packed tokens.

`documents` reads and checks the records, `encoding` gives them token ids and labels, and `packing` lays them end to end
in rows. `loader` drives the three: it holds records out, shuffles the rest, and can resume from any point.
"""

from .training_data import TrainingData, open_training_data

__all__ = ["TrainingData", "open_training_data"]
