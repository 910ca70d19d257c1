"""Rewrites that help every format. Each one states its algebra in its docstring."""
