"""Choosing tokens from logits, and reading logprobs and hidden states back."""
