"""Writing a quantised model as a checkpoint that other tools read, without changing the value of any weight.

`writer.py` names the matrices and picks a file format for them. Each format has a file with one `encode_`
function, which takes the `Contents` of a checkpoint and returns an `Encoding` (both in `common.py`). `shards.py`
writes the tensors.
"""

from .shards import shard_bytes
from .writer import QuantizedWriter, check_can_be_written

__all__ = ["QuantizedWriter", "check_can_be_written", "shard_bytes"]
