"""From a dataset to batches of preference pairs, for DPO.

`layouts` finds the prompt and the two sides in a record, and `pairs` gives them token ids and labels. `batches` stores
and shuffles the pairs, on the readers and the loader that all training data goes through.
"""

from .batches import PreferenceData
from .pairs import Pair

__all__ = ["Pair", "PreferenceData"]
