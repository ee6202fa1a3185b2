"""Serving LoRA adapters, several in one batch."""
