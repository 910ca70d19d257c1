"""The YAML config: its types, and reading it."""
