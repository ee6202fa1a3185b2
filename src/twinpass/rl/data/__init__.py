"""A run's prompts. `prompt_records` reads a record, `prompt_blocks` tokenises many, and `prompts` has the batches."""
