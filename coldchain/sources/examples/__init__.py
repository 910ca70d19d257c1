"""The inputs that models are validated and calibrated on, for every kind of source."""

from coldchain.sources.examples.collecting import collect, sizes_given

__all__ = ["collect", "sizes_given"]
