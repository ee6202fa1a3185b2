"""Checks of Triton kernels against their PyTorch twins.

- `error_rule.py` says when a kernel passes, and has `check_op`, which applies that rule to one op.
- `check.py` has `check`, which calls `check_op` on the cases of every op in every dtype.
"""
