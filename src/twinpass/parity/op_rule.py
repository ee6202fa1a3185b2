"""The name by which tests/support/rule.py imports the error rule, which is in kernels/error_rule.py."""

from .kernels.error_rule import apply_error_rule as hold_to_rule

__all__ = ["hold_to_rule"]
