"""The inputs that models are validated and calibrated on, for every kind of source."""

from coldchain.sources.examples.collecting import collect, first, sizes_given

__all__ = ["collect", "first", "sizes_given"]
