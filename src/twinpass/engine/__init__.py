"""The inference engine, whose front is `twinpass.LLM`. docs/architecture.md follows a request through it."""
