"""The path by which tests/support/rule.py imports the error rule, which is in kernels/error_rule.py."""

from .kernels.error_rule import hold_to_rule

__all__ = ["hold_to_rule"]
