"""The inference engine. `twinpass.LLM` is its front."""
