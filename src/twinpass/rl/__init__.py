"""Reinforcement learning with GRPO and its relatives, on one copy of the weights."""
