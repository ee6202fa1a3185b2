"""Quantised checkpoints, with a file for each format, and the quantising of float ones while they load.

The families import this package, so this file imports nothing.
"""
