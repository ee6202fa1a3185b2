"""From rewards to new weights: `advantages` ranks the episodes, and `update` minimises one of the `losses`."""
