"""Pretraining, fine-tuning and LoRA, for every architecture.

`loop.train` is the place to start reading. It gets its model from `model_setup` and its batches from `data/`, and has
`trainer` make each step with the `optimiser`, which `graphs` replays where the host would be slower than the GPU.
`dpo` has the trainer of preference pairs, and `run` has what every kind of run does around its steps.
`guards` says whether a run may write to its folder or resume there.
`saver` and `logger` write the run's files, and `folder` puts them in place and lists them in the `run_record`.
`checkpoint` and `provenance` say what a checkpoint holds, and `exporting` makes a model of one. `ranks` joins the
processes of a run under torchrun. `preview` shows what a run would learn from its data.
"""

from .dpo import DPORecord
from .exporting import export
from .logger import Record
from .loop import train
from .model_setup import CONFIGS
from .optimiser import Optimiser
from .preview import Preview, PreviewExample, preview
from .settings import Settings

__all__ = [
    "CONFIGS",
    "DPORecord",
    "Optimiser",
    "Preview",
    "PreviewExample",
    "Record",
    "Settings",
    "export",
    "preview",
    "train",
]
