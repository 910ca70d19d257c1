"""coldchain beside the official converters. Run `python -m benchmarks --help`."""
