"""Writing a quantised model as a checkpoint that other tools read, without changing the value of any weight.

`checkpoint.py` names the matrices and picks a file format for them. Each format has a file with one function, which
takes the `Contents` of a checkpoint and returns an `Encoding` (both in `common.py`). `shards.py` writes the tensors.
"""

from .checkpoint import QuantizedCheckpoint, check_can_be_written
from .shards import shard_bytes

__all__ = ["QuantizedCheckpoint", "check_can_be_written", "shard_bytes"]
