"""Heavy work runs in other processes, so that an abort, a leak or a hang costs one attempt of one task."""
