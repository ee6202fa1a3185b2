"""Deciding which tokens each step computes and where their state lives. Nothing here imports torch."""
