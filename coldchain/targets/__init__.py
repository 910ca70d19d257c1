"""One package per format: the ops it accepts, and how it is quantized, written and run."""
