"""Programs that other Pythons run."""
