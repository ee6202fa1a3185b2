"""The table of families that `tests/models/families/test_table*.py` run. A new family adds a row."""

from . import dense, moe, qwen

ROWS = dense.ROWS | moe.ROWS | qwen.ROWS
