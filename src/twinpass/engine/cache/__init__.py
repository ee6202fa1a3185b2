"""The memory in which layers keep their state between steps."""
