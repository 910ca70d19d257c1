"""One file of rules for each family of primitives. `table.py` puts them together."""
