"""LoRA on dense layers, routers and experts, with adapters that PEFT can read and write.

A function that changes its model does so in place, or if it raises, not at all. The parts of this package:

- `attach` adds, loads, saves and merges the adapter of a model in memory, and `merging` merges one on disk.
- `switching` runs a model without its adapter, or with an earlier copy of it.
- `as_peft` shows such a model to other trainers as a `PeftModel`, and `restoring` resumes its adapter for them.
- `targets` finds the weights of a model that can take an adapter.
- `config` is PEFT's `adapter_config.json`, and `base_quantization` records how an adapter's base was quantised.
- `layouts` knows the names and shapes under which files store an adapter's tensors.
- `reader` and `writer` turn those files into factors for a model's weights, and back.
"""

from .attach import add, load, merge, save
from .merging import merge_and_save
from .switching import disabled, frozen_copy, swapped

__all__ = ["add", "disabled", "frozen_copy", "load", "merge", "merge_and_save", "save", "swapped"]
