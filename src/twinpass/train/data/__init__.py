"""From a dataset to batches of packed tokens.

`sources` finds the files, and `files` reads their records. `shapes` makes each record a text, a conversation or another
kind of document, and `encoding` gives it token ids and labels, which `store` keeps on disk. `loader` shuffles them, and
`packing` lays them end to end in rows. All that is left out on the way is counted in a `report`.

`training_data` joins these for the training loop, and `format_1` does so for a run that an earlier version began.
`run_data` is the part of that which RL's prompts share. `preferences/` has what differs for DPO, whose rows are pairs.
"""

from .training_data import TrainingData, open_training_data

__all__ = ["TrainingData", "open_training_data"]
