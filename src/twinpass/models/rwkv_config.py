"""The name that the benchmarks import. RWKV's config is in `families/rwkv/config.py`."""

from .families.rwkv.config import RANKS

__all__ = ["RANKS"]
