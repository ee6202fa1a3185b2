"""Adapters that let programs written for other engines run after changing the import."""
