"""Pretrained transformers at 8 bits under the default budget: `python -m benchmarks.pretrained`."""
